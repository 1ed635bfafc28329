"""Ray imports this in each worker, forked or not, before its first task."""

from contextlib import ExitStack

from ..node.ray import copied_variables
from . import spark_habits
from .own_code import OwnCodeFinder

if OwnCodeFinder.installed:
    OwnCodeFinder.installed.join_program()
spark_habits.install()
copied_variables.filter_runtime_envs(ExitStack())
