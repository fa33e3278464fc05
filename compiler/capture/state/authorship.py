"""Tells the code that the user has written from that of installed packages."""

import sys
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from dscc.compiler.ir.frames import is_installed, is_library_file, is_user_file


@cache
def is_own_file(path: str) -> bool:
    """Code that was typed at a prompt has no file."""
    if path.startswith("<"):
        return not path.startswith("<frozen")
    return is_user_file(path) and not is_installed(Path(path)) and not is_library_file(path)


def is_hand_written(item: Any) -> bool:
    """For a function, or for a class by its methods. One without any is the user's unless a package has made it."""
    if isinstance(item, FunctionType):
        return is_own_file(item.__code__.co_filename)
    if not isinstance(item, type):
        return isinstance(item, partial | MethodType) or is_hand_written(type(item))
    methods = [x for x in vars(item).values() if isinstance(x, FunctionType) and x.__code__.co_filename[0] != "<"]
    if methods:
        return any(map(is_hand_written, methods))
    module = sys.modules.get(item.__module__)
    return module is None or module.__name__ == "__main__" or is_own_file(getattr(module, "__file__", None) or __file__)


def is_callback(item: Any) -> bool:
    """Whether it is a hand-written method of a plain object, such as a trainer's hook.

    Of such an object only the attributes that the method names count. The others may change at each step.
    """
    if not isinstance(item, MethodType) or not isinstance(item.__func__, FunctionType):
        return False
    is_plain = hasattr(item.__self__, "__dict__") and not isinstance(item.__self__, nn.Module | type | Collection)
    return is_plain and is_hand_written(item.__func__)
