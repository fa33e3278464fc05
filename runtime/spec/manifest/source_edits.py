"""Edits to a saved program's source that keep the rest of its text, and every line's number."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node

_AGREE = "self.tp.agree"
_LINEARS = ("linears", "self.tp.project")


@dataclass
class Renaming(cst.CSTTransformer):
    """What a later format calls otherwise. Each table has the new word by the old."""

    modules: Mapping[str, str]
    """Those that names are imported from."""
    names: Mapping[str, str]
    """Global ones. Where the source already uses the new one for something else, it keeps the old."""
    attributes: Mapping[str, str]
    """By their dotted names."""
    keywords: Mapping[tuple[str, str], str]
    """By the function, and the parameter."""

    def applied_to(self, source: str) -> str:
        try:
            tree = cst.parse_module(source)
        except cst.ParserSyntaxError:  # Running it says where.
            return source
        self._free = {old: new for old, new in self.names.items() if not re.search(rf"(?<![\w.]){new}\b", source)}
        return tree.visit(self).code

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return updated_node.with_changes(value=self._free.get(original_node.value, original_node.value))

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
        name = self.attributes.get(get_full_name_for_node(original_node) or "", original_node.attr.value)
        return updated_node.with_changes(attr=cst.Name(name))

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        function, args = get_full_name_for_node(original_node.func) or "", []
        for arg in updated_node.args:
            keyword = arg.keyword and self.keywords.get((function, arg.keyword.value))
            args.append(arg.with_changes(keyword=cst.Name(keyword)) if keyword else arg)
        return updated_node.with_changes(args=args)

    def leave_ImportAlias(self, original_node: cst.ImportAlias, updated_node: cst.ImportAlias) -> cst.ImportAlias:
        old = original_node.evaluated_name
        if old not in self.names or old in self._free:
            return updated_node
        asname = original_node.asname or cst.AsName(cst.Name(old))
        return updated_node.with_changes(name=cst.Name(self.names[old]), asname=asname)

    def leave_ImportFrom(self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom) -> cst.ImportFrom:
        module = original_node.module and self.modules.get(get_full_name_for_node(original_node.module) or "")
        return updated_node.with_changes(module=cst.parse_expression(module)) if module else updated_node


def renamed(source: str, old: str, new: str) -> str:
    """`source`, calling the function of the qualified name `new` wherever it has the dotted name `old`."""
    if old not in source:
        return source
    try:
        tree = cst.parse_module(source)
    except cst.ParserSyntaxError:  # Running it says where.
        return source
    module, _, function = new.rpartition(".")
    name = function
    while re.search(rf"(?<![\w.]){name}\b", source):  # A value is often named after its op.
        name += "_"
    is_old: Any = matchers.Attribute() & matchers.MatchIfTrue(lambda node: get_full_name_for_node(node) == old)
    tree = cst.ensure_type(matchers.replace(tree, is_old, cst.Name(name)), cst.Module)
    # The import shares the line of another, so that no line moves.
    imports = matchers.SimpleStatementLine([matchers.Import(), matchers.ZeroOrMore()])
    line: Any = next((line for line in tree.body if matchers.matches(line, imports)), None)
    if line is None:
        return source
    statement = f"from {module} import {function}"
    if name != function:
        statement += f" as {name}"
    added = cst.ensure_type(cst.parse_statement(statement), cst.SimpleStatementLine)
    return tree.with_deep_changes(line, body=[*line.body, *added.body]).code


def with_unshared_results(source: str) -> str:
    """`source`, with the copies that follow a call of `linears` or `tp.project` turned into its `unshared`."""
    if ".clone()" not in source:
        return source
    try:
        tree = cst.parse_module(source)
    except cst.ParserSyntaxError:  # Running it says where.
        return source
    return tree.visit(_Unsharing()).code


class _Unsharing(cst.CSTTransformer):
    """The line of a copy stays, with its comment alone."""

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        body: list[Any] = []
        pending: list[Any] = list(updated_node.body)
        while pending:
            line = pending.pop(0)
            names, unshared, emptied = _results_of_linears(line), list[int](), list[cst.EmptyLine]()
            while len(pending) > 1 and (name := _copied_name(pending[0])) in names:
                copy = pending.pop(0)
                unshared.append(names.index(name))
                remark = copy.trailing_whitespace.comment
                emptied += [*copy.leading_lines, cst.EmptyLine(indent=remark is not None, comment=remark)]
            if unshared:
                line = _passing(line, "unshared", str(sorted(unshared)))
                pending[0] = pending[0].with_changes(leading_lines=[*emptied, *pending[0].leading_lines])
            body.append(line)
        return updated_node.with_changes(body=body)


def _results_of_linears(line: cst.BaseStatement) -> list[str | None]:
    match line:
        case cst.SimpleStatementLine(
            body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Tuple(elements=names))], value=cst.Call() as call)]
        ) if get_full_name_for_node(call.func) in _LINEARS:
            return [get_full_name_for_node(name.value) or "" for name in names]
    return []


def _copied_name(line: cst.BaseStatement) -> str | None:
    """The `x` of `x = x.clone()`."""
    match line:
        case cst.SimpleStatementLine(
            body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value)]
        ) if value.deep_equals(cst.parse_expression(f"{name}.clone()")):
            return name
    return None


def _passing(line: Any, keyword: str, value: str) -> Any:
    """An assignment of a call's results, with one more argument to that call."""
    call = line.body[0].value
    *others, last = call.args
    nothing = cst.SimpleWhitespace("")
    added = cst.Arg(
        cst.parse_expression(value),
        cst.Name(keyword),
        cst.AssignEqual(nothing, nothing),
        whitespace_after_arg=last.whitespace_after_arg,
    )
    return line.with_deep_changes(call, args=[*others, last.with_changes(whitespace_after_arg=nothing), added])


def agreeing_like(source: str, model: str) -> str | None:
    """`source`, with `tp.agree` in the statements where `model` has it. None if it lacks one of those."""
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes.
    present = dict(_statements(source))
    for key, wanted in _statements(model):
        text = ast.unparse(wanted)
        if f"{_AGREE}(" not in text:
            continue
        if (found := present.get(key)) is None:
            return None
        first, last = found.lineno - 1, (found.end_lineno or found.lineno) - 1
        line = lines[first][: found.col_offset] + text.encode() + lines[last][found.end_col_offset :]
        lines[first : last + 1] = [line, *[b"\n"] * (last - first)]
    return b"".join(lines).decode()


def _statements(source: str) -> Iterator[tuple[tuple[str, ...], ast.stmt]]:
    """Those of each method, by their class, their method, and their text without `tp.agree`."""
    for owner in (x for x in ast.parse(source).body if isinstance(x, ast.ClassDef)):
        for method in (x for x in owner.body if isinstance(x, ast.FunctionDef)):
            for statement in ast.walk(method):
                if isinstance(statement, ast.Assign | ast.Return | ast.Expr):
                    bare = _WithoutAgreement().visit(ast.parse(ast.unparse(statement)))
                    yield (owner.name, method.name, ast.unparse(bare)), statement


class _WithoutAgreement(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.args[0] if ast.unparse(node.func) == _AGREE else node
