"""A parameter server that fits a line, a graph of calls, and a working_dir with a data file."""

from pathlib import Path

import numpy as np
import ray
from ray.dag import InputNode, MultiOutputNode

Path("project").mkdir()
inputs = np.random.default_rng(0).normal(size=(200, 2))
np.savetxt("project/points.csv", np.column_stack([inputs, inputs @ [2, -3]]))

ray.init(num_cpus=2, runtime_env={"working_dir": "project"})


@ray.remote
class Server:
    def __init__(self):
        self.weights = np.zeros(2)

    def step(self, *gradients):
        self.weights = self.weights - 0.2 * sum(gradients)
        return self.weights


@ray.remote
class Shard:
    def __init__(self, index):
        self.points = np.loadtxt("points.csv")[index::2]

    def gradient(self, weights):
        inputs, targets = self.points[:, :2], self.points[:, 2]
        return inputs.T @ (inputs @ weights - targets) / len(targets)


server, shards = Server.remote(), [Shard.remote(index) for index in range(2)]
weights = server.step.remote()
for _ in range(40):
    weights = server.step.remote(*[shard.gradient.remote(weights) for shard in shards])
fitted = ray.get(weights)

with InputNode() as given:
    graph = MultiOutputNode([shard.gradient.bind(given) for shard in shards])
assert np.allclose(ray.get(graph.execute(fitted)), 0, atol=1e-4)
compiled = graph.experimental_compile()
assert np.allclose(ray.get(compiled.execute(fitted)), 0, atol=1e-4)
compiled.teardown()
print("RESULT", fitted.round(3).tolist())
