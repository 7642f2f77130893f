"""The class list, as a spreadsheet or a person saved it."""

import re
from collections.abc import Sequence
from pathlib import Path

from .._errors import UserError
from ..bench._table import decode, rows_of, title_key
from .names import Student, words

_TITLES = {  # for each field, the first of these that the header has
    "id": ("studentid", "id", "idnumber", "studentnumber", "studentno", "userid", "sisuserid", "username", "login"),
    "name": ("name", "fullname", "studentname", "student"),
    "first": ("firstname", "givenname", "first"),
    "last": ("lastname", "surname", "familyname", "last"),
    "email": ("email", "emailaddress", "mail"),
}


def read_roster(path: Path) -> list[Student]:
    """Raises UserError, which names the row."""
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
        key = words(student.id) or student.email.casefold() or student.name.casefold()
        if not words(str(student)) or student.name == "Points Possible":  # Canvas puts that row under its header
            continue
        if students.setdefault(key, student) != student:
            raise UserError(f"{path}, row {number}: {student} cannot be told from {students[key]}: give each an id")
    if not students:
        raise UserError(f"{path} has no students under its header")
    return list(students.values())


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
