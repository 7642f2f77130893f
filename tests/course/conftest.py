import pytest

from tests.course.toy import Classroom


@pytest.fixture
def room(tmp_path):
    return Classroom(tmp_path)


@pytest.fixture
def quick_room(room, monkeypatch):
    """Runs cells in this process, for tests of what comes before and after. `room.runs` counts the runs."""
    from kernelbook._course import runner

    def run(cells, files, limits, stop):
        room.runs += 1
        names, outcomes = {"__name__": "__main__"}, []
        for cell in cells:
            try:
                exec(cell.source, names)
                outcomes.append(runner.Outcome("correct", score=cell.points or 0.0))
            except Exception as error:
                outcomes.append(runner.Outcome("wrong", f"{type(error).__name__}: {error}"))
        return outcomes

    monkeypatch.setattr(runner, "run", run)
    return room
