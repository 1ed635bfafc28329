"""Names, connection files, finished runs, and what counts as work for auto_stop."""

import json
import os
import random
import shutil
import stat
from types import SimpleNamespace

import pytest
from support import ROOT

from zoo_cluster import ConfigError, StartupError, cli
from zoo_cluster.driver import connection_file, discovery
from zoo_cluster.node.ray import gcs
from zoo_cluster.wire import settings
from zoo_cluster.wire.specs import ClusterSpec

SECRET = "a-secret-that-no-error-quotes"
CONTENT = connection_file.ConnectionFile(ClusterSpec("ab12", ["driver"], 7, SECRET, env={"A": "é"}), 9, "team")
RELEASED_EVENTS = ROOT / "tests/released/0.1.0/events.jsonl"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "a file.json"
    connection_file.write(str(path), CONTENT)
    return path


@pytest.mark.parametrize("name", ["", "-x", "a b", "a/b", "$(x)", "x" * 64, "é", 7])
def test_a_name_that_would_need_quoting_is_refused(name):
    with pytest.raises(ConfigError, match="name: "):
        settings.parse_value("name", name)


def test_a_name_is_held_until_it_is_let_go():
    name = f"test-{os.getpid()}"
    with discovery.claim(name), pytest.raises(StartupError, match="already runs"):
        discovery.require_free(name)
    discovery.require_free(name)


def test_a_whole_name_beats_the_start_of_an_id(monkeypatch):
    records = [discovery.ClusterRecord("cafe01", 1, 1, ""), discovery.ClusterRecord("0b", 2, 1, "", name="cafe")]
    monkeypatch.setattr(discovery, "running", lambda: records)
    assert [discovery.find(word).pid for word in ("CAFE ", "caf", "0")] == [2, 1, 2]


def test_a_connection_file_is_private_even_in_place_of_a_public_one(file):
    file.chmod(0o644)
    connection_file.write(str(file), CONTENT)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(file.parent.iterdir()) == [file]


def test_no_other_file_is_overwritten(file):
    file.write_text("print('my script')")
    for path in (file, file.parent, file.parent / "no/such"):
        with pytest.raises(ConfigError):
            connection_file.write(str(path), CONTENT)
    assert file.read_text() == "print('my script')"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_connection_file_reads_as_windows_saves_it(file, encoding):
    text = json.dumps({**json.loads(file.read_text()), "from a later release": 1}, indent=1, ensure_ascii=False)
    file.write_text(text, encoding=encoding, newline="\r\n")
    assert connection_file.read(file) == CONTENT


def test_a_later_version_is_named(file):
    file.write_text('{"version": 2}')
    with pytest.raises(ConfigError, match="has version 2"):
        connection_file.read(file)


def test_a_damaged_connection_file_reads_or_gives_an_error_without_its_secrets(file):
    chance = random.Random(16)
    whole = file.read_text()
    refused = 0
    for _ in range(300):
        stored = json.loads(whole)
        part = chance.choice([stored, stored["cluster"]])
        part[chance.choice(list(part))] = chance.choice([None, [], {}, -1, SECRET, [SECRET, 1]])
        file.write_text(json.dumps(stored)[: chance.choice([None, None, 99])])
        try:
            assert connection_file.read(file).record.port > 0
        except ConfigError as error:
            refused += 1
            assert SECRET not in str(error)
    assert refused > 200


@pytest.fixture
def log_dir(tmp_path):
    """An older run with a name, and a newer one whose rank 0 started three times."""
    older, newer = tmp_path / "20250101-000000-aa11", tmp_path / "20250102-000000-bb22"
    for run in (older, newer):
        run.mkdir()
        shutil.copy(RELEASED_EVENTS, run)
    (older / "run.json").write_text('{"version": 1, "name": "nightly"}')
    for folder in ("node-0-c0ffee-9/start-1", "node-0-c0ffee-10/start-2", "node-0-c0ffee-10/start-10"):
        (newer / folder).mkdir(parents=True)
        (newer / folder / "node.log").write_text("it ran\x1b[2J")
    return tmp_path


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("events", 0, "bb22:"),
        ("events -c NIGHTLY", 0, "aa11:"),
        ("events -c aa", 0, "aa11:"),
        ("events -c other", 2, "It has: nightly, bb22"),
        ("events -f", 2, "--follow"),
        ("logs 0", 0, "c0ffee-10/start-10/node.log <==\nit ran\\x1b"),
        ("logs 0 --previous", 0, "c0ffee-10/start-2/"),
        ("logs c0ffee-9", 0, "c0ffee-9/start-1/"),
        ("logs c0ffee-9 --previous", 1, "only one start"),
        ("logs 5", 1, "It has: 0"),
    ],
)
def test_a_finished_run_is_read(log_dir, capsys, words, status, said):
    assert cli.main([*words.split(), "--log-dir", str(log_dir)]) == status
    assert said in "".join(capsys.readouterr())


def test_rotated_events_come_first_and_a_torn_line_is_named(tmp_path, capsys):
    lines = RELEASED_EVENTS.read_text().splitlines(keepends=True)
    (tmp_path / "events.jsonl.1").write_text("".join(lines[:5]), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "events.jsonl").write_text("".join(lines[5:]) + lines[0][:20])
    assert cli.main(["events", "--json", "--log-dir", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert list(map(json.loads, out.splitlines())) == list(map(json.loads, lines))
    assert f"line {len(lines) - 4} is damaged" in err


def actor(namespace, **resources):
    return SimpleNamespace(node_id=b"n", ray_namespace=namespace, is_detached=True, required_resources=resources)


@pytest.mark.parametrize(
    ("actors", "free_cpus", "is_working"),
    [
        ([actor("AutoscalingCoordinator", head=0.001), actor("_train_state_actor", head=0.001)], 2, False),
        ([actor("AutoscalingCoordinator", head=0.002)], 1, True),
        ([actor("AutoscalingCoordinator", head=0.002), actor("az")], 2, True),
    ],
)
def test_the_helpers_of_rays_libraries_are_no_work(actors, free_cpus, is_working):
    node = SimpleNamespace(
        status=1,
        total_resources={"CPU": 2, "head": 1},
        available_resources={"CPU": free_cpus, "head": 0.998},
        idle_duration_ms=0,
        node_activity=["Busy workers on node."],
        labels={},
    )
    assert gcs._node_state(node, gcs.actors_by_node(actors)[b"n"]).working is is_working
