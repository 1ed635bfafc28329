"""Decides, in the source, which of the driver's libraries an executor gets, and which must not be imported there.

An executor that `keeps_own` gets what it lacks. Any other gets all of the driver's, but keeps a GPU build where the
driver has a CPU build, with those of its own libraries that this needs.

Either way the result is a mix. Each side is taken to be in order by itself, so only requirements that cross from one
side to the other are checked. A library is refused if one of those is broken anywhere below it. It is refused at its
import and not at the start, because most libraries of an environment are never imported.
"""

import os
from collections.abc import Iterator
from dataclasses import field
from functools import cache
from typing import Any

from ..wire.immutable import immutable
from ..wire.messages.environment import Inventory, OwnLibrary
from ..wire.snapshot import NodeLibraries
from . import installed
from .catalog import Catalog, Library

# Their versions differ between any two environments, and change no result.
_INSTALLERS = ("pip", "setuptools", "wheel", "uv")
# Many unrelated libraries have a folder of one of these names.
_SHARED_NAMES = {"nvidia", "benchmarks", "bin", "doc", "docs", "examples", "scripts", "test", "tests", "tools", "utils"}
Chosen = Library | OwnLibrary


@immutable
class Mix:
    """What one kind of executor runs."""

    supplied: dict[str, Library]
    needs: dict[str, list[Library]] = field(default_factory=dict)  # by supplied name, each with itself
    refusals: dict[str, str] = field(default_factory=dict)
    differences: dict[str, tuple[str, str]] = field(default_factory=dict)  # the executor's version, and the driver's

    def summary(self, inventory: Inventory) -> NodeLibraries:
        differing = {name: own for name, (own, _) in self.differences.items()}
        return NodeLibraries("executor" if inventory.keeps_own else "driver", differing=differing)


def decide(inventory: Inventory, catalog: Catalog) -> Mix:
    drivers = catalog.libraries
    own = {library.name: library for library in inventory.libraries}
    supplied = _lacking(inventory, catalog) if inventory.keeps_own else _all_but_kept(own, catalog)
    differences = {
        name: (library.version, drivers[name].version)
        for name, library in sorted(own.items())
        if name in drivers and name not in (*supplied, *_INSTALLERS) and library.version != drivers[name].version
    }
    mix = Mix(supplied, differences=differences)
    chosen: dict[str, Chosen] = {**own, **supplied}
    for name, library in chosen.items() if supplied else ():
        closure, conflicts = _explore(library, chosen)
        needs = [each for each in closure if isinstance(each, Library)]
        if name in supplied:
            mix.needs[name] = needs
            conflicts += filter(None, (_platform_problem(each, inventory) for each in needs))
        if conflicts:
            mix.refusals[name] = conflicts[0]
    return mix


def _lacking(inventory: Inventory, catalog: Catalog) -> dict[str, Library]:
    """Goes by modules too: `xgboost-cpu` is not lacking where `xgboost` is installed."""
    names = {library.name for library in inventory.libraries}
    present = set(inventory.top_level)
    lacking = {
        name: library
        for name, library in catalog.libraries.items()
        if name not in names and not _is_present(library, present)
    }
    return lacking | catalog.loose_modules(present | _top_level_of(lacking.values()))


def _is_present(library: Library, top_level: set[str]) -> bool:
    return not top_level.isdisjoint(_telling_modules(library))


def _telling_modules(library: Chosen) -> set[str]:
    return set(library.modules) - _SHARED_NAMES


def _all_but_kept(own: dict[str, OwnLibrary], catalog: Catalog) -> dict[str, Library]:
    drivers = catalog.libraries
    withheld: set[str] = set()
    kept = []
    for library in own.values():
        if library.is_loaded or library.is_gpu_build:
            rivals = [each for each in drivers.values() if _are_rivals(library, each)]
            if library.is_loaded or not any(each.is_gpu_build for each in rivals):
                withheld.update(each.name for each in rivals)
                kept.append(library)
    for library in kept:  # it grows
        for requirement in _requirements(library, ()):
            name = installed.normalize(requirement.name)
            if name in own and name in drivers and name not in withheld and not _meets(drivers[name], requirement):
                withheld.add(name)
                kept.append(own[name])
    supplied = {name: library for name, library in drivers.items() if name not in withheld}
    return supplied | catalog.loose_modules(_top_level_of([*drivers.values(), *kept]))


def _are_rivals(own: OwnLibrary, drivers: Library) -> bool:
    return own.name == drivers.name or not _telling_modules(own).isdisjoint(drivers.modules)


def _top_level_of(libraries: Any) -> set[str]:
    return {module.partition(".")[0] for library in libraries for module in library.modules}


def _explore(root: Chosen, chosen: dict[str, Chosen]) -> tuple[list[Chosen], list[str]]:
    """Returns the library with all that it requires, and a sentence for each broken requirement among those."""
    visits: list[tuple[str, tuple[str, ...]]] = [(root.name, ())]
    conflicts = []
    for name, extras in visits:  # it grows
        library = chosen[name]
        for requirement in _requirements(library, extras):
            required = chosen.get(installed.normalize(requirement.name))
            if required is None:
                continue
            is_across = isinstance(library, Library) != isinstance(required, Library)
            if is_across and not _meets(required, requirement):
                conflicts.append(_describe_conflict(library, requirement, required))
            visit = (required.name, tuple(sorted(requirement.extras)))
            if visit not in visits:
                visits.append(visit)
        # JAX and TensorFlow find CUDA by a relative path, with no import, and name it only in an extra.
        optional = (installed.name_in(text) for text in library.requires if text.startswith("nvidia"))
        visits += [(each, ()) for each in dict.fromkeys(optional) if each in chosen and (each, ()) not in visits]
    return [chosen[name] for name in dict(visits)], conflicts


def _requirements(library: Chosen, extras: tuple[str, ...]) -> Iterator[Any]:
    for text in library.requires:
        if (extras or not installed.is_optional(text)) and (requirement := _parse(text, extras)):
            yield requirement


@cache
def _parse(text: str, extras: tuple[str, ...]) -> Any:
    """Returns None for a requirement that does not apply here, or that pip would not understand either."""
    from packaging.requirements import Requirement  # slow to import, and an executor that has all needs none

    try:
        requirement = Requirement(text)
        marker = requirement.marker
        return requirement if not marker or any(marker.evaluate({"extra": each}) for each in ("", *extras)) else None
    except ValueError:
        return None


def _meets(library: Chosen, requirement: Any) -> bool:
    try:
        return not requirement.specifier or bool(requirement.specifier.contains(library.version, prereleases=True))
    except ValueError:  # a version that follows no standard
        return True


def _describe_conflict(library: Chosen, requirement: Any, required: Chosen) -> str:
    def whose(each: Chosen) -> str:
        return "the driver's" if isinstance(each, Library) else "the executor's"

    return (
        f"{whose(library)} {library.name} {library.version} requires {requirement.name}{requirement.specifier}, "
        f"and {whose(required)} {required.name} is {required.version}. "
        "Install versions on the driver that agree with the executor's, or set environment='driver'."
    )


def _platform_problem(library: Library, inventory: Inventory) -> str | None:
    way_out = f"Install {library.name} on the executors, or run the driver on a host like theirs."
    machine = os.uname().machine
    if inventory.machine != machine and library.is_native:
        return f"the driver's {library.label} is built for {machine}, and this CPU is {inventory.machine}. {way_out}"
    if inventory.glibc < installed.glibc() and library.is_native and inventory.glibc < library.oldest_glibc:
        has = f"has {_dotted(inventory.glibc)}" if inventory.glibc else "has another C library"
        return (
            f"the driver's {library.label} needs glibc {_dotted(library.oldest_glibc)}, and this host {has}. {way_out}"
        )
    return None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
