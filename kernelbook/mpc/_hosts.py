"""The parties as three copies of one script, which torchrun has started. Each copy is the party of its rank."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ..refimpl.mpc.errors import PartyError
from ..refimpl.mpc.link import PARTIES
from ._gloo import GlooWire
from ._run import Job, Outcome, Run
from ._sealed import Held, Sealed
from ._trees import Slot, mapped

_groups = itertools.count()  # every host makes them in the same order


def under_torchrun() -> bool:
    """Whether this process is one of torchrun's."""
    return dist.is_available() and dist.is_torchelastic_launched()


@functools.cache
def _store() -> Any:
    return next(dist.rendezvous("env://"))[0]


class Hosts:
    """This host's end of the three."""

    def __init__(self, timeout: float) -> None:
        if (count := os.environ.get("WORLD_SIZE")) != str(PARTIES):
            raise ValueError(f"there are three parties, and torchrun started {count} processes")
        self._index = int(os.environ["RANK"])
        self.parties, self._others = [self._index], [party for party in range(PARTIES) if party != self._index]
        store = dist.PrefixStore(f"kernelbook.mpc/{next(_groups)}", _store())
        self._wire = GlooWire(self._index, store, timeout, loopback=False)

    def seal(self, make: Callable[[], Any], owner: int) -> Any:
        """The owner makes the sealed tree, and sends each other party its shares."""
        with self._telling_the_others():
            if self._index != owner:
                return _sealed_for(self._index, *self._wire.receive_object(owner))
            tree = make()
            for party in self._others:
                self._wire.send_object(party, _held_by(party, tree))
            self._wire.flush()
            return _sealed_for(owner, *_held_by(owner, tree))

    def run(self, jobs: list[Job]) -> list[Outcome]:
        """Each party's outcome: so all three learn the result. A party's view stays with it."""
        with self._telling_the_others():
            outcomes = {self._index: Run(self._index, self._wire, jobs[0], own_clock=True)()}
            mine = outcomes[self._index]
            outputs = [(term.cpu(), dtype) for term, dtype in mine.outputs]
            for party in self._others:
                self._wire.send_object(party, Outcome(None, outputs, mine.report, None))
            for party in self._others:
                outcomes[party] = self._wire.receive_object(party)._replace(result=mine.result)
            self._wire.flush()
            return [outcomes[party] for party in range(PARTIES)]

    def close(self) -> None:
        """The sockets close with the wire."""

    @contextlib.contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        """They learn the kind of error. Its message may quote a private value."""
        try:
            yield
        except BaseException as error:
            own = f"party {self._index} raised {type(error).__name__}"
            self._wire.give_up(str(error) if isinstance(error, PartyError) else own)
            raise


def _held_by(party: int, tree: Any) -> tuple[Any, list[tuple[Held, str]]]:
    held: list[tuple[Held, str]] = []

    def take(x: Sealed) -> Slot:
        mine = x._held[party]
        held.append((mine._replace(own=mine.own.cpu(), next=mine.next.cpu()), x.device.type))
        return Slot(len(held) - 1)

    return mapped(take, tree), held


def _sealed_for(party: int, tree: Any, held: list[tuple[Held, str]]) -> Any:
    def put(slot: Slot) -> Sealed:
        mine, kind = held[slot.number]
        return Sealed({party: mine._replace(own=mine.own.to(kind), next=mine.next.to(kind))})

    return mapped(put, tree)
