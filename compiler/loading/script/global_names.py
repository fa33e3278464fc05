"""Which globals a file's definitions read, and which its statements change."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping

Place = tuple[object, ...]
"""A global and the way into it: `("CFG", "model", "depth")` for `CFG.model["depth"]`."""
Function = ast.FunctionDef | ast.AsyncFunctionDef
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "set"}
_MUTATOR_PREFIXES = ("update", "merge", "load", "set_", "__set")


class Globals:
    def __init__(self, tree: ast.Module) -> None:
        self._definitions: Mapping[str, ast.stmt] = {
            x.name: x for x in tree.body if isinstance(x, Function | ast.ClassDef)
        }
        imports = (alias for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names)
        self._modules = {alias.asname or alias.name.partition(".")[0] for alias in imports}

    def read_by(self, nodes: Iterable[ast.AST]) -> set[Place]:
        """The globals that `nodes` read, also through the file's functions and classes that they mention."""
        found, places = list(nodes), set[Place]()
        for node in found:
            places.update(self._reads(node, ()))
            found += {self._definitions[x] for x in self._definitions.keys() & {x[0] for x in places}} - {*found}
        return places

    def changes(self, body: list[ast.stmt], own: Collection[str], read: Collection[Place]) -> Iterator[ast.expr]:
        """Where `body`, whose local variables are `own`, changes what is `read`."""
        for node, place in self._writes(body, dict.fromkeys(own), ()):
            if any(place[: len(other)] == other[: len(place)] for other in read):
                yield node

    def _reads(self, node: ast.AST, own: Collection[str]) -> Iterator[Place]:
        if isinstance(node, Function):
            own = {*own, *locals_of(node)}
        if place := _place(node):
            if place[0] not in own and not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                yield place
            parts: Iterable[ast.AST] = [x.slice for x in ast.walk(node) if isinstance(x, ast.Subscript)]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not self._is_imported(node.func):
            parts = [node.func.value, *node.args, *node.keywords]  # A method may read all of its object.
        else:
            parts = ast.iter_child_nodes(node)
        for part in parts:
            yield from self._reads(part, own)

    def _writes(
        self, body: list[ast.stmt], aliases: dict[str, Place | None], callers: tuple[Function, ...]
    ) -> Iterator[tuple[ast.expr, Place]]:
        """`aliases` has each local variable, with the place that it is known to stand for."""

        def resolved(node: ast.AST) -> Place | None:
            place = _place(node)
            if place and place[0] in aliases:
                start = aliases[str(place[0])]
                return start and (*start, *place[1:])
            return place

        for node in (node for statement in body for node in ast.walk(statement)):
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in aliases:
                aliases[ast.unparse(node.targets[0])] = resolved(node.value)
            is_local = isinstance(node, ast.Name) and node.id in aliases
            if not is_local and (target := self._target(node)) and (place := resolved(target)) is not None:
                yield target, place
            callee = self._definitions.get(ast.unparse(node.func)) if isinstance(node, ast.Call) else None
            if isinstance(node, ast.Call) and isinstance(callee, Function) and callee not in callers:
                passed = {name: resolved(x) for name, x in arguments(callee, node).items()}
                if any(passed.values()):
                    yield from self._writes(callee.body, dict.fromkeys(locals_of(callee)) | passed, (*callers, callee))

    def _target(self, node: ast.AST) -> ast.expr | None:
        """What `node` assigns to, or changes in place."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return None if isinstance(node.ctx, ast.Load) else node
        if isinstance(node, ast.keyword) and node.arg == "namespace":
            return node.value
        if not isinstance(node, ast.Call):
            return None
        if ast.unparse(node.func) in ("setattr", "delattr") and node.args:
            return node.args[0]
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) not in self._modules:
            is_mutator = node.func.attr in _MUTATORS or node.func.attr.startswith(_MUTATOR_PREFIXES)
            return node.func.value if is_mutator else None
        return None

    def _is_imported(self, node: ast.AST) -> bool:
        place = _place(node)
        return bool(place and place[0] in self._modules)


def locals_of(function: Function) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    declared = {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
    return (stored | {x.arg for x in nodes if isinstance(x, ast.arg)}) - declared


def arguments(function: Function, call: ast.Call) -> dict[str, ast.expr]:
    names = [x.arg for x in (*function.args.posonlyargs, *function.args.args)]
    return dict(zip(names, call.args, strict=False)) | {x.arg: x.value for x in call.keywords if x.arg}


def _place(node: ast.AST) -> Place | None:
    """None for what is no place, and empty for all globals."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Call(ast.Name("globals")):
            return ()
        case ast.Call(ast.Name("vars"), [whole]) | ast.Attribute(whole, "__dict__"):
            return _place(whole)
        case (
            ast.Subscript(whole, ast.Constant(key))
            | ast.Call(ast.Attribute(whole, "get"), [ast.Constant(key), *_])
            | ast.Attribute(whole, key)
        ):
            start = _place(whole)
            if start is None or _has_unknown_key(whole):
                return start
            return (*start, key)
        case ast.Subscript(whole):
            return _place(whole)
    return None


def _has_unknown_key(node: ast.AST) -> bool:
    return any(isinstance(x, ast.Subscript) and not isinstance(x.slice, ast.Constant) for x in ast.walk(node))
