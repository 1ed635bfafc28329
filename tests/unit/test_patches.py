"""The list of Ray's patches, against the installed Ray. Nothing here starts it."""

import os
import re
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import ray
from support.patch_sites import Source

from zoo_cluster import ClusterError, ConfigError
from zoo_cluster.driver.ray import driver, environment, session_gates
from zoo_cluster.node import versions
from zoo_cluster.node.ray import gcs, patches, worker_preload
from zoo_cluster.node.ray.import_hook import after_import
from zoo_cluster.node.ray.options import UV_RUN_SWITCH
from zoo_cluster.wire.views import RayletAddress

RAYLET = RayletAddress("node", 1, "head:1", "ip", "/tmp", "ray-id")
NAMED = {name: value for name, value in vars(patches).items() if isinstance(value, patches.Patch)}
ALL = [*NAMED.values(), *patches.PUBLIC_WRAPPERS, *patches.FAST_START]
NEED_A_SESSION = (patches.READ_MEMBERSHIP, patches.LIVING_OBJECTS)
# Assignments that change no behaviour of Ray's, or of what it runs on.
NO_PATCHES = {
    *("context.check_hostname", "context.minimum_version", "context.num_tickets"),  # of our own SSLContext
    *("sys.argv", "sys.executable", "start.epilog", "lexer.quotes", "lexer.commenters", "lexer.whitespace_split"),
    *("_this_thread.in_signal_handler", "_searching.is_on", "cls.* in immutable", "unknown._name_", "unknown._value_"),
    *("wrapper.__name__", "wrapper.__qualname__", "cls.__doc__", "module.__doc__", "worker.instead_of_new_interpreter"),
    *("module.__getattr__", "module.* in exec_module", "column.handed_out", "column.as_given"),  # on our own
    *("batches._bypass_serializer", "relation._relation_id", "context.pythonExec"),  # on objects of PySpark's
}


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(patches, "_warned", set())
    monkeypatch.setattr(patches, "_ruled_out", set())
    monkeypatch.setattr(session_gates, "_plain_auto_init", None)


@pytest.mark.corner
def test_a_supported_ray_passes_every_check():
    release = versions.minor(ray.__version__)
    for patch in ALL:
        if patch not in NEED_A_SESSION and release >= patch.since:
            assert patch.missing() is None


@pytest.fixture(scope="module")
def texts():
    return {str(path): path.read_text() for path in Path(patches.__file__).parents[2].rglob("*.py")}


def test_the_code_consults_every_patch(texts):
    consulted = set(re.findall(r"patches\.(\w+)\.available\(\)", "".join(texts.values())))
    assert consulted == NAMED.keys() - {"GCS_CLIENT", "REFUSE_IN_SPARK_TASKS"}
    assert {patches.GCS_CLIENT, patches.REFUSE_IN_SPARK_TASKS} <= set(patches.ON_DRIVER)  # others use them


def test_the_list_has_all_that_the_package_changes_and_every_private_name_of_ray_that_it_uses(texts):
    source = Source(texts)
    changes = source.changes()
    listed = {change for patch in ALL for change in patch.changes}
    unlisted = {change: place for change, place in changes.items() if change not in listed | NO_PATCHES}
    assert unlisted == {}, "list these under `changes` in patches.py"
    assert listed - changes.keys() == set(), "the package no longer makes these changes"

    needs = [name for patch in ALL for need in patch.needs + patch.if_present for name in need.split(" or ")]
    known = [f"{need.partition('(')[0].replace(':', '.')}." for need in needs]
    unlisted = {
        name: place
        for name, place in source.private_names().items()
        if not any(need.startswith(f"{name}.") or f"{name}.".startswith(need) for need in known)
    }
    assert unlisted == {}, "list these under `needs` in patches.py"


@pytest.mark.parametrize(
    ("statement", "change"),
    [
        ("ray.get = print", "ray.get"),
        ("ray._private.node.time = None", "node.time"),  # although a class of ours has that field
        ("other.time, _ = None, None", "other.time"),
        ("del find().wait", "find().wait"),
        ("sys.modules['ray.actor'].exit_actor = print", "actor.exit_actor"),
        ("setattr(ray, 'get', print)", "ray.get"),
        ("swap(ray, 'get')", "ray.get"),
        ("swap(ray, name)", "ray.* in patch"),
        ("undo.callback(delattr, ray, 'get')", "ray.get"),
        ("vars(ray)['get'] = print", "ray.get"),
        ("ray.__dict__.update(get=print)", "ray.* in patch"),
        ("sys.modules['raydp'] = None", "modules.raydp"),
        ("ours.time = 1", None),
    ],
)
def test_the_search_sees_each_way_to_patch(statement, change):
    helpers = "class Ours:\n    time: float\ndef swap(owner, name):\n    setattr(owner, name, None)"
    user = f"import ray\ndef patch(ours: Ours, other: Any):\n    {statement}"
    assert list(Source({"helpers": helpers, "user": user}).changes()) == [change] * bool(change)


def test_the_search_sees_private_names_however_they_are_imported():
    text = "def f():\n    from ray._private import state as s\n    s.a, ray._raylet.B(), sys.modules['ray']._c, ray.get"
    assert Source({"user": text}).private_names().keys() == {"ray._private.state.a", "ray._raylet.B", "ray._c"}


def test_a_patch_that_has_failed_its_trial_is_left_out_with_one_warning():
    with pytest.warns(UserWarning, match=r"failed a trial .*\(it hung\), so a reference .* may name a new") as caught:
        patches.FRESH_JOB_ID.rule_out("it hung")
        plain = ray._private.state.next_job_id
        with driver._fresh_job_id():
            assert ray._private.state.next_job_id is plain
    assert len(caught) == 1


def test_ray_train_polls_often_on_a_small_cluster_and_never_less_often_than_by_default(monkeypatch):
    constants = pytest.importorskip("ray.train.v2._internal.constants")
    controller = import_module(worker_preload.TRAIN_CONTROLLER)
    monkeypatch.setattr(controller, "DEFAULT_HEALTH_CHECK_INTERVAL_S", None)
    worker_preload.pace_train(controller)
    reading = "float(os.getenv(HEALTH_CHECK_INTERVAL_S_ENV_VAR,DEFAULT_HEALTH_CHECK_INTERVAL_S))"
    assert reading in "".join(Path(controller.__file__).read_text().split())

    def interval(nodes):
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True}] * nodes + [{"Alive": False}] * 99)
        return float(controller.DEFAULT_HEALTH_CHECK_INTERVAL_S)

    assert [interval(nodes) for nodes in (1, 5, 50)] == [0.05, 0.05, 0.5]
    assert interval(5000) == constants.DEFAULT_HEALTH_CHECK_INTERVAL_S


def test_a_module_is_patched_at_its_import_also_after_somebody_has_only_looked_for_it(tmp_path, monkeypatch):
    (tmp_path / "patched_late.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    patched = []
    with ExitStack() as undo:
        after_import("patched_late", patched.append, undo)
        assert find_spec("patched_late")
        assert patched == []
        import_module("patched_late")
    assert patched == [sys.modules.pop("patched_late")]


def enter(manager):
    with manager:
        pass


@pytest.mark.parametrize(
    ("module", "name", "use", "cost"),
    [
        ("ray._private.state", "next_job_id", lambda: enter(driver._fresh_job_id()), "may name a new object"),
        ("ray._private.auto_init_hook", "auto_init_ray", lambda: session_gates.guard(print), "no HeadLostError"),
        ("ray.exceptions", "ActorDiedError", lambda: driver.explain_deaths(str)(), "only the events"),
        ("ray._raylet", "sys", lambda: enter(session_gates.interrupting_waits(ClusterError)), "may end the process"),
        ("ray._raylet", "Config", environment.reread, "keeps the settings"),
        ("ray._private.ray_constants", UV_RUN_SWITCH, lambda: environment.ignore_uv_run()(), "may need uv"),
    ],
)
def test_a_missing_name_costs_one_warning(monkeypatch, module, name, use, cost):
    monkeypatch.delattr(import_module(module), name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use()
        use()
    (warning,) = caught
    assert re.search(f"has no {module}.{name}.*, so .*{cost}", str(warning.message))


@pytest.mark.parametrize(
    "method", ["get_current_job_id", "get_job_config", "get_local_actor_state", "get_owner_address", "shutdown_driver"]
)
def test_a_core_worker_that_lacks_a_method_of_the_gate_is_not_gated(monkeypatch, method):
    others = {name: print for name in dir(ray._raylet.CoreWorker) if name != method and not name.startswith("_")}
    monkeypatch.setattr(ray._raylet, "CoreWorker", type("CoreWorker", (), others))
    with pytest.warns(UserWarning, match=f"has no ray._raylet.CoreWorker.{method}"):
        assert not patches.GATE_CALLS.available()


def test_a_missing_module_or_keyword_counts_as_a_missing_name(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda address, **keywords: keywords.pop("_temp_dir"))
    with pytest.warns(UserWarning, match=r"no ray.init\(_node_ip_address\)"):
        assert driver._node_keywords(RAYLET) == {}
    monkeypatch.setitem(sys.modules, "ray._private.log_monitor", None)
    with pytest.raises(patches.MissingName, match="ray._private.log_monitor"):
        patches.require_fast_start()


def test_a_function_that_has_no_other_way_says_so(monkeypatch):
    monkeypatch.delattr(ray._private.worker, "global_worker")
    with pytest.warns(UserWarning), pytest.raises(ClusterError, match="cannot read the cluster's membership"):
        gcs.read_membership()


def test_rays_use_of_uv_is_off_for_a_while_unless_the_user_has_asked_for_it(monkeypatch):
    def switches():
        return getattr(ray._private.ray_constants, UV_RUN_SWITCH), os.environ.get(UV_RUN_SWITCH)

    monkeypatch.setattr(ray._private.ray_constants, UV_RUN_SWITCH, True)
    monkeypatch.delenv(UV_RUN_SWITCH, raising=False)
    undo = environment.ignore_uv_run()
    assert switches() == (False, "0")
    undo()
    assert switches() == (True, None)
    monkeypatch.setenv(UV_RUN_SWITCH, "1")
    environment.ignore_uv_run()
    assert switches() == (True, "1")


@pytest.mark.corner
def test_keywords_are_refused_early_only_if_ray_would_refuse_them(tmp_path):
    runtime_env = {"working_dir": tmp_path, "py_modules": [re, "s3://bucket/a.zip"], "worker_process_setup_hook": print}
    driver.check_keywords({"runtime_env": runtime_env, "namespace": "a", "_tracing_startup_hook": None})
    for wrong in ({"env_vars": {"A": 1}}, {"py_modules": [str(tmp_path / "gone")]}, "text"):
        with pytest.raises(ConfigError, match="runtime_env: "):
            driver.check_keywords({"runtime_env": wrong})


def test_only_a_session_that_cannot_list_its_objects_warns_of_that(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert driver.living_objects() == set()  # as after stop()
    monkeypatch.setattr(driver, "is_connected", lambda: True)
    with pytest.warns(UserWarning, match="stay on the nodes' disks"):
        assert driver.living_objects() is None
