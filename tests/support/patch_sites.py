"""Finds in the package's source what it changes in other people's code, and which private names of Ray it uses."""

import ast
import functools
import re


class Source:
    """`texts` are the modules, by name. Results map what was found to one place where it was."""

    def __init__(self, texts):
        self._trees = {name: ast.parse(text) for name, text in texts.items()}
        nodes = [node for tree in self._trees.values() for node in ast.walk(tree)]
        self._own_fields = {field for node in nodes if isinstance(node, ast.ClassDef) for field in _fields_of(node)}
        self._setters = {"setattr", "delattr"}
        self._setters |= {node.name for node in nodes if isinstance(node, ast.FunctionDef) and _is_setter(node)}

    def changes(self):
        """Gives `owner.attribute`, as the source spells it. For a computed attribute: `owner.* in function`."""
        found = {}
        for name, tree in self._trees.items():
            foreign = _foreign_names(tree)
            setters = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _is_setter(node)]
            in_setters = {node for setter in setters for node in ast.walk(setter) if isinstance(node, ast.Call)}
            for scope, node in _scoped_nodes(tree):
                if node not in in_setters and (change := self._change_by(node, foreign)):
                    owner, attribute = change
                    if attribute == "*":
                        attribute += f" in {getattr(scope, 'name', 'the module')}"
                    found[f"{_last_name(owner)}.{attribute}"] = f"{name}:{node.lineno}"
        return found

    def _change_by(self, node, foreign):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                return None
            case ast.Attribute(value=owner, attr=attribute, ctx=ast.Store() | ast.Del()):
                root = ast.unparse(owner).partition(".")[0]
                is_ours = attribute in self._own_fields and root not in foreign
                return None if is_ours else (owner, attribute)
            case ast.Subscript(value=table, slice=key, ctx=ast.Store() | ast.Del()) if _namespace_owner(table):
                return _namespace_owner(table), _text(key)
            case ast.Call(func=ast.Attribute(value=table, attr="update" | "setdefault")) if _namespace_owner(table):
                return _namespace_owner(table), "*"
            case ast.Call(func=function, args=[owner, key, *_]) if _last_name(function) in self._setters:
                return owner, _text(key)
            case ast.Call(args=[ast.Name(id=function), owner, key, *_]) if function in self._setters:  # a callback
                return owner, _text(key)

    def private_names(self):
        """Gives the dotted names under `ray` that have a private part, as far as imports tell."""
        found = {}
        for name, tree in self._trees.items():
            at_top = _imports(ast.Module([each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]))
            inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            in_scope = functools.cache(_imports)
            for scope, node in _scoped_nodes(tree):
                if isinstance(node, (ast.Name, ast.Attribute)) and node not in inner:
                    text = re.sub(r"^sys\.modules\['(ray[\w.]*)'\]", r"\1", ast.unparse(node))
                    root, *rest = text.partition("(")[0].split(".")
                    parts = [*({"ray": "ray"} | at_top | in_scope(scope)).get(root, "").split("."), *rest]
                    if parts[0] == "ray" and any(part.startswith("_") and not part.endswith("__") for part in parts):
                        found[".".join(parts)] = f"{name}:{node.lineno}"
        return found


def _scoped_nodes(tree):
    """Yields each node, after the function, method or other outermost statement that holds it."""
    for statement in tree.body:
        for scope in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            for node in ast.walk(scope):
                yield scope, node


def _fields_of(class_node):
    for node in ast.walk(class_node):
        match node:
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield name


def _is_setter(function):
    """Whether it passes its first two parameters to setattr. Then its callers are the ones that change something."""
    parameters = [argument.arg for argument in function.args.args[:2]]
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and _last_name(node.func) == "setattr"]
    return any([ast.unparse(argument) for argument in call.args[:2]] == parameters for call in calls)


def _imports(tree):
    """Gives the full names of what is imported from outside the package, by their names in the module."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return imported


def _foreign_names(tree):
    """Those that are imported, or untyped: our own objects have types."""
    names = set(_imports(tree))
    for node in ast.walk(tree):
        match node:
            case ast.arg(arg=name, annotation=kind) | ast.AnnAssign(target=ast.Name(id=name), annotation=kind):
                if kind and ast.unparse(kind) in ("Any", "ModuleType"):
                    names.add(name)
    return names


def _namespace_owner(table):
    match table:
        case ast.Call(func=ast.Name(id="vars"), args=[owner]) | ast.Attribute(value=owner, attr="__dict__"):
            return owner
        case ast.Attribute(attr="modules"):
            return table


def _last_name(node):
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(args=[ast.Constant(value=str(module))]) | ast.Subscript(slice=ast.Constant(value=str(module))):
            return module.rpartition(".")[2]
    return ast.unparse(node)


def _text(key):
    return key.value if isinstance(key, ast.Constant) else "*"
