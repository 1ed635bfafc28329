"""Notebooks, pytest, the installed package, and the manual's examples."""

import os
import re
import shutil
import subprocess
import sys

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from support import EMPTY_PYTHON, ROOT, examples_of, need
from support.drivers import BORROW, Program, environment

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("quickstart", "sum of squares: 328350"),
        ("recovery", r"(?s)squares: 2470.*SIGKILL.*squares: 2470.*GCS is back.*lost its Ray session.*rebuild: 49"),
    ],
)
def test_a_notebook_runs_in_a_real_kernel(tmp_path, monkeypatch, name, printed):
    if name == "recovery":  # it kills processes by their ids, so it cannot join the others in hosts/test_examples.py
        monkeypatch.setenv("PYSPARK_PYTHON", EMPTY_PYTHON)
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert re.search(printed, "".join(output.get("text", "") for output in outputs))
    assert 'class="state good">RUNNING' in next(
        output.data["text/html"] for output in outputs if output.output_type == "display_data"
    )


def test_an_interrupted_cell_keeps_the_cluster_and_a_kernel_restart_leaves_nothing(sc, baseline):
    manager, client = start_new_kernel(env=environment(sc))

    def run(code, on_output=lambda message: None):
        return client.execute_interactive(code, output_hook=on_output, timeout=120)["content"]

    try:
        cards = []
        start = "ctx = RayContext(sc, num_ray_nodes=2, slots='reserve'); ctx.init()"
        run(
            "import time, ray\nfrom pyspark import *\nfrom zoo_cluster import *\n"
            f"from support import work\n{BORROW}{start}",
            cards.append,
        )
        assert len([card for card in cards if card["msg_type"] == "update_display_data"]) >= 2
        assert (
            run("actor = work.actor_on(work.members(ctx)[1]); actor.call.remote(work.leave_stubborn_children)")[
                "status"
            ]
            == "ok"
        )
        endless = "ray.get(ray.remote(lambda: print('busy') or time.sleep(600)).remote())"
        assert (
            run(endless, lambda message: "busy" in message["content"].get("text", "") and manager.interrupt_kernel())[
                "ename"
            ]
            == "KeyboardInterrupt"
        )
        assert run("assert work.count(actor) == 2 and ctx.status().state == 'RUNNING'")["status"] == "ok"
        manager.restart_kernel()
        baseline.await_nothing_left(but=[psutil.Process(manager.provisioner.pid)])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_fixture_works_under_xdist_and_reports_a_leak(pytester):
    pytester.makepyfile("""
        import subprocess, pytest, ray

        @pytest.mark.ray_context(num_ray_nodes=2)
        def test_two_nodes(ray_context):
            assert len(ray.nodes()) == 3

        def test_a_task(ray_context):
            assert ray.get(ray.remote(lambda: 42).remote()) == 42

        def test_leaks(ray_context):
            subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "sleep", "600"])
    """)
    result = pytester.runpytest_subprocess("-n", "2")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*The test left behind: sleep (pid*"])


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    need(shutil.which("git"), "needs git")
    copy, target = tmp_path / "copy", tmp_path / "installed"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", copy], check=True, capture_output=True)
        what = next(copy.glob("dist/*.whl"))
    else:
        subprocess.run(
            "git init -q && git add . && git -c user.name=t -c user.email=t@example.org commit -qm t",
            shell=True,
            cwd=copy,
            check=True,
        )
        what = f"git+file://{copy}"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--no-index",
            "--target",
            target,
            what,
        ],
        check=True,
    )
    assert (target / "zoo_cluster/py.typed").exists()
    env = {**os.environ, "PYTHONPATH": str(target)}
    where = subprocess.check_output(
        [sys.executable, "-c", "import zoo_cluster; print(zoo_cluster.__file__)"], env=env, cwd="/"
    )
    assert where.startswith(bytes(target))
    with Program([target / "bin/zoo-cluster", "demo" if source == "wheel" else "ls"], env, cwd=tmp_path) as program:
        if source == "wheel":
            assert program.expect("Node 0 on driver counted").startswith("348,513 primes")
            program.expect("Nothing is left")
        assert program.wait() == 0


NEEDS_HDFS = ROOT / "docs/secure-clusters.md"  # yarn/test_connectors.py runs it
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_of(page) and page != NEEDS_HDFS
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(tmp_path, page):
    (script := tmp_path / "example.py").write_text(examples_of(page))
    command = ["-m", "pytest", "-q"] if "def test_" in script.read_text() else []
    path = [folder for folder in os.get_exec_path() if folder != os.path.dirname(sys.executable)]
    unactivated = {**os.environ, "PATH": os.pathsep.join(path)}
    unactivated.pop("PYSPARK_PYTHON", None)
    with Program([sys.executable, *command, script], unactivated, cwd=tmp_path) as program:
        assert program.wait(280) == 0
