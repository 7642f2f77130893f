"""A sparse table, so that bookkeeping costs memory only for the parts of an array that a kernel is working on."""

import zlib

import numpy as np

_PAGE_BITS = 9
_PAGE = 1 << _PAGE_BITS
_FEW_PAGES, _FEW_WAVES = 32, 4


class Pages:
    """`table[row, slots(cells)]` holds `rows` integers for each cell, all 0 at first."""

    def __init__(self, rows: int) -> None:
        self.table = np.zeros((rows, 0), np.int64)
        self._starts = np.zeros(0, np.int64)  # for each page, its first slot, or -1
        self._shelf: dict[int, bytes] = {}  # pages that were moved out of the table
        self._used = self._used_before = self._most_added = 0  # pages

    def slots(self, cells: np.ndarray) -> np.ndarray:
        """Where these cells are kept. It may replace `table`."""
        pages = cells >> _PAGE_BITS
        try:
            starts = self._starts[pages]
        except IndexError:
            missing = pages.max() + 1 - len(self._starts)
            self._starts = np.pad(self._starts, (0, max(missing, len(self._starts))), constant_values=-1)
            starts = self._starts[pages]
        if np.count_nonzero(starts < 0):
            self._open(np.unique(pages[starts < 0]))
            starts = self._starts[pages]
        return np.asarray(starts + (cells & _PAGE - 1))

    def shelve(self) -> None:
        """Between waves, compress the pages if they are several waves' worth.

        Neighbouring cells are mostly used by neighbouring threads, so their differences compress about a hundredfold.
        """
        self._most_added = max(self._most_added, self._used - self._used_before)
        if self._used > max(_FEW_PAGES, _FEW_WAVES * self._most_added):
            for page in np.flatnonzero(self._starts >= 0).tolist():
                self._shelf[page] = zlib.compress(np.diff(self._page(page), prepend=0).tobytes(), 1)
            self.table[:], self._starts[:], self._used = 0, -1, 0
        self._used_before = self._used

    def split(self, parts: int) -> None:
        """Make each cell into `parts` consecutive cells with its values."""
        pages = np.array([*np.flatnonzero(self._starts >= 0), *self._shelf], np.int64)
        cells = (pages[:, None] * _PAGE + np.arange(_PAGE)).ravel()
        slots = self.slots(cells)
        values = self.table[:, slots]
        self.table, self._starts, self._used = self.table[:, :0], self._starts[:0], 0
        slots = self.slots((cells[:, None] * parts + np.arange(parts)).ravel())
        self.table[:, slots] = values.repeat(parts, axis=1)

    def _page(self, page: int) -> np.ndarray:
        return self.table[:, self._starts[page] :][:, :_PAGE]

    def _open(self, pages: np.ndarray) -> None:
        self._starts[pages] = _PAGE * (self._used + np.arange(len(pages)))
        self._used += len(pages)
        if _PAGE * self._used > self.table.shape[1]:
            grown = np.zeros((len(self.table), 2 * _PAGE * self._used), np.int64)
            for row in np.flatnonzero(self.table.any(axis=1)):  # a row never written stays untouched, and is free
                grown[row, : self.table.shape[1]] = self.table[row]
            self.table = grown
        for page in self._shelf.keys() & pages.tolist():
            steps = np.frombuffer(zlib.decompress(self._shelf.pop(page)), np.int64)
            self._page(page)[:] = steps.reshape(-1, _PAGE).cumsum(axis=1)
