"""Picks the statements of a training script that its model needs, so that none of its training runs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import libcst as cst
from libcst import matchers as m
from libcst.helpers import get_full_name_for_node
from libcst.metadata import ClassScope, GlobalScope, MetadataWrapper, PositionProvider, ScopeProvider

_STEPS = {"backward", "step", "zero_grad", "fit", "spawn", "train_batch"}
_LOOP = re.compile(r"(pre|run_)?train(ing)?(_(model|loop|step|epoch|one_epoch))?|fit")
# Calls that prepare a finished model for the script's own loop.
_WRAPPERS = {
    "compile",
    "prepare",
    "initialize",
    "DataParallel",
    "DistributedDataParallel",
    "DDP",
    "FSDP",
    "fully_shard",
}
_OUTPUTS = ("save", "write", "dump", "mkdir", "touch", "unlink", "print", "log", "push", "generate", "eval")
_FLAG = m.Name("True") | m.Name("False")
_DEFINITION = m.FunctionDef() | m.ClassDef()
_MAIN_GUARD = m.If(test=m.Comparison(left=m.Name("__name__"), comparisons=[m.ComparisonTarget(m.Equal())]))


@dataclass(eq=False)
class _Statement:
    """A top-level statement, and what it does with global names."""

    node: cst.CSTNode
    lines: range
    binds: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    """Read when the statement runs."""
    reads_later: set[str] = field(default_factory=set)
    """Read in the bodies of the functions that it defines."""

    @property
    def defines(self) -> bool:
        return m.matches(self.node, _DEFINITION)

    @property
    def imports(self) -> bool:
        return not self.defines and bool(m.findall(self.node, m.Import() | m.ImportFrom()))


class Script:
    """The top-level statements of a file, and the flow of names between them."""

    def __init__(self, text: str) -> None:
        self._statements = _statements(text)
        self._definitions = {
            s.node.name.value: s for s in self._statements if isinstance(s.node, cst.FunctionDef | cst.ClassDef)
        }
        self._code = [s for s in self._statements if not s.defines]
        self._variables = {name for s in self._code if not s.imports for name in s.binds}
        classes = [s.node for s in self._statements if isinstance(s.node, cst.ClassDef)]
        methods = [
            cst.ensure_type(found, cst.FunctionDef) for cls in classes for found in m.findall(cls, m.FunctionDef())
        ]
        self._steps = _STEPS | {method.name.value for method in methods if _takes_steps(method, {"backward"})}
        self._trainers = {name for s in self._code if any("Trainer" in name for name in s.reads) for name in s.binds}
        self._training = [s for s in self._code if self._trains(s)]

    @property
    def trains(self) -> bool:
        """Whether importing the file would start training."""
        return bool(self._training)

    def training(self) -> list[int]:
        """The numbers of the statements that train."""
        return [number for number, s in enumerate(self._statements) if s in self._training]

    def optimized(self) -> list[str]:
        """The variables whose parameters the script hands to a call, as it does to make an optimizer."""
        pattern = m.Arg(m.Call(m.Attribute(m.Name(), m.Name("parameters"))))
        owners = {_root(cst.ensure_type(arg, cst.Arg).value) for s in self._code for arg in m.findall(s.node, pattern)}
        return sorted(owners & self._variables)

    def lines_for(self, names: Iterable[str]) -> set[int]:
        """The lines to run so that every class is defined, and `names` are as they are when training starts."""
        needed = set(names)
        usable = [(s, s.binds | self._changes(s)) for s in self._usable(needed)]
        while True:
            kept = [s for s, writes in usable if writes & needed or _always_runs(s)]
            reads = {name for s in kept for name in (s.reads | s.reads_later if s.binds & needed else s.reads)}
            # A part, such as `group` or `head = model.head`, is needed because changing it changes the whole.
            reads.update(*(s.binds for s in kept if _wholes(s.node) & needed & self._variables))
            if reads <= needed:
                return {line for s in kept for line in s.lines}
            needed |= reads

    def changing(self, variable: str) -> list[int]:
        """The numbers of the statements that assign to `variable`, or may change it, before it is trained."""
        usable = [s for s in self._usable({variable}) if not s.defines]
        parts = {name for s in usable if variable in _wholes(s.node) for name in s.binds}
        writers = (
            s for s in usable if variable in s.binds or {variable, *parts} & (self._changes(s) - _wholes(s.node))
        )
        return [self._statements.index(s) for s in writers]

    def _usable(self, models: set[str]) -> Iterator[_Statement]:
        """All but the training, what is done to old variables after it, and the wrapping of `models` for it."""
        bound: set[str] = set()
        trained = False
        for s in self._statements:
            if s in self._training:
                trained = models & self._variables <= bound
            elif s.defines or s.imports or not (_wraps(s, models) or (trained and s.binds <= bound)):
                yield s
                bound |= s.binds

    def _trains(self, statement: _Statement) -> bool:
        reached = [s.node for s in self._with_callees(statement)]
        return any(_takes_steps(node, self._steps) or any(map(self._starts_loop, _calls(node))) for node in reached)

    def _starts_loop(self, call: cst.Call) -> bool:
        """Whether `call` seems to run a training loop whose code is in another file."""
        if _last(call) in ("train", "run") and isinstance(call.func, cst.Attribute):
            # `model.train()` and `model.train(True)` only set a flag.
            takes_data = _last(call) == "train" and not all(m.matches(a.value, _FLAG) for a in call.args)
            return takes_data or _root(call) in self._trainers or "trainer" in _name(call).lower()
        return _last(call) not in self._definitions and _LOOP.fullmatch(_last(call)) is not None

    def _with_callees(self, statement: _Statement) -> list[_Statement]:
        """`statement`, and the functions of the file that it calls, however indirectly."""
        found = [statement]
        for s in found:
            for name in _called(s.node, only_decorators=s is statement and s.defines):
                callee = self._definitions.get(name)
                if callee and isinstance(callee.node, cst.FunctionDef) and callee not in found:
                    found.append(callee)
        return found

    def _changes(self, statement: _Statement) -> set[str]:
        """The variables that running `statement` may change without assigning to them itself."""
        _, *callees = self._with_callees(statement)
        changed = set() if statement.defines else _changed_in_place(statement.node) | _wholes(statement.node)
        if isinstance(statement.node, cst.For) and changed & _names(statement.node.target):
            changed |= _names(statement.node.iter)
        for callee in callees:
            changed |= callee.binds | (_changed_in_place(callee.node) & callee.reads_later)
        if isinstance(statement.node, cst.FunctionDef | cst.ClassDef):
            changed |= {_root(decorator.decorator) for decorator in statement.node.decorators}
        return changed & self._variables


def _changed_in_place(node: cst.CSTNode) -> set[str]:
    stores = m.findall(node, m.AssignTarget() | m.AugAssign() | m.AnnAssign() | m.Del())
    changed = {_root(store.target) for store in stores}  # type: ignore[attr-defined]
    for found in m.findall(node, m.Expr(m.Call())):
        call = cst.ensure_type(cst.ensure_type(found, cst.Expr).value, cst.Call)
        if _last(call).startswith(_OUTPUTS):
            continue
        if isinstance(call.func, cst.Attribute) and not _last(call).endswith("_"):
            changed.add(_root(call))
        else:
            changed |= {_root(call), *(_root(arg.value) for arg in call.args[:1])}
    return changed


def _statements(text: str) -> list[_Statement]:
    wrapper = MetadataWrapper(cst.parse_module(text))
    positions = wrapper.resolve(PositionProvider)
    statements = []
    for node in wrapper.module.body:
        if not m.matches(node, _MAIN_GUARD):
            first = next(iter(getattr(node, "decorators", ())), node)
            statements.append(_Statement(node, range(positions[first].start.line, positions[node].end.line + 1)))
    at_line: Mapping[int, _Statement] = {line: s for s in statements for line in s.lines}
    scope = wrapper.resolve(ScopeProvider)[wrapper.module]
    assert scope is not None
    for assignment in scope.assignments:
        name = assignment.name.partition(".")[0]
        if binder := at_line.get(positions[assignment.node].start.line):  # type: ignore[attr-defined]
            binder.binds.add(name)
        for access in assignment.references:
            if reader := at_line.get(positions[access.node].start.line):
                later = reader.defines and not isinstance(access.scope, GlobalScope | ClassScope)
                (reader.reads_later if later else reader.reads).add(name)
    for s in statements:
        if not s.defines:
            s.reads -= _temporaries(s.node)
    return statements


def _temporaries(node: cst.CSTNode) -> set[str]:
    """Names such as the `f` of `with open(...) as f`, which tie no two statements together."""
    targets = [cst.ensure_type(loop, cst.For).target for loop in m.findall(node, m.For())]
    items = [cst.ensure_type(item, cst.WithItem) for item in m.findall(node, m.WithItem())]
    return {name for target in [*targets, *(item.asname for item in items if item.asname)] for name in _names(target)}


def _wholes(node: cst.CSTNode) -> set[str]:
    """`a`, for the statements `part = a.b` and `part = a.add_b()`."""
    part = m.Attribute() | m.Call(m.Attribute(attr=m.Name(m.MatchRegex("add_.*"))))
    assignments = node.body if isinstance(node, cst.SimpleStatementLine) else ()
    return {
        _root(found.value) for found in assignments if isinstance(found, cst.Assign) and m.matches(found.value, part)
    }


def _takes_steps(node: cst.CSTNode, methods: set[str]) -> bool:
    return any(isinstance(call.func, cst.Attribute) and _last(call) in methods for call in _calls(node))


def _wraps(statement: _Statement, models: set[str]) -> bool:
    rebinds = bool(statement.binds & statement.reads & models)
    return rebinds and any(_last(call) in _WRAPPERS for call in _calls(statement.node))


def _always_runs(statement: _Statement) -> bool:
    """Classes, from which the model is chosen, and statements that act on the rest through no name."""
    if statement.defines:
        return isinstance(statement.node, cst.ClassDef)
    hidden_import = m.ImportFrom(names=m.ImportStar()) | m.ImportFrom(module=m.Name("__future__"))
    settings = ("sys.path.", "torch.set_default_dtype")
    return bool(m.findall(statement.node, hidden_import)) or any(
        _name(call.func).startswith(settings) for call in _calls(statement.node)
    )


def _calls(node: cst.CSTNode) -> list[cst.Call]:
    return [cst.ensure_type(call, cst.Call) for call in m.findall(node, m.Call())]


def _called(node: cst.CSTNode, *, only_decorators: bool) -> list[str]:
    if only_decorators and isinstance(node, cst.FunctionDef | cst.ClassDef):
        return [_root(decorator.decorator) for decorator in node.decorators]
    return [_name(call.func) for call in _calls(node)]


def _names(node: cst.CSTNode) -> set[str]:
    return {_name(name) for name in m.findall(node, m.Name())}


def _name(node: cst.CSTNode) -> str:
    """`a.b.c` for `a.b[0].c()`."""
    return get_full_name_for_node(node) or ""


def _root(node: cst.CSTNode) -> str:
    return _name(node).partition(".")[0]


def _last(call: cst.Call) -> str:
    return _name(call.func).rpartition(".")[2]
