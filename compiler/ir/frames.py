"""Finds the user's own line in a traceback."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

from dscc.runtime.spec.errors import DsccError

# In a checkout, dscc's layers lie beside its folder.
_PACKAGES = ("torch", "dscc", "dscc.compiler", "dscc.passes", "dscc.runtime", "dscc.schedules")
_LIBRARIES = [Path(spec.origin).resolve().parent for spec in map(find_spec, _PACKAGES) if spec and spec.origin]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@cache
def is_user_file(path: str) -> bool:
    """Whether `path` lies outside torch, dscc and the standard library. A model zoo's files are the user's."""
    if path.startswith("<"):
        return False
    file = Path(path).resolve()
    return not is_library_file(path) and (is_installed(file) or not file.is_relative_to(_STANDARD_LIBRARY))


@cache
def is_library_file(path: str) -> bool:
    """Whether `path` is torch's or dscc's. Code that was typed at a prompt has no file, and is the user's."""
    return not path.startswith("<") and any(Path(path).resolve().is_relative_to(x) for x in _LIBRARIES)


def is_installed(file: Path) -> bool:
    """Whether `file` belongs to an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


@dataclass(frozen=True)
class Place:
    """An instruction that has run."""

    code: CodeType
    offset: int
    namespace: dict[str, Any]
    """The globals that it ran with."""


def user_place() -> Place | None:
    """Where the innermost of the user's frames is now."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            return Place(frame.f_code, frame.f_lasti, frame.f_globals)
    return None


def user_line(error: BaseException) -> str | None:
    """`file.py:12   the source text` of the deepest of the user's frames that `error` passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    return cite(frames[-1].filename, frames[-1].lineno, frames[-1].line) if frames else None


def cite(path: str, number: int | None, text: str | None) -> str:
    """A source line as errors show it."""
    return f"{Path(path).name}:{number}   {(text or '').strip()}".rstrip()


def cite_line(path: str, number: int) -> str:
    return cite(path, number, linecache.getline(path, number))


@contextmanager
def blamed(action: str, advice: str | None = None) -> Iterator[None]:
    """Reports whatever the user's code raises as a `DsccError` that says "cannot `action`"."""
    try:
        yield
    except DsccError:
        raise
    except SystemExit as error:
        raise DsccError(
            f"cannot {action}: it exits with {error.code!r}",
            user_line(error),
            'build the model in build_model(), and move code that exits under `if __name__ == "__main__":`',
        ) from error
    except SyntaxError as error:
        where = cite(error.filename, error.lineno, error.text) if error.filename else None
        raise DsccError(f"cannot {action}: {error.msg}", where, "correct the syntax") from error
    except Exception as error:
        raise DsccError(f"cannot {action}: {type(error).__name__}: {error}", user_line(error), advice) from error
