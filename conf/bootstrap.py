"""A job for spark-submit. It takes all its settings from the properties file: put your own work in `main`."""

import socket

import ray
from pyspark.sql import SparkSession
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import zoo_cluster


@ray.remote
def greet():
    return f"Hello from rank {zoo_cluster.membership().rank} on {socket.gethostname()}"


def main():
    for member in zoo_cluster.membership().members:
        there = NodeAffinitySchedulingStrategy(member.node_id, soft=False)
        print(ray.get(greet.options(scheduling_strategy=there).remote()))


if __name__ == "__main__":
    with SparkSession.builder.getOrCreate() as spark, zoo_cluster.RayContext(spark) as ctx:
        main()
        print(ctx.status())
