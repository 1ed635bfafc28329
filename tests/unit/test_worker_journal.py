"""Workers' journals and their search, and the links for a remote browser. Ray's worker object is a fake."""

import json
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import ray

from zoo_cluster import ClusterError
from zoo_cluster.cli import finished_run
from zoo_cluster.driver.ray import worker_queries
from zoo_cluster.node import worker_journal
from zoo_cluster.node.worker_journal import KEPT_TASKS, TAIL_BYTES, Journal, JournalReader
from zoo_cluster.view import links, progress
from zoo_cluster.wire.workers import WorkerQuery, WorkerRecord

ACTOR = "ab" * 16


@pytest.fixture
def worker(tmp_path):
    return SimpleNamespace(
        worker_id=b"\1",
        node_ip_address="ip",
        actor_id=ray.ActorID.nil(),
        get_out_file_path=lambda: str(tmp_path / "out"),
        get_err_file_path=lambda: str(tmp_path / "err"),
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_journal_stays_small_and_keeps_the_last_tasks_and_every_name(tmp_path, worker, seed):
    draw = random.Random(seed)
    journal = Journal(str(tmp_path))
    names = ['odd "name"\n\udc80é', *draw.choices(["a", "b", "c"], k=draw.randrange(2000))]
    for number, name in enumerate(names):
        journal.note_task(worker, f"{number:048x}", name)
    (record,) = JournalReader(str(tmp_path)).news(1)
    assert len(record.tasks) <= 3 * KEPT_TASKS
    assert set(record.tasks.values()) == set(names)
    assert list(record.tasks.values())[-KEPT_TASKS:] == names[-KEPT_TASKS:]


def test_a_record_is_sent_when_it_changes_and_its_journal_goes_with_its_last(tmp_path, worker):
    Journal(str(tmp_path)).note_task(worker, "01", "f")
    reader = JournalReader(str(tmp_path))
    assert [record.ending for record in reader.news(1)] == [None]
    assert reader.news(1) == []
    (tmp_path / "out").write_bytes(b":task_name:f\nhello \xff\n")
    (tmp_path / "err").write_text("x" * 2 * TAIL_BYTES)
    with open(worker_journal.path_of(str(tmp_path), os.getpid()), "a") as file:
        file.write('{"cut sho\n')
    worker_journal.append(str(tmp_path), os.getpid(), exit_code=-9, agents_reason="out of memory", died=True)
    (record,) = reader.news(1)
    assert record.ending == "was killed by SIGKILL: out of memory"
    assert (record.stdout, record.stderr) == ("hello \ufffd\n", "[...]\n" + "x" * TAIL_BYTES)
    assert worker_journal.journals_in(str(tmp_path)) == {}


def test_a_death_comes_before_a_later_worker_and_a_name_matches_only_whole_parts():
    died = WorkerRecord("1", 1, "ip", time=1, tasks={"01": "jobs.parse"}, died=True)
    later = WorkerRecord("2", 2, "ip", time=2, tasks={"02": "parse"})
    assert WorkerQuery(task="parse").find_in([later, died]) == died
    assert WorkerQuery(task="parse", has_ended=False).find_in([later, died]) == later
    assert WorkerQuery(task="f").matches(WorkerRecord("3", 3, "ip", 3, tasks={"03": "Read->MapBatches(f)"}))
    assert WorkerQuery(task="02").find_in([later, died]) == later
    with pytest.raises(ClusterError, match=r"task 'arse' lately\. .* The latest are: parse, jobs\.parse\."):
        WorkerQuery(task="arse").find_in([died, later])


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("ray::A.f() (pid=2, ip=::1, actor_id=3, repr=A)", WorkerQuery(process=("::1", 2), has_ended=False)),
        (f"The actor died\n\tactor_id: {ACTOR}\n\tpid: 2", WorkerQuery(actor=ACTOR, has_ended=True)),
        (ray.exceptions.WorkerCrashedError(), WorkerQuery(has_ended=True)),
        (ray.exceptions.ActorUnavailableError("down", bytes.fromhex(ACTOR)), WorkerQuery(actor=ACTOR, has_ended=True)),
    ],
)
def test_an_error_leads_to_the_worker_where_the_trouble_began(text, query):
    wrapper = RuntimeError("training failed")
    wrapper.__cause__ = RuntimeError(f"ray::outer() (pid=1, ip=a)\n{text}")
    assert worker_queries.of_error(wrapper) == query


def test_version_1_of_the_workers_file_is_read_past_a_damaged_line(tmp_path):
    stored = {"version": 1, "id": "1", "pid": 2, "ip": "ip", "time": 3.0, "tasks": {"01": "f"}, "stderr": "boom"}
    (tmp_path / "workers.jsonl").write_text(f'\ufeff{{"cut\r\n[]\r\n{{"version": 1}}\r\n{json.dumps(stored)}\r\n')
    assert finished_run.read_workers(tmp_path) == [WorkerRecord("1", 2, "ip", 3.0, tasks={"01": "f"}, stderr="boom")]


@pytest.mark.parametrize(("status", "link"), [(200, "/lab/proxy/81/?token=t"), (404, "http://127.0.0.1:81/?token=t")])
def test_a_link_goes_through_jupyters_proxy_or_comes_with_the_command_for_a_tunnel(monkeypatch, status, link):
    class Jupyter(BaseHTTPRequestHandler):
        def do_GET(self):
            is_right = (self.path, self.headers["Authorization"]) == ("/lab/server-proxy/servers-info", "token key")
            self.send_response(status if is_right else 403)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Jupyter) as server:
        threading.Thread(target=server.handle_request).start()
        record = {"url": f"http://127.0.0.1:{server.server_port}/lab/", "base_url": "/lab/", "token": "key"}
        monkeypatch.setattr(links, "_own_server", lambda: record)
        monkeypatch.setattr(links, "PROBE_TIMEOUT_S", 30)  # a late answer counts as no proxy
        assert links.for_browser("http://127.0.0.1:81/?token=t") == link
    assert ("ssh -N -L 81:127.0.0.1:81 " in (links.tunnel_advice([link]) or "")) == (status == 404)


def test_a_bar_shows_only_for_a_long_step_and_is_full_only_if_that_succeeds(monkeypatch, capsys):
    with progress.TaskBar("be quick") as bar:
        bar.update(1, 2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "SHOW_AFTER_S", 0)
    with pytest.raises(KeyboardInterrupt), progress.TaskBar("fail") as bar:
        bar.update(1, 2)
        raise KeyboardInterrupt
    assert capsys.readouterr().err.endswith("1 of 2 tasks to fail\n")
    with progress.TaskBar("succeed") as bar:
        bar.update(1, 2)
    assert capsys.readouterr().err.endswith("2 of 2 tasks to succeed\n")
