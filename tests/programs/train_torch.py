"""PyTorch on two workers. One fails halfway, the run resumes, and the best checkpoints are kept in /tmp."""

import os
import tempfile

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from torch.utils.data import DataLoader, TensorDataset

ray.init()


def loop(config):
    torch.manual_seed(0)
    inputs = torch.randn(256, 2)
    batches = prepare_data_loader(DataLoader(TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-3.0]])), 16))
    model, first_epoch = torch.nn.Linear(2, 1, bias=False), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state, first_epoch = torch.load(os.path.join(folder, "state.pt"))
        model.load_state_dict(state)
    model = prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), config["rate"])
    for epoch in range(first_epoch, 6):
        if epoch == 3 and not first_epoch:
            train.get_all_reported_checkpoints()  # Ray never deletes one that it had not yet recorded
            raise RuntimeError("a planned failure")
        for features, targets in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(features), targets)
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.module.state_dict(), epoch + 1), os.path.join(folder, "state.pt"))
            is_first = train.get_context().get_world_rank() == 0
            metrics = {"loss": loss.item(), "has_resumed": first_epoch > 0}
            train.report(metrics, train.Checkpoint.from_directory(folder) if is_first else None)


with tempfile.TemporaryDirectory() as storage:
    run_config = train.RunConfig(
        name="line",
        storage_path=storage,
        checkpoint_config=train.CheckpointConfig(2, checkpoint_score_attribute="loss", checkpoint_score_order="min"),
        failure_config=train.FailureConfig(max_failures=1),
    )
    scaling = train.ScalingConfig(num_workers=2)
    result = TorchTrainer(loop, train_loop_config={"rate": 0.1}, scaling_config=scaling, run_config=run_config).fit()
    assert result.metrics["has_resumed"]
    assert len([name for name in os.listdir(result.path) if name.startswith("checkpoint_2")]) == 2
    assert len(train.Result.from_path(result.path).best_checkpoints) == 2
    state, _ = torch.load(os.path.join(result.checkpoint.path, "state.pt"))
print("RESULT", [round(weight, 2) for weight in state["weight"][0].tolist()])
