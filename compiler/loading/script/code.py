"""The code of a file that runs when it is the program: under its main guard, and in all that its code calls."""

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dscc.compiler.loading.script.global_names import Function, locals_of

if TYPE_CHECKING:
    from dscc.compiler.loading.script.statements import Script

_Definition = Function | ast.ClassDef
Body = list[ast.stmt]


class ScriptCode:
    def __init__(self, tree: ast.Module, models: Collection[str]) -> None:
        """The code of the definitions `models` is the model's, and no part of the script's."""
        self._imports = [x for x in tree.body if isinstance(x, ast.Import | ast.ImportFrom)]
        self.all_definitions = {x.name: x for x in tree.body if isinstance(x, _Definition)}
        self.definitions = {name: x for name, x in self.all_definitions.items() if name not in models}
        self.guarded = [x.body for x in tree.body if is_main_guard(x) and isinstance(x, ast.If)]
        self.top = [x for x in tree.body if not isinstance(x, _Definition) and not is_main_guard(x)]
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.running = self.bodies([*self.guarded, self.top])

    @cached_property
    def training(self) -> Body:
        """The statements that train, themselves or through what they call."""
        simple = [x for x in walk([x for body in self.running for x in body]) if isinstance(x, ast.stmt)]
        script, everything = self.script(dict.fromkeys(simple))
        return [everything[number] for number in script.training()]

    def script(self, statements: Iterable[ast.stmt]) -> tuple["Script", Body]:
        from dscc.compiler.loading.script.statements import Script  # Only now, as importing libcst takes long.

        kept = (x for x in statements if not is_main_guard(x) and not any(map(_is_nonlocal, ast.walk(x))))
        everything = [*self._imports, *self.definitions.values(), *kept]
        return Script("\n".join(map(ast.unparse, everything))), everything

    def bodies(self, starts: list[Body]) -> list[Body]:
        bodies, seen = list(starts), set[str]()
        for body in bodies:
            names = {node.id for node in walk(body) if isinstance(node, ast.Name)}
            for name in sorted((names & self.definitions.keys()) - seen):
                seen.add(name)
                bodies += [x.body for x in ast.walk(self.definitions[name]) if isinstance(x, Function)]
        return bodies

    def uses(self, name: str) -> list[ast.Name]:
        nodes = dict.fromkeys(node for body in self.running for node in walk(body))
        return [x for x in nodes if isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Load)]

    def after(self, statement: ast.stmt) -> Body:
        """The statements that may run later in its function, or at the top level."""
        node: ast.AST = statement
        later: Body = []
        while not isinstance(node, Function | ast.Module):
            parent = self.parents[node]
            for _, block in ast.iter_fields(parent):
                if isinstance(node, ast.stmt) and isinstance(block, list) and node in block:
                    later += block[block.index(node) + 1 :]
            node = parent
        return [x for x in flattened(later) if not isinstance(x, _Definition)]

    def receiver(self, value: ast.expr) -> ast.Call | None:
        """The call of which it is an argument."""
        parent = self.parents[value]
        call = self.parents[parent] if isinstance(parent, ast.keyword) else parent
        return call if isinstance(call, ast.Call) and call.func is not value else None

    def is_local(self, name: str, node: ast.AST) -> bool:
        function = self.around(node, Function)
        return function is not None and name in locals_of(function)

    def around(self, node: ast.AST, kind: Any) -> Any:
        """The innermost node of this `kind` that has `node` in it, or None."""
        parent = self.parents.get(node)
        return parent if parent is None or isinstance(parent, kind) else self.around(parent, kind)


def is_main_guard(statement: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in tests


def _is_nonlocal(node: ast.AST) -> bool:
    return isinstance(node, ast.Nonlocal)


def flattened(body: Body) -> Body:
    """`body` with the statements of each `with` and `try` block, and of the main guard, in its place."""
    flat = []
    for x in body:
        is_block = isinstance(x, ast.With | ast.Try) or is_main_guard(x)
        flat += flattened(x.body) if is_block else [x]  # type: ignore[attr-defined]
    return flat


def calls_in(body: Body) -> list[ast.Call]:
    return [node for node in walk(body) if isinstance(node, ast.Call)]


def stores_in(body: Body) -> set[str]:
    return {node.id for node in walk(body) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def walk(body: Body) -> Iterator[ast.AST]:
    return (node for statement in body for node in ast.walk(statement))
