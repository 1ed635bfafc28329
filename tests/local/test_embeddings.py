"""The notebook that streams texts through a real model."""

import os

import nbformat
import pytest
from nbclient import NotebookClient
from support import EMPTY_PYTHON, ROOT, need

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_the_embeddings_find_functions_by_what_they_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", EMPTY_PYTHON)
    need("TEST_MODEL" in os.environ, "needs its model: run scripts/test model")
    notebook = nbformat.read(ROOT / "notebooks/embeddings.ipynb", 4)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "384 dimensions" in printed
    assert "put a list in random order: random.shuffle" in printed
    assert "the middle value of some numbers: statistics.median" in printed
