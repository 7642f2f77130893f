"""Back ends of your own: declare one, register it, and check it against the references."""

from .._backend import checkpoint_contexts
from .._plugins import Backend, register, unregister
from ._parity import Check, ParityError, check

__all__ = ["Backend", "Check", "ParityError", "check", "checkpoint_contexts", "register", "unregister"]
