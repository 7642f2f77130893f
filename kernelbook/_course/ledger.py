"""What grading keeps, in grades/ASSIGNMENT/ledger/: the code of every submission, and the outcome of every run.

A run is saved as soon as it ends, under the fingerprint of what was run. So an interrupted grading goes on where it
stopped, identical submissions are run once, and a change to the master makes all of them run again.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._errors import UserError
from .._files import write_whole
from .folder import FORMAT_VERSION
from .handed_in import Code, Entry
from .names import Student
from .runner import Outcome
from .watchdog import Limits

T = TypeVar("T")


class Ledger:
    """One assignment's."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, folder / "submissions.json"

    def entries(self) -> list[Entry]:
        """All that has been handed in, in every batch."""

        def entry(path: list[str], code: list[list[str]] | None, **rest: str) -> Entry:
            return Entry(tuple(path), None if code is None else [Code(*cell) for cell in code], **rest)

        return self._saved("entries", entry)

    def roster(self) -> list[Student]:
        """That of the last grading."""
        return self._saved("roster", Student)

    def save_submissions(self, entries: Sequence[Entry], roster: Sequence[Student]) -> None:
        """In place of the earlier lists."""
        _write(self._entries, roster=[each._asdict() for each in roster], entries=[each._asdict() for each in entries])

    def _saved(self, key: str, build: Callable[..., T]) -> list[T]:
        try:
            return [build(**each) for each in _read(self._entries)[key]] if self._entries.exists() else []
        except (ValueError, KeyError, TypeError) as error:
            cure = "grade all the batches again, the first with --fresh"
            raise UserError(f"{self._entries} cannot be read ({error}): {cure}") from None

    def set_aside(self) -> None:
        """Start again with no submissions. The old list is kept under another name."""
        if self._entries.exists():
            self._entries.rename(unused_name(self._entries))

    def outcomes(self, fingerprint: str, limits: Limits) -> list[Outcome] | None:
        """None if it must be run: it never was, its record is damaged, or it was cut short under tighter limits."""
        try:
            saved = _read(self._folder / "runs" / f"{fingerprint}.json")
            outcomes = [Outcome(**outcome) for outcome in saved["outcomes"]]
            cut_short = any(outcome.status in ("crashed", "timed_out") for outcome in outcomes)
            then = Limits(**saved["limits"])
            looser = limits != then and all(now >= before for now, before in zip(limits, then, strict=True))
            return None if cut_short and looser else outcomes
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def save_outcomes(self, fingerprint: str, limits: Limits, outcomes: Sequence[Outcome]) -> None:
        """It is on the disk when this returns."""
        saved = [outcome._asdict() for outcome in outcomes]
        _write(self._folder / "runs" / f"{fingerprint}.json", limits=limits._asdict(), outcomes=saved)

    def forget(self, fingerprint: str) -> None:
        """So that it is run again, even by a later grading that takes up an interrupted one."""
        (self._folder / "runs" / f"{fingerprint}.json").unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """grades.csv -> grades.old.csv, or else grades.old2.csv, and so on."""
    names = (path.with_suffix(f".old{n if n > 1 else ''}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def _read(path: Path) -> Any:
    saved = json.loads(path.read_bytes())
    if saved["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is {saved['format_version']!r}")
    return saved


def _write(path: Path, **content: Any) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1).encode())
