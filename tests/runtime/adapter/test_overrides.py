"""The table of what dscc replaces in DeepSpeed is complete, and an upgrade that changes a row is refused."""

import ast
import inspect
import pkgutil
import re
from types import SimpleNamespace

import pytest

import dscc
from dscc.runtime.adapter.overrides import Override, require_known_signatures
from tests.models.tiny import LM
from tests.support.harness import compiled, run_program, sgd_config, share, tokens
from tests.support.paths import ROOT

pytestmark = pytest.mark.quick

METHODS = [row for row in Override if row.parameters is not None]
SOURCES = {x: x.read_text() for x in (ROOT / "runtime/adapter").rglob("*.py") if x.name != "overrides.py"}


def test_the_installed_version_has_every_method():
    require_known_signatures()
    assert len(METHODS) >= 13


@pytest.mark.parametrize("row", [x for x in METHODS if x is not Override.ZERO_3_GATHER], ids=lambda row: row.name)
def test_a_method_that_is_gone_is_refused(row, monkeypatch):
    monkeypatch.delattr(pkgutil.resolve_name(row.owner), row.member)
    with pytest.raises(dscc.DsccError, match=f"has no {row.member}"):
        require_known_signatures()


def test_a_nested_function_that_is_gone_is_refused(monkeypatch):
    monkeypatch.setattr("deepspeed.zero.Init._convert_to_deepspeed_param", lambda self, param: None)
    with pytest.raises(dscc.DsccError, match="has no all_gather_coalesced"):
        require_known_signatures()


def test_other_parameters_are_refused(monkeypatch):
    monkeypatch.setattr("deepspeed.DeepSpeedEngine._take_model_step", lambda self, lr_kwargs, extra: None)
    with pytest.raises(dscc.DsccError, match=r"_take_model_step takes \(self lr_kwargs extra\), and took"):
        require_known_signatures()


def test_a_field_that_is_gone_is_refused():
    with pytest.raises(dscc.DsccError, match="has no enable_backward_allreduce"):
        Override.BACKWARD_ALLREDUCE.replace(SimpleNamespace(), False)


def test_a_replacement_for_a_block_ends_with_it():
    monitor = SimpleNamespace(enabled=True)
    with pytest.raises(KeyError), Override.MONITOR.replaced(monitor, False):
        assert not monitor.enabled
        raise KeyError
    assert monitor.enabled


def start_after_an_upgrade(program):
    zero = pkgutil.resolve_name(Override.ZERO_3_NORM.owner)
    zero._norm_groups = zero._get_norm_groups
    del zero._get_norm_groups
    dscc.initialize(program)


def test_an_engine_does_not_start_after_a_rename():
    with pytest.raises(dscc.DsccError, match=r"DeepSpeed \S+ has changed .*\n.* has no _get_norm_groups"):
        run_program(start_after_an_upgrade, compiled(LM, "tp1"), LM)


def test_every_row_is_used():
    used = set(re.findall(r"Override\.([A-Z0-9_]+)", "".join(SOURCES.values())))
    assert used == set(Override.__members__)


def bare_replacements(source):
    """Assignments to another object's attribute that is a row's member, or that give it a function."""
    tree, members = ast.parse(source), {row.member for row in Override}
    functions = {x.name for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and not x.decorator_list}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        value = ast.unparse(node.value)
        is_function = value in functions or value.startswith(("lambda", "partial("))
        for target in (x for left in node.targets for x in getattr(left, "elts", [left])):
            is_foreign = isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self"
            if is_foreign and (is_function or target.attr in members):
                yield ast.unparse(target)


def test_the_source_has_no_bare_replacement():
    assert [*bare_replacements("def f(): ...\nx.a = f\nx.b = lambda: 0\nx.dtype = 1")] == ["x.a", "x.b", "x.dtype"]
    assert [(name, x) for name, source in SOURCES.items() for x in bare_replacements(source)] == []
    assert [name for name, source in SOURCES.items() if "unittest" in source] == []


def shadowed_methods(program):
    """Apart from those that DeepSpeed itself puts behind a cache."""
    engine = dscc.initialize(program, config=sgd_config())
    engine.train_batch(share(engine, tokens()))
    owners = [engine.deepspeed, engine.deepspeed.optimizer]
    if engine.config.zero == 3:
        owners.append(owners[-1].parameter_offload.get_param_coordinator())
    own = [(x, name) for x in owners for name, value in vars(x).items() if not hasattr(value, "cache_info")]
    return {name for x, name in own if inspect.isfunction(getattr(type(x), name, None))}


@pytest.mark.parametrize("plan", ["pp2zero0", "zero1", "tp2zero3"])
def test_a_running_engine_has_no_other_method_replaced(plan):
    for found in run_program(shadowed_methods, compiled(LM, plan), LM):
        assert found and found <= {row.member for row in METHODS}
