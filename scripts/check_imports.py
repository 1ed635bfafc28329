"""Checks the package's imports: they go down the layers, form no circle, and never lead out of what is shipped.

It also checks that only a few folders touch the private parts of Ray and PySpark. Every import statement counts,
also one inside a function or under TYPE_CHECKING.

    python scripts/check_imports.py [PACKAGE_FOLDER]
"""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TOP_LEVEL = "top level"
LAYERS = ["cli", TOP_LEVEL, "data", "driver", "controller", "view", "environment", "storage", "node", "wire"]
# What a part may not import, although it lies below. The core does no I/O.
FORBIDDEN = {
    "controller": ["node.ray"],
    "controller.core": ["node.linux", "wire.network", "wire.channel", "wire.event_loop", "wire.worker"],
}
FORBIDDEN_LIBRARIES = {"controller": ["ray", "pyspark"]}
# The mutable state of the controller, and the only part that may see it.
CORE_STATE = ["controller.core.fleet", "controller.core.node"]
CORE_STATE_USERS = ["controller.core"]
# The only folders that may touch the private parts of Ray and PySpark.
ADAPTERS = ["driver.ray", "driver.spark", "data.ray", "node.ray", "node.tools", "storage.hadoop.driver_jvm"]
PRIVATE_NAMES = {"_private", "_raylet", "_jvm", "_jsc", "_jrdd", "_jdf", "_gateway"}


class Module(NamedTuple):
    name: str  # dotted, without the package's own name; "" is the package itself
    path: Path
    tree: ast.Module


class Import(NamedTuple):
    line: int
    name: str  # the full dotted name of what is imported
    module: str | None  # the module of the package that holds it; None for a library


class Package:
    """The parsed modules of a package."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules: dict[str, Module] = {}
        for path in sorted(folder.rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            name = ".".join(part for part in parts if part != "__init__")
            self.modules[name] = Module(name, path, ast.parse(path.read_text(encoding="utf-8")))
        self.shipped = self._read_shipped()

    def _read_shipped(self) -> list[str]:
        """Reads the list by which the archive is packed."""
        bundle = self.modules.get("node.bundle")
        for statement in bundle.tree.body if bundle else ():
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "SHIPPED":
                return list(ast.literal_eval(statement.value))
        return []

    def is_shipped(self, module_name: str) -> bool:
        """A package is shipped with any of its modules."""
        return any(is_within(module_name, [name]) or is_within(name, [module_name]) for name in self.shipped)

    def layer_of(self, module_name: str) -> str:
        first, _, _ = module_name.partition(".")
        if first in LAYERS or (first and (self.folder / first).is_dir()):
            return first
        return TOP_LEVEL

    def imports_of(self, module: Module) -> Iterator[Import]:
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield Import(node.lineno, alias.name, self._own_module(alias.name))
            elif isinstance(node, ast.ImportFrom):
                source = self._absolute_source(module, node)
                for alias in node.names:
                    name = f"{source}.{alias.name}"
                    is_module = self._own_module(name) in self.modules
                    yield Import(node.lineno, name, self._own_module(name if is_module else source))

    def _absolute_source(self, module: Module, node: ast.ImportFrom) -> str:
        parts: list[str] = []
        if node.level:
            folders = module.path.relative_to(self.folder.parent).parts[:-1]
            parts += folders[: len(folders) - node.level + 1]
        if node.module:
            parts.append(node.module)
        return ".".join(parts)

    def _own_module(self, name: str) -> str | None:
        first, _, rest = name.partition(".")
        return rest if first == self.folder.name else None


def is_within(name: str, parts: list[str]) -> bool:
    return any(name == part or name.startswith(f"{part}.") for part in parts)


def own_import_problems(package: Package, importer: str, imported: str) -> Iterator[str]:
    if imported not in package.modules:
        yield f"there is no module {imported}"
        return
    layer = package.layer_of(importer)
    imported_layer = package.layer_of(imported)
    goes_up = imported_layer in LAYERS[: LAYERS.index(layer)]
    if goes_up and importer != "__main__":
        yield f"{layer} may not import {imported or 'the package'}, which is in a higher layer"
    if is_within(importer, package.shipped) and not package.is_shipped(imported):
        yield f"{importer} is shipped to the nodes, and {imported} is not"
    for part, forbidden in FORBIDDEN.items():
        if is_within(importer, [part]) and is_within(imported, forbidden):
            yield f"{part} may not import {imported}"
    if is_within(imported, CORE_STATE) and not is_within(importer, CORE_STATE_USERS):
        yield f"only {', '.join(CORE_STATE_USERS)} may import {imported}"


def library_import_problems(importer: str, name: str) -> Iterator[str]:
    for part, libraries in FORBIDDEN_LIBRARIES.items():
        if is_within(importer, [part]) and is_within(name, libraries):
            yield f"{part} may not import {name}"
    if PRIVATE_NAMES.intersection(name.split(".")) and not is_within(importer, ADAPTERS):
        yield f"only adapters may import {name}"


def private_attributes(module: Module) -> Iterator[ast.Attribute]:
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE_NAMES:
            is_own_field = ast.unparse(node) == "self._raylet"  # not Ray's module of that name
            if not is_own_field:
                yield node


def module_problems(package: Package, module: Module) -> Iterator[str]:
    layer = package.layer_of(module.name)
    if layer not in LAYERS:
        yield f"{module.path}: the folder {layer} is not one of the layers"
        return
    for line, name, imported in package.imports_of(module):
        if imported is None:
            found = library_import_problems(module.name, name)
        else:
            found = own_import_problems(package, module.name, imported)
        for problem in found:
            yield f"{module.path}:{line}: {problem}"
    if not is_within(module.name, ADAPTERS):
        for attribute in private_attributes(module):
            yield f"{module.path}:{attribute.lineno}: only adapters may use {attribute.attr}"


def circles(package: Package) -> Iterator[list[str]]:
    """Yields circles of modules, in which each imports the next. Each is cut open before the search goes on."""
    imports = {}
    for name, module in package.modules.items():
        imported = {each.module for each in package.imports_of(module) if each.module is not None}
        imports[name] = sorted(imported - {name})
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        imports[circle[0]].remove(circle[1])
        yield circle


def problems(folder: Path) -> list[str]:
    package = Package(folder.resolve())
    if not package.modules:
        return [f"{folder} holds no modules"]
    found = []
    for module in package.modules.values():
        found += module_problems(package, module)
    for circle in circles(package):
        found.append("a circle of imports: " + " -> ".join(name or "__init__" for name in circle))
    return list(dict.fromkeys(found))


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0]) if arguments else Path(__file__).parent.parent / "zoo_cluster"
    found = problems(folder)
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
