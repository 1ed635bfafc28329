"""Which of the driver's libraries an executor gets, and which mixes are refused."""

import importlib.metadata
import json
import os
import py_compile
import random
import shutil
import sys
import sysconfig
from dataclasses import replace

import pytest
from packaging.requirements import Requirement
from support.libraries import install, write

from zoo_cluster.environment import installed, libraries, plan
from zoo_cluster.environment.catalog import Catalog
from zoo_cluster.environment.conda import Conda, CondaPackage
from zoo_cluster.environment.libraries import SITE
from zoo_cluster.node import parcels


class Sides:
    def __init__(self, folder, monkeypatch):
        self.driver, self.executor, self._monkeypatch = folder / "driver" / SITE, folder / "executor", monkeypatch

    @property
    def catalog(self):
        return Catalog([str(self.driver)], Conda(str(self.driver.parents[2])))

    def decide(self, has_ray, environment="auto", loaded=(), **changes):
        self._monkeypatch.setattr(libraries, "own_folders", lambda: [str(self.executor)])
        self._monkeypatch.setattr(libraries.versions, "ray_version", lambda: "2" if has_ray else None)
        return plan.decide(replace(libraries.take_inventory(environment, "2", loaded), **changes), self.catalog)


@pytest.fixture
def sides(tmp_path, monkeypatch):
    return Sides(tmp_path, monkeypatch)


def needs(mix, name):
    return sorted(library.name for library in mix.needs[name])


def test_an_executor_with_the_drivers_ray_gets_only_what_it_lacks(sides):
    install(sides.driver, "model", requires=["Has.It>=1", "lacks-it[fast]", "docs; extra == 'doc'", "w; os_name=='nt'"])
    install(sides.driver, "lacks-it", requires=["speed; extra == 'fast'"])
    for name in ("has-it", "speed", "docs", "w", "pip", "pyspark"):
        install(sides.driver, name, "2.0")
    install(sides.driver, "boost-cpu", files={"boost/__init__.py": ""})
    write(sides.driver, {"by_hand.py": ""})
    install(sides.driver, "speed", "2.0", files={"speed.py": "", "tests/__init__.py": ""})
    write(sides.executor, {"tests/__init__.py": ""})
    for name in ("has-it", "pip", "boost"):
        install(sides.executor, name, "1.5")
    mix = sides.decide(has_ray=True)
    assert sorted(mix.supplied) == ["by_hand", "docs", "lacks-it", "model", "speed", "w"]
    assert mix.supplied["speed"].version == "2.0"
    assert needs(mix, "model") == ["lacks-it", "model", "speed"]
    assert mix.differences == {"has-it": ("1.5", "2.0")}
    assert not mix.refusals
    assert "has-it" in sides.decide(has_ray=False).supplied
    assert "has-it" in sides.decide(has_ray=True, environment="driver").supplied


def test_a_broken_requirement_refuses_all_above_it_and_names_both_versions(sides):
    install(sides.driver, "app", requires=["frames"])
    install(sides.driver, "frames", "3.0", requires=["arrays>=2"])
    install(sides.driver, "arrays", "2.1")
    install(sides.driver, "colours", "9.0")
    install(sides.executor, "arrays", "1.26")
    install(sides.executor, "plots", "0.5", requires=["colours<9"])
    refusals = sides.decide(has_ray=True).refusals
    assert sorted(refusals) == ["app", "frames", "plots"]
    assert "driver's frames 3.0 requires arrays>=2, and the executor's arrays is 1.26" in refusals["app"]
    assert "executor's plots 0.5 requires colours<9, and the driver's colours is 9.0" in refusals["plots"]


GPU_BUILDS = {
    "a local version": ("torch", "2.4+cu121", {}),
    "NVIDIA's wheels": ("torch", "2.4", {"requires": ["nvidia-cublas-cu12; platform_system == 'Linux'"]}),
    "its files": ("torch", "2.4", {"files": {"torch/__init__.py": "", "torch/lib/libtorch_cuda.so": ""}}),
    "its name": ("torch-gpu", "2.4", {"files": {"torch/__init__.py": ""}}),
}


@pytest.mark.parametrize("sign", GPU_BUILDS)
def test_a_cpu_build_never_replaces_a_gpu_build_unless_the_user_says_so(sides, sign):
    name, version, more = GPU_BUILDS[sign]
    install(sides.executor, name, version, **{**more, "requires": [*more.get("requires", ()), "sympy==1.1", "typed"]})
    install(sides.driver, "torch", "2.5+cpu")
    for library in ("sympy", "typed"):
        install(sides.executor, library, "1.1")
        install(sides.driver, library, "1.2")
    mix = sides.decide(has_ray=False)
    assert (list(mix.supplied), mix.refusals) == (["typed"], {})
    assert "torch" in sides.decide(has_ray=False, environment="driver").supplied


def test_the_drivers_gpu_build_comes_with_the_cuda_that_only_an_extra_names(sides):
    install(sides.executor, "jax", "1.0+cuda12")
    install(sides.driver, "jax", "2.0+cuda12", requires=["nvidia-blas; extra == 'cuda'"])
    install(sides.driver, "nvidia-blas", files={"nvidia/blas/lib/libblas.so.12": ""})
    assert needs(sides.decide(has_ray=False), "jax") == ["jax", "nvidia-blas"]


def test_what_a_spark_task_has_loaded_stays(sides):
    for side in (sides.driver, sides.executor):
        install(side, "arrays")
        install(side, "arrow")
    assert list(sides.decide(has_ray=False, loaded=["arrays"]).supplied) == ["arrow"]


@pytest.mark.parametrize(
    ("host", "refused", "said"),
    [
        ({}, [], ""),
        ({"machine": "s390x"}, ["app", "built", "fast"], "fast 1.0 is built for .*, and this CPU is s390x"),
        ({"glibc": (2, 27)}, ["app", "built", "fast"], "fast 1.0 needs glibc 2.28, and this host has 2.27"),
        ({"glibc": (2, 28)}, ["built"], ""),
        ({"glibc": ()}, ["app", "built", "fast"], "has another C library"),
    ],
)
def test_native_code_that_cannot_run_is_refused_by_name(sides, monkeypatch, host, refused, said):
    monkeypatch.setattr(installed, "glibc", lambda: (2, 36))
    install(sides.driver, "app", requires=["fast"])
    install(sides.driver, "fast", files={"fast.abi3.so": ""}, tag="cp39-abi3-manylinux_2_28_x86_64")
    install(sides.driver, "built", files={"built.so": b"\0GLIBC_2.4\0GLIBC_2.34\0"}, tag="cp311-cp311-linux_x86_64")
    install(sides.driver, "pure")
    refusals = sides.decide(has_ray=False, **host).refusals
    assert sorted(refusals) == refused
    if said:
        with pytest.raises(ImportError, match=f"{said}.*Install fast on the executors"):
            raise ImportError(refusals["app"])


@pytest.mark.parametrize("seed", range(25))
def test_whatever_is_not_refused_has_its_requirements_met(sides, seed):
    """Each side is in order by itself, as pip leaves it."""
    chance = random.Random(seed)
    world = {}
    for side in (sides.driver, sides.executor):
        versions = {f"l{number}": chance.randint(1, 3) for number in range(9) if chance.random() < 0.7}
        for name, version in versions.items():
            others = chance.sample(sorted(versions), min(len(versions), chance.randint(0, 2)))
            requires = [f"{each}{chance.choice(['>=', '<=', '=='])}{versions[each]}" for each in others]
            world[side, name] = f"{version}{'+cu1' * (chance.random() < 0.2)}", requires
            install(side, name, world[side, name][0], requires=requires)
    mix = sides.decide(has_ray=chance.random() < 0.5)

    def runs(name):
        return world[sides.driver if name in mix.supplied else sides.executor, name]

    def is_sound(name):
        reached, broken = [name], False
        for each in reached:
            for requirement in map(Requirement, runs(each)[1]):
                broken |= runs(requirement.name)[0] not in requirement.specifier
                reached += {requirement.name} - set(reached)
        assert name not in mix.supplied or needs(mix, name) == sorted(mix.supplied.keys() & reached)
        return not broken

    assert {name for _, name in world if not is_sound(name)} == set(mix.refusals)


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        (["a/__init__.py", "a/b/c.py", "a.libs/libz.so.1", "a-1.dist-info/RECORD", "../../../bin/a"], ["a"]),
        (["google/protobuf/__init__.py", "google/_upb/_message.abi3.so"], ["google._upb._message", "google.protobuf"]),
        (["six.py", "__pycache__/six.cpython-311.pyc", "1f__mypyc.so", "x.pth"], ["1f__mypyc", "six"]),
        (["nvidia/blas/lib/libblas.so.12"], ["nvidia"]),
        (["__editable__.a-1.pth", "__editable___a_1_finder.py"], []),
    ],
)
def test_the_modules_of_a_library(files, modules):
    assert installed.modules_in(files) == modules


def test_our_reader_agrees_with_pythons_on_this_environment():
    folder = sysconfig.get_path("purelib")
    theirs = {
        installed.normalize(each.name): (each.version, each.requires or [], list(map(str, each.files)))
        for each in importlib.metadata.distributions(path=[folder])
    }
    ours = installed.distributions([folder])
    assert len(ours) > 50
    for name, (version, requires, files) in theirs.items():
        assert (ours[name].version, ours[name].requires) == (version, requires)
        assert set(map(os.path.normpath, files)) <= set(map(os.path.normpath, ours[name].files))


def test_an_egg_without_a_list_of_files_is_taken_by_its_folders(sides):
    egg = {"PKG-INFO": "Name: Old\r\nVersion: 0.3\r\n", "top_level.txt": "old\n", "requires.txt": "six>=1\n\n[x]\ny\n"}
    write(sides.driver / "Old-0.3-py3.11.egg-info", egg)
    write(sides.driver, {"old/__init__.py": ""})
    library = sides.catalog.libraries["old"]
    assert (library.version, library.requires) == ("0.3", ["six>=1"])
    assert f"{SITE}/old/__init__.py" in [entry.name for entry in library.contents()]


def test_a_parcel_has_only_bytecode_that_is_valid_and_no_file_from_outside_the_prefix(sides):
    install(sides.driver, "a", files={"a/new.py": "", "a/old.py": "", "../../../share/x": "", "../../../../far": ""})
    for name in ("new", "old"):
        py_compile.compile(sides.driver / f"a/{name}.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.utime(sides.driver / "a/old.py", (5, 5))
    names = [entry.name.removeprefix(f"{SITE}/") for entry in sides.catalog.libraries["a"].contents()]
    wanted = ["a/new.py", f"a/__pycache__/new.{sys.implementation.cache_tag}.pyc", "a/old.py", "share/x"]
    assert [name for name in names if "dist-info" not in name] == wanted


def test_a_library_that_was_replaced_is_not_sent_under_its_old_name(sides):
    install(sides.driver, "a", "1")
    old = sides.catalog.libraries["a"]
    assert (old.version, old.modules, len(old.contents())) == ("1", ["a"], 4)
    shutil.rmtree(old.path)
    install(sides.driver, "a", "2")
    with pytest.raises(OSError, match="no longer has a 1"):
        old.contents()


def test_a_conda_library_brings_its_shared_libraries_and_not_python(sides):
    install(sides.driver, "arrays")
    prefix = sides.driver.parents[2]
    packages = {
        "arrays": ([f"{SITE}/arrays-1.0.dist-info/METADATA"], ["python >=3", "libblas 3.*", "__glibc >=2.17"]),
        "python": (["lib/libpython3.so", f"{SITE}/README.txt"], ["openssl"]),
        "openssl": (["lib/libssl.so.3"], []),
        "libblas": (["lib/libblas.so.3"], ["libopenblas"]),
        "libopenblas": (["lib/libopenblas.so.0", "include/blas.h", "lib/libopenblas.a"], ["__glibc >=2.28,<3"]),
    }
    for name, (files, depends) in packages.items():
        record = {"name": name, "version": "1", "files": files, "depends": depends}
        write(prefix, {f"conda-meta/{name}-1-0.json": json.dumps(record)})
    write(prefix, {"lib/libopenblas.so.0": "code"})
    (prefix / "lib/libblas.so.3").symlink_to("libopenblas.so.0")
    library = sides.catalog.libraries["arrays"]
    entries = [(entry.name, entry.target) for package in library.shared_libraries for entry in package.contents()]
    assert entries == [("lib/libblas.so.3", "libopenblas.so.0"), ("lib/libopenblas.so.0", "")]
    assert library.oldest_glibc == (2, 28)


def test_condas_openssl_travels_under_another_name(sides):
    prefix = write(sides.driver.parents[2], {"lib/libssl.so.3": b"\0libssl.so.3\0libcrypto.so.3\0libc.so.6\0"})
    package = CondaPackage(str(prefix), {"name": "openssl", "version": "3", "files": ["lib/libssl.so.3"]})
    assert b"".join(map(bytes, parcels._chunks(package.contents()))) == b"\0libssl.zo.3\0libcrypto.zo.3\0libc.so.6\0"
    assert {entry.name: entry.target for entry in package.contents()}["lib/libssl.zo.3"] == "libssl.so.3"
    assert b".zo" not in (prefix / "lib/libssl.so.3").read_bytes()
