"""An assignment as the instructor keeps it, and how a student's cells are joined with its checks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from nbgrader import nbgraderformat, utils

from .._errors import UserError
from .handed_in import Code, code_of


class Cell(NamedTuple):
    """A code cell to run. A check has points, and an error in any other cell only goes into the feedback."""

    source: str
    name: str  # a check's grade_id; for a student's cell, where it is in their notebook
    points: float | None = None


@dataclass(frozen=True)
class Master:
    """The notebook, and the files that go with it by their paths in its folder."""

    name: str
    notebook: Any
    files: dict[str, bytes]

    @staticmethod
    def read(folder: Path) -> "Master":
        """Raises UserError. Other notebooks in the folder are left out: a stray copy would hold the solutions."""
        path = folder / f"{folder.name}.ipynb"
        try:
            notebook = nbformat.read(path, as_version=4)
            nbgraderformat.MetadataValidator().validate_nb(notebook)
        except (ValueError, AttributeError, nbformat.ValidationError) as error:
            raise UserError(f"{path} is not a notebook for nbgrader: {str(error).splitlines()[0]}") from None
        for cell in notebook.cells:
            if utils.is_task(cell) or (utils.is_grade(cell) and utils.is_solution(cell)):
                raise UserError(f"{path}: {_grade_id(cell)} is to be graded by hand, which only nbgrader itself offers")
        if not any(map(utils.is_grade, notebook.cells)):
            raise UserError(f"{path} has no checks: mark a cell as an autograded test")
        beside = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        skipped = ("/.", "/__pycache__/", ".ipynb")
        files = {name: file.read_bytes() for name, file in beside.items() if not any(x in f"/{name}" for x in skipped)}
        return Master(folder.name, notebook, files)

    @property
    def checks(self) -> list[Cell]:
        """In order."""
        return [_fixed(cell) for cell in self.notebook.cells if utils.is_grade(cell)]

    @property
    def solution(self) -> list[Code]:
        """The master itself, as if it had been handed in."""
        return code_of(self.notebook)

    def is_behind(self, handed_in: Sequence[Code]) -> bool:
        """Whether a notebook was made from this master, as a lesson that was handed in beside it was not."""
        ours = [cell for cell in self.notebook.cells if _grade_id(cell)]
        names, sources = set(map(_grade_id, ours)), {cell.source for cell in ours}
        return any(code.grade_id in names or code.source in sources for code in handed_in)

    def fingerprint(self, cells: Sequence[Cell]) -> str:
        """The same for two runs only if they would run the same code."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        return hashlib.sha256(ascii((files, [tuple(cell) for cell in cells])).encode()).hexdigest()

    def joined(self, handed_in: Sequence[Code]) -> list[Cell]:
        """The student's own cells in their order, with the master's locked cells and checks among them.

        So a check that was edited, moved or deleted is run as the master has it, and a cell that was added is run too.
        """
        ours = [cell for cell in self.notebook.cells if cell.cell_type == "code" and _grade_id(cell)]
        places = [_place(code, ours) for code in handed_in]
        answers = [n if n is not None and utils.is_solution(ours[n]) else None for n in places]
        awaited = [None if n in answers[:i] else n for i, n in enumerate(answers)]  # not a later copy of an answer
        first_answer = min((n for n, cell in enumerate(ours) if utils.is_solution(cell)), default=len(ours))
        cells: list[Cell] = []
        done = 0

        def catch_up(stop: int) -> None:
            nonlocal done
            cells.extend(_fixed(cell) for cell in ours[done:stop] if not utils.is_solution(cell))
            done = max(done, stop)

        catch_up(first_answer)
        for i, (code, place) in enumerate(zip(handed_in, places, strict=True)):
            if place is not None:  # but no check goes before an answer that it may need
                catch_up(min([place + 1, *(n for n in awaited[i:] if n is not None)]))
            if place is None or answers[i] is not None:
                cells.append(Cell(code.source, f"code cell {i + 1}"))
        catch_up(len(ours))
        return cells


def _grade_id(cell: Any) -> str:
    return str(cell.metadata.get("nbgrader", {}).get("grade_id", ""))


def _fixed(cell: Any) -> Cell:
    return Cell(cell.source, _grade_id(cell), float(cell.metadata.nbgrader.points) if utils.is_grade(cell) else None)


def _place(code: Code, ours: Sequence[Any]) -> int | None:
    """Which of the master's cells this is. Some editors drop a cell's metadata, and others its id."""
    for n, cell in enumerate(ours):
        if code.grade_id == _grade_id(cell) or (not code.grade_id and code.id and code.id == cell.get("id")):
            return n
    return None
