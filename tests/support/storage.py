"""What the tests of checkpoints share: Ray's trainers across versions, and a real S3 server."""

import inspect
import json
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from . import ROOT, lab, need, wait_for, work

WEED = ROOT / ".s3/bin/weed"
S3_PORT = 8333
S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-of-the-lab",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def data_parallel_trainer():
    from ray import train

    if "v2" in inspect.getfile(train.RunConfig.__post_init__):
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    else:
        from ray.train.data_parallel_trainer import DataParallelTrainer
    return DataParallelTrainer


def fit_on_both_hosts(run_config=None):
    """Each of two workers adds a file with its host's name to one checkpoint."""
    from ray import train

    def loop():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"{socket.gethostname()}.txt").write_text("weights")
            train.report({}, checkpoint=train.Checkpoint.from_directory(folder))

    spread = train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    return data_parallel_trainer()(loop, scaling_config=spread, run_config=run_config).fit()


def resumable_trial():
    """Fails after its first checkpoint, and finishes when it is restored from that."""
    from ray import tune

    def trial(config):
        checkpoint = tune.get_checkpoint()
        if checkpoint:
            with checkpoint.as_directory() as folder:
                return {"restored": Path(folder, "state").read_text()}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(f"state of {config['number']}")
            tune.report({"restored": ""}, checkpoint=tune.Checkpoint.from_directory(folder))
        raise RuntimeError("interrupted")

    return trial


def assert_only_the_driver_sees(ctx):
    """The lab's hosts share HOME and /var/tmp, which would hide a need for shared storage."""
    path = ctx.storage.path
    assert os.path.isdir(path)
    seen_by = dict(work.on_every_node(ctx, lambda: (socket.gethostname(), os.path.exists(path))))
    assert seen_by == dict.fromkeys(lab.HOSTS, False)


@contextmanager
def s3_server(folder):
    """Runs SeaweedFS on the driver's host, and gives the URI of a path in a new bucket. It checks signatures."""
    from pyarrow.fs import S3FileSystem

    need(WEED.exists(), "needs SeaweedFS: install micromamba, and run scripts/setup test")
    keys = {"accessKey": S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    folder.mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ["-ip=10.77.0.1", "-dir=.", "-master.peers=none", "-master.telemetry=false"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.port=9340", "-filer.localSocket=filer.sock"]
    options += ["-s3", f"-s3.port={S3_PORT}", "-s3.config=s3.json", "-s3.localSocket=s3.sock"]
    endpoint = f"10.77.0.1:{S3_PORT}"
    client = S3FileSystem(
        access_key=keys["accessKey"],
        secret_key=keys["secretKey"],
        region="us-east-1",
        endpoint_override=endpoint,
        scheme="http",
        allow_bucket_creation=True,
    )

    def takes_files():
        assert server.poll() is None, (folder / "weed.log").read_text()
        with suppress(OSError):
            client.create_dir("bucket")
            with client.open_output_stream("bucket/ready") as file:
                file.write(b"yes")
            return True

    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen([WEED, "server", *options], cwd=folder, stdout=log, stderr=log)
    try:
        wait_for(takes_files)
        yield f"s3://bucket/results?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    finally:
        server.kill()
        server.wait()
