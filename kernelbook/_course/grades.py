"""From the files that were handed in to one grade for each student."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .handed_in import NOT_A_NOTEBOOK, Entry
from .master import Cell, Master
from .names import Student, label, whose
from .runner import Outcome

MAX_NOTEBOOKS = 10  # that are run for one student
Results = list[tuple[Cell, Outcome]]


class Bundle(NamedTuple):
    """One student's files, the oldest first, and those that count as notebooks. `doubt` is about whose they are."""

    student: Student
    entries: list[Entry]
    notebooks: list[Entry]
    doubt: str


class Grade(NamedTuple):
    """`status` is "correct", "wrong", "missing", "corrupt", "crashed" or "timed_out"; "ungraded" is our own failure."""

    student: Student
    status: str
    score: float | None
    file: str
    note: str
    results: Results


def bundles(entries: Sequence[Entry], roster: Sequence[Student], master: Master) -> tuple[list[Bundle], list[Entry]]:
    """One for each student of the roster, then one for each name that is not clearly on it. Also the stray files."""
    known: dict[Student, list[Entry]] = {student: [] for student in roster}
    unsure: dict[tuple[str, tuple[Student, ...]], list[Entry]] = {}
    strays, doubts = [], {}
    for entry in entries:
        students, sure = whose(entry.path, roster, master.name)
        if sure:
            known[students[0]].append(entry)
        elif len(entry.path) == 1 and entry.note == NOT_A_NOTEBOOK and not students:
            strays.append(entry)
        else:
            unsure.setdefault((label(entry.path[0]), tuple(students)), []).append(entry)

    claims = [student for _, students in unsure for student in students]
    for (name, could_be), files in sorted(unsure.items()):
        if len(could_be) == 1 and claims.count(could_be[0]) == 1 and not known[could_be[0]]:
            owner, doubt = (
                could_be[0],
                f"Only part of {_shown(files[0])} matches this student: check that it is theirs.",
            )
        elif could_be:
            owner, doubt = Student(name=name), f"This could be {' or '.join(map(str, could_be))}."
        else:
            owner, doubt = Student(name=name), "This name is not on the roster." if roster else ""
        known[owner], doubts[owner] = known.get(owner, []) + files, doubt
    return [Bundle(who, files, _that_count(files, master), doubts.get(who, "")) for who, files in known.items()], strays


def _that_count(entries: Sequence[Entry], master: Master) -> list[Entry]:
    notebooks = [entry for entry in entries if entry.code is not None]
    return [entry for entry in notebooks if master.is_behind(entry.code or [])] or notebooks


def grade_of(bundle: Bundle, results_of: Callable[[Entry], Results | str]) -> Grade:
    """The best of the student's notebooks. `results_of` gives a message if the grader failed."""
    grades = [
        _of_notebook(bundle.student, entry, results_of(entry)) for entry in bundle.notebooks[::-1][:MAX_NOTEBOOKS]
    ]
    corrupt = [entry for entry in bundle.entries if entry.status == "corrupt"]
    notes = [bundle.doubt, *(f"{_shown(entry)} {entry.note}." for entry in corrupt[-3:])]
    if grades:
        best = max(grades, key=lambda grade: float("inf") if grade.score is None else grade.score)
        if (count := len(bundle.notebooks)) > 1:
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
