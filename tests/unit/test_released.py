"""What a release offered and stored keeps working. tests/released holds it, byte for byte."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT

from zoo_cluster import Event, EventKind, RayContext, Status
from zoo_cluster.controller.metrics import metrics
from zoo_cluster.driver import discovery
from zoo_cluster.node.linux import node_dir, procs
from zoo_cluster.wire import codec, properties
from zoo_cluster.wire.snapshot import Snapshot

RELEASES = sorted((ROOT / "tests/released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def folder(monkeypatch):
    """An empty node folder, in the only place where the package looks for those."""
    with tempfile.TemporaryDirectory() as base:
        monkeypatch.setattr(node_dir, "bases", lambda: [base])
        path = Path(base, "zoo-0123456789")
        path.mkdir(mode=0o700)
        yield path


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def released_status(release):
    return Status.of(codec.from_plain(Snapshot, load(release / "status.json")))


def leaves(value, path=()):
    """Flattens JSON to a set of (path, value), so that a later release's additions leave a superset."""
    if isinstance(value, dict) and value:
        children = value.items()
    elif isinstance(value, list) and value:
        children = enumerate(value)
    else:
        return {(path, json.dumps(value))}
    return {leaf for key, child in children for leaf in leaves(child, (*path, key))}


def test_every_public_name_holds(release):
    listed = subprocess.check_output([sys.executable, ROOT / "scripts/public_names.py"], text=True)
    promised = set((release / "names.txt").read_text(encoding="utf-8").splitlines())
    assert "zoo_cluster.RayContext(sc) at 0" in promised
    assert sorted(promised - set(listed.splitlines())) == []


@pytest.mark.parametrize("name", ["utf-8.conf", "utf-8-bom.conf", "utf-16.conf", "cp1252.conf"])
def test_a_config_file_opens_whole(release, name):
    entries = properties.parse(properties.decode((release / name).read_bytes()), name)
    assert [(entry.line, entry.key, entry.value) for entry in entries] == [
        (2, "format_version", "1"),
        (3, "spark.executor.cores", "2"),
        (4, "spark.zoo.num_ray_nodes", "2:8"),
        (5, "idle_timeout", "2m"),
        (6, "env.TEAM", "Zoë"),
    ]
    settings = RayContext(config=release / name).settings
    assert settings.num_ray_nodes == (2, 8)
    assert settings.idle_timeout == 120
    assert settings.env == {"TEAM": "Zoë"}


def test_the_event_log_opens_whole(release):
    lines = (release / "events.jsonl").read_text(encoding="utf-8").splitlines()
    assert lines
    for line in lines:
        stored = json.loads(line)
        event = Event.from_dict(stored)
        assert event.kind is EventKind(stored["kind"])
        assert leaves(stored) <= leaves(json.loads(event.to_json()))
        assert stored["message"] in str(event)


def test_no_status_key_is_gone(release):
    status = released_status(release)
    assert leaves(load(release / "status.json")) - leaves(json.loads(json.dumps(status.to_dict()))) == set()
    assert f"Cluster {status.id} is RUNNING" in str(status)


def test_no_metric_is_gone(release):
    families = text_string_to_metric_families(metrics(released_status(release)))
    current = {family.name: family for family in families}
    released = list(text_string_to_metric_families((release / "metrics.txt").read_text(encoding="utf-8")))
    assert released
    for family in released:
        assert current[family.name].type == family.type
        for sample in family.samples:
            namesakes = [each for each in current[family.name].samples if each.name == sample.name]
            assert any(sample.labels.items() <= each.labels.items() for each in namesakes), sample


def test_the_owner_record_opens_whole(release):
    path = release / "owner.json"
    assert path.name == node_dir.OWNER_FILE
    assert node_dir.read_record(str(path)) == load(path)


def test_a_running_cluster_is_found_by_its_record(release, folder):
    record = load(release / "cluster.json")
    (folder / "cluster.json").write_text(json.dumps(record))
    assert discovery.running() == []  # it is another host's

    record.update(host=procs.host_id(), driver=procs.identity(os.getpid()))
    (folder / "cluster.json").write_text(json.dumps(record))
    (found,) = discovery.running()
    assert found.id == record["id"]
    assert found.pid == os.getpid()
    assert found.port == record["port"]
    assert found.secret == record["secret"]


def test_a_dead_clusters_folder_is_swept_with_its_processes(release, folder, sleeper):
    record = load(release / "owner.json")
    record.update(host=procs.host_id(), processes=[procs.identity(sleeper.pid)])
    (folder / "owner.json").write_text(json.dumps(record))
    swept = node_dir.sweep()
    assert swept.folders == [str(folder)]
    assert swept.processes == [sleeper.pid]
    assert not folder.exists()
    assert sleeper.wait(10) < 0


def test_a_living_clusters_folder_is_not_swept(release, folder, sleeper):
    record = load(release / "owner.json")
    record.update(host=procs.host_id(), owners=[procs.identity(sleeper.pid)], processes=[])
    (folder / "owner.json").write_text(json.dumps(record))
    assert node_dir.sweep().folders == []
    assert folder.exists()
