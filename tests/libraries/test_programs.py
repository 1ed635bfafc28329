"""The laptop programs in tests/programs give the same result on executors that have only Python."""

import os
import sys

import pytest
from support import ROOT
from support.drivers import BORROW, Program, environment

pytestmark = pytest.mark.timeout(400)
RESULTS = {
    "core_actors": "190",
    "core_graph": "[2.0, -3.0]",
    "core_tasks": "9999996",
    "data_etl": "[29430, 29610, 29790]",
    "data_inference": "24 of 24",
    "rllib_ppo": "4 iterations, 30 steps",
    "serve_models": "[2, 3]",
    "train_torch": "[2.0, -3.0]",
    "train_xgboost": "10 rounds",
    "tune_schedulers": "{'rate': 0.5} 3.984375",
}
THE_ADDED_LINE = f"""
from pyspark import SparkConf, SparkContext
from zoo_cluster import RayContext
{BORROW}
RayContext().init()
"""


def result_of(text, variables, folder):
    (folder / "program.py").write_text(text)
    with Program([sys.executable, "program.py"], variables | {"HOME": str(folder)}, cwd=folder) as program:
        result = program.expect("RESULT", 200)
        assert program.wait() == 0
    return result


def text_of(name):
    return (ROOT / f"tests/programs/{name}.py").read_text()


@pytest.mark.parametrize("name", RESULTS)
def test_on_a_laptop(name, tmp_path):
    assert result_of(text_of(name), dict(os.environ), tmp_path) == RESULTS[name]


@pytest.mark.spark(python="empty", spark__executor__memory="2g")
@pytest.mark.parametrize("name", RESULTS)
def test_on_empty_executors(sc, name, tmp_path):
    assert result_of(THE_ADDED_LINE + text_of(name), environment(sc), tmp_path) == RESULTS[name]
