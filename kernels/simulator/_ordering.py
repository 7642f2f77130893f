"""Which accesses are certain to come before which: the happens-before order.

Time advances at each synchronisation. An access by actor a at time t is ordered before what a lane does now if the lane
is a, or if it has learned, through a chain of synchronisations, of a time later than t for a. The order in which the
simulator ran them plays no part, so a race is found whether or not it did harm in this run.
"""

import numpy as np

from ._pages import Pages
from ._wave import Wave


class Ordering:
    """The clocks of a launch."""

    def __init__(self) -> None:
        self.now = 1
        self._published: Pages | None = None  # by actor: what it did before this time is visible through atomics

    def begin(self, wave: Wave) -> None:
        """Start on new blocks. They know nothing of the earlier ones."""
        self.wave = wave
        self._grid_barrier = 0  # the time of the last one
        self._barrier = np.zeros(wave.size, np.int64)  # the time of the lane's last cuda.syncthreads
        self._known: np.ndarray | None = None  # (lane, actor of its block): vector clocks, once anything finer is used
        self._fence, self._atomic, self.async_fence = np.zeros((3, wave.size), np.int64)  # times of the lane's last

    def tick(self) -> int:
        """Advance the time, and return it."""
        self.now += 1
        return self.now

    def precedes(self, actor: np.ndarray, time: np.ndarray, lanes: np.ndarray, atomics: bool) -> np.ndarray:
        """Whether each access is ordered before what its lane does now. An atomic that publishes, publishes itself.

        The last axis of `actor` and `time` goes with `lanes`.
        """
        wave = self.wave
        me = wave.actor[lanes]
        place = actor - (me - wave.thread[lanes])  # among the actors of the lane's block, if it is one
        unsigned = place.view(np.uint64)  # so that one comparison checks both ends of a range
        ordered = (actor == me) | ((unsigned < wave.width) & (time < self._barrier[lanes]))
        if np.count_nonzero(ordered) == ordered.size:
            return np.asarray(ordered)
        if self._known is not None:
            actors = self._known.shape[1]
            ordered |= (unsigned < actors) & (time < self._known.take(lanes * actors + place, mode="clip"))
        if self._published is not None:
            slots = self._published.slots(np.maximum(actor, 0))
            published = self._published.table[0, slots]
            learned = self._atomic[lanes]
            ordered |= (published > 0) & (time <= learned) if atomics else time < np.minimum(published, learned)
        if self._grid_barrier:
            ordered |= time < self._grid_barrier
        return np.asarray(ordered)

    @property
    def known(self) -> np.ndarray:
        if self._known is None:
            self._known = np.zeros((self.wave.size, self.wave.geometry.actors), np.int32)
        return self._known

    def release(self, lanes: np.ndarray) -> np.ndarray:
        """A vector clock of all that these lanes, of one block, have done and learned."""
        clock: np.ndarray = self.known[lanes].max(axis=0)
        clock[self.wave.thread[lanes]] = self.tick()
        return clock

    def acquire(self, lanes: np.ndarray, clock: np.ndarray) -> None:
        """These lanes learn what a `release` knew."""
        self.known[lanes] = np.maximum(self.known[lanes], clock)

    def synchronise_lanes(self, lanes: np.ndarray) -> None:
        """cuda.syncwarp."""
        self.acquire(lanes, self.release(lanes))
        self._atomic[lanes] = self._atomic[lanes].max()

    def synchronise_grid(self) -> None:
        """The barrier of a cooperative launch."""
        self._grid_barrier = self.tick()

    def synchronise_blocks(self, mask: np.ndarray) -> None:
        """cuda.syncthreads, in the blocks that have lanes in `mask`."""
        wave = self.wave
        self._barrier[mask] = self.tick()
        blocks = mask[:: wave.width]
        atomic = self._atomic.reshape(wave.blocks, -1)
        atomic[blocks] = atomic[blocks].max(axis=1, keepdims=True)
        if self._known is not None:
            engines = self._known.reshape(wave.blocks, wave.width, -1)[:, :, wave.width :]
            engines[blocks] = engines[blocks].max(axis=1, keepdims=True)

    def fence(self, lanes: np.ndarray) -> None:
        """cuda.threadfence: the lane's next atomic publishes what it has done."""
        self._fence[lanes] = self.tick()

    def atomic(self, lanes: np.ndarray, result_used: bool) -> None:
        """An atomic publishes what was fenced before it. Through its result, it learns all that has been published."""
        wave, now = self.wave, self.tick()
        if result_used:
            self._atomic[lanes] = now
        if not self._fence.any():
            return
        # A block's fenced threads also vouch for whatever their block did before its last barrier.
        involved = np.isin(wave.block, np.intersect1d(wave.block[lanes], wave.block[self._fence > 0]))
        times = self._barrier * involved
        times[lanes] = np.maximum(times[lanes], self._fence[lanes])
        if self._known is not None:  # and for what they have learned from the rest of their warp
            for lane in lanes[self._fence[lanes] > 0]:
                block = times[lane - wave.thread[lane] :][: wave.width]
                np.maximum(block, np.minimum(self._known[lane, : wave.width], self._fence[lane]), out=block)
        self._published = self._published or Pages(rows=1)
        slots = self._published.slots(wave.actor)
        self._published.table[0, slots] = np.maximum(self._published.table[0, slots], times)
