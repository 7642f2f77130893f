"""The class list, and which of its students a file's path names."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import UserError
from ..bench._table import decode, rows_of, title_key
from .handed_in import ENDING

_TITLES = {  # for each field, the first of these that the header has
    "id": ("studentid", "id", "idnumber", "studentnumber", "studentno", "userid", "sisuserid", "username", "login"),
    "name": ("name", "fullname", "studentname", "student"),
    "first": ("firstname", "givenname", "first"),
    "last": ("lastname", "surname", "familyname", "last"),
    "email": ("email", "emailaddress", "mail"),
}


class Student(NamedTuple):
    """Any field may be empty, but not all."""

    id: str = ""
    name: str = ""
    email: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.id))) or self.email


def read_roster(path: Path) -> list[Student]:
    """A table as a spreadsheet or a person saved it. Raises UserError, which names the row."""
    text = decode(path)
    tables = [list(rows_of(path, text, delimiter)) for delimiter in ",;\t|"]
    headers = [(table, n, _columns(cells)) for table in tables for n, (_, cells) in enumerate(table)]
    table, start, columns = max(headers, key=lambda header: len(header[2]), default=([], 0, {}))
    if not columns:
        raise UserError(f"{path} has no header row with a column for id, name or email")
    header, students = table[start][1], {}  # type: ignore[var-annotated]
    for number, cells in table[start + 1 :]:
        if cells == header or cells[0].startswith("# "):
            continue
        if len(cells) > len(header):
            raise UserError(f"{path}, row {number}: it has {len(cells)} cells and the header has {len(header)}")
        field = {name: " ".join(cells[n].split()) for name, n in columns.items() if n < len(cells)}
        if re.fullmatch(r"\d([.,]\d+)?E\+\d+", field.get("id", ""), re.IGNORECASE):
            raise UserError(f"{path}, row {number}: the id {field['id']} has lost digits: format that column as text")
        whole_name = f"{field.get('first', '')} {field.get('last', '')}".strip()
        if "last" not in columns or "first" not in columns:
            whole_name = f"{field.get('first', '')} {field.get('name', '')} {field.get('last', '')}".strip()
        student = Student(_plain_id(field.get("id", "")), whole_name, field.get("email", ""))
        key = _number(student.id.casefold()) or student.email.casefold() or student.name.casefold()
        if _words(key) and students.setdefault(key, student) != student:
            raise UserError(f"{path}, row {number}: {student} cannot be told from {students[key]}: give each an id")
    if not students:
        raise UserError(f"{path} has no students under its header")
    return list(students.values())


def whose(path: Sequence[str], students: Sequence[Student]) -> list[Student]:
    """Those whom the first telling part of the path may name: by id, by email, or by name in any order."""
    for part in path:
        name = ENDING.sub("", part)
        if exact := [student for student in students if name.casefold() in map(str.casefold, filter(None, student))]:
            return exact
        found = {student: used for student in students if (used := _words_used(student, _words(name)))}
        # One name can be part of another, and a name with an id says more than that name alone.
        if best := [student for student, used in found.items() if not any(used < other for other in found.values())]:
            return best
    return []


def _columns(header: Sequence[str]) -> dict[str, int]:
    keys = list(map(title_key, header))
    found = {field: [keys.index(title) for title in titles if title in keys] for field, titles in _TITLES.items()}
    return {field: places[0] for field, places in found.items() if places}


def _plain_id(text: str) -> str:
    """Less what a spreadsheet adds: ="007", '007, 1234.0 and 1,234."""
    text = re.sub(r"""^(?:="(.*)"|'(.*))$""", r"\1\2", text)
    if number := re.fullmatch(r"(\d+)[.,]00?|(\d{1,3}([,' ’])\d{3}(?:\3\d{3})*)(?:\.00?)?", text):
        return re.sub(r"\D", "", number[1] or number[2])
    return text


def _number(word: str) -> str:
    """A spreadsheet drops leading zeros."""
    return (word.lstrip("0") or "0") if word.isdigit() else word


def _words(text: str) -> list[str]:
    """Without case, apostrophes or accents. Marks that are letters of their own, as in Indian scripts, stay."""
    bare = re.sub("[\u0300-\u036f'’]", "", unicodedata.normalize("NFKD", text).casefold())
    spaced = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in bare)
    return list(map(_number, spaced.split()))


def _words_used(student: Student, words: list[str]) -> set[int]:
    """Which of a file name's words point to this student."""
    used: set[int] = set()
    name = _words(student.name)
    run_together = [["".join(name[n:] + name[:n])] for n in range(len(name))]
    phrases = [_words(student.email.partition("@")[0]), *run_together]
    if len(student.id) > 2 or not student.id.isdigit():  # or "copy (2)" would be someone's
        phrases.append(_words(student.id))
    for phrase in filter(None, phrases):
        for start in range(len(words)):
            if words[start : start + len(phrase)] == phrase:
                used |= set(range(start, start + len(phrase)))
    if name and set(name) <= set(words):
        used |= {n for n, word in enumerate(words) if word in name}
    return used
