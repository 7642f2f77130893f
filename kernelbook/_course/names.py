"""Which student a file's path names."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from .files import ENDING

MOODLE_FOLDER = re.compile(r"(?P<name>.+)(?P<number>_\d+)_assignsubmission_file_?")
_PLATFORMS = [  # `name` is all that can be matched; with `number` it tells namesakes apart
    MOODLE_FOLDER,
    re.compile(r"(?P<name>[^\W\d_]+)(?:_LATE)?(?P<number>_\d+)_\d{3,}_.+"),  # Canvas
    re.compile(r".+?_(?P<name>[^_]+)_attempt_\d{4}-\d\d-\d\d.*(?P<number>)"),  # Blackboard
]
_FILLERS = {"assignment", "copy", "final", "homework", "hw", "late", "of", "solution", "submission", "version"}
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"})


class Student(NamedTuple):
    """Any field may be empty, but not all."""

    id: str = ""
    name: str = ""
    email: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.id))) or self.email


class Match(NamedTuple):
    """Those who may be meant. It is `sure` if there is one, and no word is left over that could be another's name."""

    students: list[Student]
    sure: bool = False


def label(part: str) -> str:
    """What to call the owner of a file or a folder, where no roster does."""
    found = _from_platform(part)
    return found["name"] + found["number"] if found else ENDING.sub("", part)


def _from_platform(part: str) -> re.Match[str] | None:
    """If a learning platform made this name, its fields."""
    return next(filter(None, (form.fullmatch(part) for form in _PLATFORMS)), None)


def whose(path: Sequence[str], students: Sequence[Student], assignment: str) -> Match:
    """By the first telling part of the path: an id, an email, or a name in any order."""
    for part in path:
        platform = _from_platform(part)
        text = platform["name"] if platform else ENDING.sub("", part)
        if exact := [student for student in students if text.casefold() in map(str.casefold, filter(None, student))]:
            return Match(exact, len(exact) == 1)
        all_words = words(text)
        found = {student: used for student in students if (used := _words_used(student, all_words))}
        # One name can be part of another, and a name with an id says more than that name alone.
        if best := [student for student, used in found.items() if not any(used < other for other in found.values())]:
            left = {word for n, word in enumerate(all_words) if n not in found[best[0]] and not re.search(r"\d", word)}
            return Match(best, len(best) == 1 and left <= _FILLERS | set(words(assignment)))
        if platform:  # the rest of the path is only what this student called the file
            break
    return Match([])


@functools.lru_cache(maxsize=2**16)
def words(text: str) -> tuple[str, ...]:
    """Without case, accents, apostrophes, or the leading zeros that a spreadsheet drops."""
    bare = re.sub("[\u0300-\u036f'’]", "", unicodedata.normalize("NFKD", text).casefold()).translate(_LETTERS)
    spaced = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in bare)
    return tuple((word.lstrip("0") or "0") if word.isdigit() else word for word in spaced.split())


def _words_used(student: Student, found: tuple[str, ...]) -> set[int]:
    """Which of a file name's words point to this student."""
    name, number = words(student.name), words(student.id)
    run_together = [("".join(name[n:] + name[:n]),) for n in range(len(name))]
    phrases = [words(student.email.partition("@")[0]), *run_together]
    if found == number or not re.fullmatch(r"\d{,2}", "".join(number)):  # or "copy (2)" would be someone's
        phrases.append(number)
    used = {n for n, word in enumerate(found) if word in name} if set(name) <= set(found) else set()
    for phrase in filter(None, phrases):
        for start in range(len(found)):
            if found[start : start + len(phrase)] == phrase:
                used |= set(range(start, start + len(phrase)))
    return used
