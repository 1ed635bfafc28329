"""How many copies of the libraries leave the driver's host, when eight empty executors on eight hosts need them."""

import os
import subprocess

import psutil
from measuring import MB
from support import EMPTY_PYTHON, apps, lab, work

from zoo_cluster import RayContext


def sent_by_driver():
    return psutil.net_io_counters(pernic=True)["br0"].bytes_sent  # the bridge does not count what it passes on


sc = apps.get(os.environ["LAB_MASTER"], EMPTY_PYTHON, spark__executor__memory="600m")
before = sent_by_driver()
with RayContext(sc, object_store_memory="100m") as ctx:
    assert len(work.on_every_node(ctx, lambda: __import__("pandas").__name__)) == len(lab.HOSTS)
    sent = sent_by_driver() - before
    (depot,) = (folder for folder in lab.folders(["host1"]) if folder.name.endswith("-depot"))
    sizes = subprocess.check_output(["find", depot, "-type", "f", "-printf", "%s\n"], text=True)
    one_copy = sum(map(int, sizes.split()))
print(f"{len(lab.HOSTS)} nodes hold {one_copy / MB:.0f} MB each, and the driver's host sent {sent / MB:.0f} MB in all.")
print(f"That is {sent / one_copy:.2f} copies.")
