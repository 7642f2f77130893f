"""A row of the grading benchmark's results."""

from dataclasses import dataclass

from .._environment import Environment


@dataclass(frozen=True, kw_only=True)
class GradingResult:
    """One zip of generated submissions. Only a row whose status is "ok" has a time."""

    assignment: str
    submissions: int
    jobs: int
    status: str  # "ok", or "wrong" if a submission did not get the status that it was made for
    seconds: float | None = None  # by the wall clock, from the zip to the CSV and the feedback
    note: str = ""
    environment: Environment
