"""One kernel for a whole chain of elementwise ops, written as Python source when the chain and its layout are known."""

from .layout import Layout, layout_of, why_not
from .launch import prepared
from .source import Step, source

__all__ = ["Layout", "Step", "layout_of", "prepared", "source", "why_not"]
