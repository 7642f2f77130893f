"""How a check passes or fails. A student may see nothing but the message, so every error is turned into a good one."""

import functools
import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ParamSpec

from ..sim import KernelFault

P = ParamSpec("P")
NOT_ATTEMPTED = "not attempted yet"


class CheckFailed(AssertionError):
    """An answer is wrong. The message says what is wrong, where, and if possible why."""


def check(function: Callable[P, str]) -> Callable[P, None]:
    """Make a check of a function that returns a few words on what it found right.

    The check prints those words and returns None, or raises `CheckFailed`, whatever the answer itself raised.
    """

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        with case(""):
            found = function(*args, **kwargs)
        print(f"Passed: {found}.")

    return checked


@contextmanager
def case(description: str) -> Iterator[None]:
    """Name the input that is being tried: any failure inside begins "With `description`: "."""
    prefix = f"With {description}: " if description else ""
    try:
        yield
    except CheckFailed as failure:
        if not str(failure).startswith(NOT_ATTEMPTED):
            failure.args = (f"{prefix}{failure}",)
        raise
    except KernelFault as fault:
        if any("raise NotImplementedError" in line.text for line in fault.lines):
            raise CheckFailed(f"{NOT_ATTEMPTED}: the kernel still says `raise NotImplementedError`.") from None
        raise CheckFailed(f"{prefix}the simulator stopped your kernel.\n{fault}") from None
    except Exception as error:
        place = students_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        if isinstance(error, NotImplementedError) and not error.args:
            raise CheckFailed(f"{NOT_ATTEMPTED}{place}") from None
        what = "your code raised" if place else "your answer cannot be called, or its result used, as the step says:"
        raise CheckFailed(f"{prefix}{what} {type(error).__name__}: {error}{place}") from error


def students_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of frames from the innermost outwards, the first in a notebook's function, as the last line of a message."""
    for frame, number in frames:
        code = frame.f_code
        if frame.f_globals.get("__name__") == "__main__" and code.co_name != "<module>":
            text = linecache.getline(code.co_filename, number).strip()
            return f"\n    in {code.co_name}, line {number}: {text}".removesuffix(": ")
    return ""
