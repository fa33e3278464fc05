"""A patch holds for one thread, and leaves nothing behind."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType

import pytest

from dscc.runtime.system.patches import caller, current, patched, patched_value, unpatched, with_my_patches

pytestmark = pytest.mark.quick

SOURCE = """
value = "original"

def function():
    return "original"

def calling():
    return function()

def enclosing(inner):
    return lambda: inner()

closure = enclosing(function)

class Base:
    def inherited(self):
        return "original"

class Kind(Base):
    def method(self):
        return "original"

    static = staticmethod(function)
    of_class = classmethod(lambda cls: "original")
    attribute = property(method)
"""


@pytest.fixture
def module():
    made = ModuleType("made")
    exec(SOURCE, vars(made))
    return made


@pytest.fixture
def elsewhere():
    """Calls a function in one other thread."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result(timeout=60)


def patch_all(module, answer):
    patches, kind = ExitStack(), module.Kind
    patches.enter_context(patched_value(module, "value", answer))
    patches.enter_context(patched(module, "function", lambda: answer))
    patches.enter_context(patched(module.closure.__closure__[0], "cell_contents", lambda: answer))
    patches.enter_context(patched(kind, "method", lambda self: answer))
    patches.enter_context(patched(kind, "inherited", lambda self: answer))
    patches.enter_context(patched(kind, "static", staticmethod(lambda: answer)))
    patches.enter_context(patched(kind, "of_class", classmethod(lambda cls: answer)))
    patches.enter_context(patched(kind, "attribute", property(lambda self: answer)))
    return patches


def answers(module):
    kind = module.Kind
    of_module = module.value, module.function(), module.calling(), module.closure()
    of_instance = kind().method(), kind().inherited(), kind().attribute
    return {*of_module, *of_instance, kind.static(), kind.of_class(), kind.inherited(kind())}


def contents(module):
    return type(module), dict(vars(module)), dict(vars(module.Kind)), module.closure.__closure__[0].cell_contents


def test_only_the_patching_thread_sees_a_patch(module, elsewhere):
    with patch_all(module, "mine"):
        assert answers(module) == {"mine"}
        assert elsewhere(answers, module) == {"original"}
        assert elsewhere(with_my_patches(answers), module) == {"mine"}
        assert elsewhere(answers, module) == {"original"}


def test_two_threads_may_end_their_patches_in_the_order_in_which_they_began(module, elsewhere):
    before = contents(module)
    with patch_all(module, "mine"):
        theirs = elsewhere(patch_all, module, "theirs")
        assert (answers(module), elsewhere(answers, module)) == ({"mine"}, {"theirs"})
    assert (answers(module), elsewhere(answers, module)) == ({"original"}, {"theirs"})
    elsewhere(theirs.close)
    assert contents(module) == before


def test_an_error_ends_the_inner_patches_only(module):
    before = contents(module)
    with patch_all(module, "outer"):
        with pytest.raises(ZeroDivisionError), patch_all(module, "inner"):
            assert answers(module) == {"inner"}
            raise ZeroDivisionError
        assert answers(module) == {"outer"}
    assert contents(module) == before


def test_a_replacement_can_call_what_it_replaces_and_see_its_caller(module, elsewhere):
    def wrapping():
        inner = current(module, "function")
        return patched(module, "function", lambda: f"{inner()} in {caller().f_code.co_name}")

    with elsewhere(patch_all, module, "theirs") as theirs, wrapping():
        assert module.calling() == "original in calling"
        with wrapping():
            assert module.calling() == "original in <lambda> in calling"
        elsewhere(theirs.close)


def test_a_function_that_is_imported_during_a_patch_is_the_original_afterwards(module):
    with patch_all(module, "mine"):
        imported = module.function
    assert imported() == "original"
    assert unpatched(imported) is module.function


def test_another_threads_assignment_to_a_patched_value_lasts(module, elsewhere):
    with patched_value(module, "value", "mine"):
        elsewhere(setattr, module, "value", "theirs")
        module.value = "changed"
        assert (module.value, elsewhere(getattr, module, "value")) == ("changed", "theirs")
    assert module.value == "theirs"


def test_a_name_that_is_not_there_is_refused(module):
    before = contents(module)
    for owner in (module, module.Kind):
        with pytest.raises(AttributeError, match="renamed"), patched(owner, "renamed", print):
            pass
    assert contents(module) == before
