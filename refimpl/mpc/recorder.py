"""One party's counts for the profiler."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from .link import Link

LINE, TORCH, FIXED, PROTOCOL = "line", "torch", "fixed", "protocol"  # the levels

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Tally:
    """The calls of one op, or from one line."""

    calls: int = 0
    seconds: float = 0
    bytes_sent: int = 0
    messages: int = 0
    exchanges: list[tuple[int, int]] = field(default_factory=list)  # indices into `Link.depths`: before and after


class Mark(NamedTuple):
    """The clock and a link's counters."""

    seconds: float
    bytes_sent: int
    messages: int
    exchange: int


class Recorder:
    """A call counts at its own level only if no other call of that level is running, so a level's rows add up."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._open: set[str] = set()
        self.tallies: dict[tuple[str, Hashable], Tally] = defaultdict(Tally)

    def mark(self) -> Mark:
        """The start of a call."""
        return Mark(time.perf_counter(), self._link.bytes_sent, self._link.messages, len(self._link.depths) - 1)

    def add(self, level: str, name: Hashable, start: Mark) -> None:
        """Count a call that ends now."""
        tally, end = self.tallies[level, name], self.mark()
        tally.calls += 1
        tally.seconds += end.seconds - start.seconds
        if end.exchange > start.exchange:
            tally.bytes_sent += end.bytes_sent - start.bytes_sent
            tally.messages += end.messages - start.messages
            tally.exchanges.append((start.exchange, end.exchange))

    @contextmanager
    def span(self, level: str, name: str) -> Iterator[None]:
        """Count what happens inside as one call."""
        if level in self._open:
            yield
            return
        self._open.add(level)
        start = self.mark()
        try:
            yield
        finally:
            self._open.remove(level)
            self.add(level, name, start)


def recorded(level: str) -> Callable[[Function], Function]:
    """Count the calls of a function whose first argument is a share, under the function's name."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def counted(x: Any, *args: Any, **kwargs: Any) -> Any:
            with x.party.recorder.span(level, function.__name__):
                return function(x, *args, **kwargs)

        return cast(Function, counted)

    return decorate
