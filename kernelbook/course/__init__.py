"""Pieces for writing an assignment's checks. See docs/assignments.md."""

from ._compare import compare
from ._verdict import CheckFailed, case, check
from ._watch import Usage, watch

__all__ = ["CheckFailed", "Usage", "case", "check", "compare", "watch"]
