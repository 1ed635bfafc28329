"""PPO on CartPole without Tune: it trains, saves to /tmp, is restored, and its policy plays an episode."""

import tempfile
from pathlib import Path

import gymnasium
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module import RLModule

ray.init(num_cpus=4)
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=2).learners(num_learners=1)
config = config.training(train_batch_size_per_learner=1000, num_epochs=6, lr=0.0003).debugging(seed=0)
algorithm = config.build_algo()
for _ in range(3):
    algorithm.train()

with tempfile.TemporaryDirectory() as folder:
    algorithm.save_to_path(folder)
    algorithm.stop()
    policy = RLModule.from_checkpoint(Path(folder, "learner_group/learner/rl_module/default_policy"))
    restored = Algorithm.from_checkpoint(folder)
    weights = restored.learner_group.get_weights()["default_policy"]
    assert all((weights[name] == saved).all() for name, saved in policy.get_state().items())
    iterations = restored.train()["training_iteration"]
    restored.stop()

game = gymnasium.make("CartPole-v1")
observation, _ = game.reset(seed=0)
steps, is_over = 0, False
while not is_over and steps < 30:
    logits = policy.forward_inference({"obs": torch.tensor(observation)[None]})["action_dist_inputs"]
    observation, _, is_over, *_ = game.step(int(logits.argmax()))
    steps += 1
print("RESULT", iterations, "iterations,", steps, "steps")
