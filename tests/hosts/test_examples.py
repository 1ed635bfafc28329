"""The README's example and the notebooks, on executors that have only Python and see none of the driver's files."""

import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, examples_of
from support.drivers import BORROW, Program, environment

pytestmark = [pytest.mark.slow, pytest.mark.spark(python="empty"), pytest.mark.timeout(600)]
ON_THE_HOSTS = f"""
from pyspark import SparkConf, SparkContext
import zoo_cluster
{BORROW}
zoo_cluster.init_spark_on_local = lambda *_, **__: sc
"""


def test_the_readmes_example(sc, tmp_path):
    (tmp_path / "example.py").write_text(ON_THE_HOSTS + examples_of(ROOT / "README.md"))
    with Program([sys.executable, "example.py"], environment(sc) | {"HOME": str(tmp_path)}, cwd=tmp_path) as program:
        assert program.wait(500) == 0
        program.expect("best accuracy: 0.97")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("quickstart", r"(?s)sum of squares: 328350.*hosts by rank: \['host\d', 'host\d'\]"),
        ("elasticity", r"ranks: \[0, 1, 2\]"),
        ("etl_to_training", r"held-out accuracy: 0.9\d+ of 114 rows"),
    ],
)
def test_a_notebook(sc, tmp_path, monkeypatch, name, printed):
    for variable, value in environment(sc).items():
        monkeypatch.setenv(variable, value)
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(ON_THE_HOSTS))
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert re.search(printed, "".join(output.get("text", "") for output in outputs))
