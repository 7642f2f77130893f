"""One kernel for a whole chain of elementwise ops, written as Python source when the chain and its layout are known."""

from .launch import prepared
from .layout import Layout, layout_of, why_not
from .source import Step, source

__all__ = ["Layout", "Step", "layout_of", "prepared", "source", "why_not"]
