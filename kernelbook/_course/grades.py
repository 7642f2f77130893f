"""From the files that were handed in to one grade for each student."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .handed_in import ENDING, MAX_NOTEBOOKS, Entry
from .master import Cell
from .roster import Student, whose
from .runner import Outcome

Results = list[tuple[Cell, Outcome]]


class Bundle(NamedTuple):
    """One student's files, the oldest first. `doubt` says why they are under a file's name and not the roster's."""

    student: Student
    entries: list[Entry]
    doubt: str = ""

    @property
    def notebooks(self) -> list[Entry]:
        """Those that are run."""
        return [entry for entry in self.entries if entry.code is not None][-MAX_NOTEBOOKS:]


class Grade(NamedTuple):
    """`status` is "correct", "wrong", "missing", "corrupt", "crashed" or "timed_out"; "ungraded" is our own failure."""

    student: Student
    status: str
    score: float | None
    file: str
    note: str
    results: Results


def bundles(entries: Sequence[Entry], roster: Sequence[Student]) -> list[Bundle]:
    """One for each student of the roster, then one for each name that is not clearly on it. No notebook is dropped."""
    known = {student: Bundle(student, []) for student in roster}
    others: dict[str, Bundle] = {}
    for entry in entries:
        if len(students := whose(entry.path, roster)) == 1:
            known[students[0]].entries.append(entry)
        elif entry.status != "missing" or len(entry.path) > 1 or entry.note != "is not a notebook":
            name = re.sub("_assignsubmission_file_?$", "", ENDING.sub("", entry.path[0]))  # Moodle adds that
            doubt = (
                f"This could be {' or '.join(map(str, students))}." if students else "This name is not on the roster."
            )
            others.setdefault(name, Bundle(Student(name=name), [], doubt if roster else "")).entries.append(entry)
    return [*known.values(), *(others[name] for name in sorted(others))]


def grade_of(bundle: Bundle, results_of: Callable[[Entry], Results | str]) -> Grade:
    """The best of the student's notebooks. `results_of` gives a message if the grader failed."""
    grades = [_of_notebook(bundle.student, entry, results_of(entry)) for entry in reversed(bundle.notebooks)]
    corrupt = [entry for entry in bundle.entries if entry.status == "corrupt"]
    notes = [bundle.doubt, *(f"{_shown(entry)} {entry.note}." for entry in corrupt[-3:])]
    if grades:
        best = max(grades, key=lambda grade: float("inf") if grade.score is None else grade.score)
        if (count := sum(entry.code is not None for entry in bundle.entries)) > 1:
            notes.append(f"The best of {'the last ' * (count > len(grades))}{len(grades)} notebooks.")
    elif corrupt:
        best = Grade(bundle.student, "corrupt", 0.0, _shown(corrupt[-1]), "", [])
    else:
        best = Grade(bundle.student, "missing", 0.0, "", "" if bundle.entries else "Nothing was handed in.", [])
        notes += [f"{_shown(entry)} {entry.note}." for entry in bundle.entries[-3:]]
    return best._replace(note=" ".join(filter(None, [*notes, best.note])))


def _of_notebook(student: Student, entry: Entry, results: Results | str) -> Grade:
    if isinstance(results, str):
        return Grade(student, "ungraded", None, _shown(entry), f"The grader failed, so run it again: {results}", [])
    cut_short = [(cell, outcome) for cell, outcome in results if outcome.status in ("crashed", "timed_out")]
    passed = all(outcome.status == "correct" for cell, outcome in results if cell.points is not None)
    status = "correct" if passed else cut_short[0][1].status if cut_short else "wrong"
    note = f"In {cut_short[0][0].name}: {cut_short[0][1].message}" if cut_short else ""
    return Grade(student, status, sum(outcome.score for _, outcome in results), _shown(entry), note, results)


def _shown(entry: Entry) -> str:
    return "/".join(entry.path)
