"""Python imports this as it starts, in every process of a node, because the archive is first on its PYTHONPATH.

The archive holds it as text, because a task may start another version of Python. That one gets only its own module of
this name, which this one would hide.
"""

import importlib.machinery
import importlib.util
import os
import sys

_archive = os.path.dirname(__file__)
_later = [entry for entry in sys.path[sys.path.index(_archive) :] if entry != _archive]
_hidden = importlib.machinery.PathFinder.find_spec(__name__, _later)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
try:
    _startup = importlib.import_module("zoo_cluster.environment.startup")
except ImportError:  # the archive's bytecode is for another Python
    pass
else:
    _startup.enter_node(os.path.dirname(_archive))
