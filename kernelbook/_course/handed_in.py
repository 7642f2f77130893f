"""Finding the submissions in a folder or a zip. A zip is read in memory and never unpacked, so it can write nothing."""

import contextlib
import io
import itertools
import json
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import UserError

MAX_FILES = 20_000
MAX_FILE_BYTES = 50 * 2**20  # of a notebook, of a student's own zip, and of all the notebooks in that zip
MAX_TOTAL_BYTES = 2**30  # of all the notebooks and zips
MAX_CODE_BYTES, MAX_CODE_CELLS = 2**20, 1000  # of a notebook
MAX_NOTEBOOKS = 10  # of one student
ENDING = re.compile(r"\.(ipynb(\.txt|\.json)?|zip)$", re.IGNORECASE)  # a browser may have added to a notebook's


class Code(NamedTuple):
    """A code cell, and what may tell which of the master's it is."""

    source: str
    grade_id: str = ""
    id: str = ""


class Entry(NamedTuple):
    """A file that was handed in. Without `code`, it is "missing" (not this assignment's notebook) or "corrupt"."""

    path: tuple[str, ...]
    code: list[Code] | None
    status: str = ""
    note: str = ""


class _File(NamedTuple):
    path: tuple[str, ...]
    size: int
    read: Callable[[], bytes]

    @property
    def kind(self) -> str:
        ending = ENDING.search(self.path[-1])
        return "" if not ending else "zip" if ending[1].lower() == "zip" else "notebook"


class _TooMuch(Exception):
    """A limit on a whole folder or zip."""


def collect(source: Path, assignment: str) -> list[Entry]:
    """Every file, by its path below any folders that hold them all. Raises UserError if the whole is unusable."""
    if not source.exists():
        raise UserError(f"there is no folder or zip {source}")
    with contextlib.ExitStack() as stack:
        try:
            if source.is_dir():
                files = _in_folder(source)
            elif (alone := _File((source.name,), source.stat().st_size, source.read_bytes)).kind == "notebook":
                files = iter([alone])
            else:
                files = _in_zip(stack.enter_context(zipfile.ZipFile(source)), ())
            entries = list(_entries(files, assignment, MAX_TOTAL_BYTES, nested=False))
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise UserError(f"{source} is not a folder, a zip or a notebook: {error}") from None
        except _TooMuch as error:
            raise UserError(f"{source} {error}: grade it in parts") from None
    if not any(entry.status != "missing" for entry in entries):
        raise UserError(f"{source} holds no notebook of {assignment}")
    while _is_wrapped(entries):
        entries = [entry._replace(path=entry.path[1:]) for entry in entries if len(entry.path) > 1]
    return entries


def code_of(notebook: Any) -> list[Code]:
    """The code cells of a notebook's JSON. Raises ValueError if it has not that form."""
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise ValueError("it has no list of cells")
    code = []
    for cell in cells:
        if cell.get("cell_type") == "code":
            lines = source if isinstance(source := cell.get("source"), list) else [source]
            if not all(isinstance(line, str) for line in lines):
                raise ValueError("a cell's source is not text")
            texts = "".join(lines), _text_at(cell, "metadata", "nbgrader", "grade_id"), _text_at(cell, "id")
            code.append(Code(*(text.encode(errors="replace").decode() for text in texts)))
    if len(code) > MAX_CODE_CELLS or sum(len(text) for cell in code for text in cell) > MAX_CODE_BYTES:
        raise ValueError(f"it has more than {MAX_CODE_CELLS:,} code cells, or {MAX_CODE_BYTES >> 20} MiB of code")
    return code


def _text_at(tree: Any, *keys: str) -> str:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, str) else ""


def _is_wrapped(entries: list[Entry]) -> bool:
    """Whether one folder holds several notebooks, and no notebook is outside it. Then it is no student's."""
    paths = [entry.path for entry in entries if entry.status != "missing"]
    return len(paths) > 1 and all(len(path) > 1 and path[0] == paths[0][0] for path in paths)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _in_folder(root: Path) -> Iterator[_File]:
    """A link is not followed: a student's could point at the master."""

    def refuse() -> bytes:
        raise ValueError("it is a link, or no ordinary file")

    def unreadable(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}")

    for folder, inner, names in os.walk(root, onerror=unreadable):
        inner[:] = sorted(name for name in inner if not _is_clutter(name))
        for path in sorted(Path(folder, name) for name in [*names, *inner] if not _is_clutter(name)):
            parts = tuple(_readable(os.fsencode(part)) for part in path.relative_to(root).parts)
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                yield _File(parts, 0, refuse)
            elif path.is_file():
                yield _File(parts, path.stat().st_size, path.read_bytes)


def _in_zip(archive: zipfile.ZipFile, outer: tuple[str, ...]) -> Iterator[_File]:
    def read(member: zipfile.ZipInfo) -> bytes:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others unpack without a bound
            raise ValueError("it is packed by an unusual method: zip it again with the usual one, deflate")
        with archive.open(member) as file:
            return file.read(member.file_size + 1)

    for member in archive.infolist():
        marked_utf8 = member.flag_bits & 0x800
        name = _readable(member.filename.encode("utf-8" if marked_utf8 else "cp437", errors="replace"))
        parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", ".", ".."))
        if parts and not member.is_dir() and not any(map(_is_clutter, parts)):
            yield _File((*outer, *parts), member.file_size, partial(read, member))


def _readable(name: bytes) -> str:
    """macOS writes UTF-8 without saying so, with accents apart from their letters. Windows writes code page 437."""
    try:
        return unicodedata.normalize("NFC", name.decode())
    except UnicodeDecodeError:
        return name.decode("cp437")


def _entries(found: Iterable[_File], assignment: str, most_bytes: int, nested: bool) -> Iterator[Entry]:
    files = list(itertools.islice(found, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise _TooMuch(f"holds more than {MAX_FILES:,} files")
    if sum(file.size for file in files if file.kind and file.size <= MAX_FILE_BYTES) > most_bytes:
        raise _TooMuch(f"holds more than {most_bytes >> 20:,} MiB of notebooks and zips")
    for file in files:
        if not file.kind or (nested and file.kind == "zip"):
            yield Entry(file.path, None, "missing", "is not a notebook")
            continue
        try:
            yield from _opened(file, assignment)
        except Exception as error:  # a damaged zip or JSON fails in many ways, and none may stop the rest
            cause = str(error) if isinstance(error, _TooMuch) else f"cannot be read: {error}"
            yield Entry(file.path, None, "corrupt", cause[:200])


def _opened(file: _File, assignment: str) -> list[Entry]:
    if file.size > MAX_FILE_BYTES:
        raise _TooMuch(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
    if file.kind == "zip":
        with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            inside = list(_entries(_in_zip(archive, file.path), assignment, MAX_FILE_BYTES, nested=True))
        if len(notebooks := [entry for entry in inside if entry.status != "missing"]) > MAX_NOTEBOOKS:
            raise _TooMuch(f"holds more than {MAX_NOTEBOOKS} notebooks")
        return notebooks or [Entry(file.path, None, "missing", f"holds no notebook of {assignment}")]
    code = code_of(notebook := json.loads(file.read()))
    if (other := _text_at(notebook, "metadata", "kernelbook", "assignment")) not in ("", assignment):
        return [Entry(file.path, None, "missing", f"is of another assignment, {other[:40]}")]
    return [Entry(file.path, code)]
