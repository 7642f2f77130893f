"""Takes the steps of `_steps` for a whole gang at once. Each method is one kind of step.

A method returns True if the scheduler should choose a gang again.
"""

import inspect
import operator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ..ptx.instruction import Address, Instruction, Scalar, at
from . import _numbers as numbers
from ._arrays import BoxMap, View
from ._counters import Counters
from ._cuda import FUNCTIONS, CudaName, cuda_attribute
from ._faults import Misstep
from ._gang import Either, Frame, Gang, narrowed
from ._patience import Patience
from ._program import program
from ._python import PURE, Method, Range, Zip, apply_ufunc, from_host, item, length, outer_value, print_values, set_item
from ._steps import Call, Label, Step
from ._threads import NobodyPasses, Passing, Threads

_MAX_DEPTH = 100
_FLOPS = (operator.add, operator.sub, operator.mul, operator.truediv)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_NUMBER_ATTRIBUTES = ("real", "imag", "conjugate", "view", "type", "min", "max", "eps")
_ARRAY_ATTRIBUTES = ("shape", "strides", "size", "ndim", "itemsize", "dtype", "T", "reshape", "ravel", "view")


class Interpreter:
    """The steps, and the list of gangs that they add to."""

    def __init__(
        self, threads: Threads, counters: Counters | None, patience: Patience, called: dict[FunctionType, list[Step]]
    ) -> None:
        self.threads, self._counters, self._patience, self._called = threads, counters, patience, called
        self.gangs: list[Gang] = []
        self.rival: list[int] | None = None  # the lowest position of any other gang that can run
        self.tries = 0  # passes of `while` loops that changed a variable, as one does that will give up waiting
        self._outer: dict[tuple[Any, str], Any] = {}
        self._definers: dict[FunctionType, FunctionType] = {}  # for each inner function, the one around it

    def enter(self, function: FunctionType, args: list[Any], keywords: dict[str, Any]) -> Frame:
        """The frame for a call."""
        code = function.__code__
        steps = self._called.get(function) or self._called.setdefault(function, program(code))
        if len(args) == code.co_argcount and not keywords and not code.co_flags & inspect.CO_VARARGS:
            return Frame(function, steps, dict(zip(code.co_varnames, args, strict=False)), [])
        bound = inspect.signature(function).bind(*args, **keywords)
        bound.apply_defaults()
        return Frame(function, steps, dict(bound.arguments), [])

    # Values

    def constant(self, gang: Gang, frame: Frame, value: Any) -> None:
        frame.stack.append(np.uint64(value) if type(value) is int and value >= 2**63 else value)

    def load(self, gang: Gang, frame: Frame, name: str) -> None:
        try:
            frame.stack.append(value := frame.variables[name])
        except KeyError:
            raise Misstep("error", f"uses {name} before it has a value") from None
        if type(value) is Either:
            self.settle(gang)

    def settle(self, gang: Gang) -> None:
        """Split the gang until no part has an `Either` among the values that it is about to use."""
        stack = gang.frames[-1].stack
        if Either not in map(type, stack):
            return
        for i in range(len(stack)):
            while type(either := narrowed(stack[i], gang.mask)) is Either:
                self._split(gang, gang.mask & either.mask)
            stack[i] = either

    def load_outer(self, gang: Gang, frame: Frame, name: str) -> None:
        if name in frame.variables:  # of the function around this one
            return self.load(gang, frame, name)
        if (key := (frame.function, name)) not in self._outer:
            self._outer[key] = outer_value(*key)
        frame.stack.append(self._outer[key])

    def define(self, gang: Gang, frame: Frame, code: CodeType) -> None:
        """An inner function. It is handed the variables that it shares with this one each time that it is called."""
        outer = frame.function
        if (key := ((outer, code), "def")) not in self._outer:
            cells = dict(zip(outer.__code__.co_freevars, outer.__closure__ or (), strict=True))
            closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
            inner = self._outer[key] = FunctionType(code, outer.__globals__, closure=closure)
            self._definers[inner] = outer
        frame.stack.append(self._outer[key])

    def store(self, gang: Gang, frame: Frame, name: str) -> None:
        frame.variables[name] = frame.stack.pop()

    def discard(self, gang: Gang, frame: Frame, _: None) -> None:
        frame.stack.pop()

    def duplicate(self, gang: Gang, frame: Frame, count: int) -> None:
        frame.stack += frame.stack[-count:]

    def copy(self, gang: Gang, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def swap(self, gang: Gang, frame: Frame, depth: int) -> None:
        frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]

    def build_tuple(self, gang: Gang, frame: Frame, count: int) -> None:
        frame.stack.append(tuple(_pop(frame, count)))

    def unpack(self, gang: Gang, frame: Frame, count: int) -> None:
        values = frame.stack.pop()
        if isinstance(values, tuple) and type(values) not in (Range, Zip) and len(values) == count:
            frame.stack += values[::-1]
            return
        if np.any(self.threads.active(length(values)) != count):
            raise Misstep("error", f"unpacks something into {count} names that has another length")
        frame.stack += [item(self.threads, values, i) for i in range(count)][::-1]

    def apply(self, gang: Gang, frame: Frame, operand: tuple[Any, int]) -> None:
        frame.stack.append(operand[0](*_pop(frame, operand[1])))

    def binary(self, gang: Gang, frame: Frame, op: Any) -> None:
        right = frame.stack.pop()
        if self._patience.samples and op in _COMPARISONS:
            self._compared(frame, frame.stack[-1], right)
        result = frame.stack[-1] = numbers.binary(op, frame.stack[-1], right)
        if (
            self._counters
            and type(result) not in (int, tuple)
            and op in _FLOPS
            and numbers.dtype_of(result).kind == "f"
        ):
            self._counters.lines[frame.steps[frame.next - 1].line]["flops"] += len(gang.lanes)

    def _compared(self, frame: Frame, a: Any, b: Any) -> None:
        if isinstance(a, numbers.NUMBERS) and isinstance(b, numbers.NUMBERS):
            self._patience.compared((frame.function, frame.next), self.threads.active(a), self.threads.active(b))

    def get_item(self, gang: Gang, frame: Frame, _: None) -> None:
        key = frame.stack.pop()
        value = frame.stack[-1] = item(self.threads, frame.stack[-1], key)
        if type(value) is Either:
            self.settle(gang)

    def set_item(self, gang: Gang, frame: Frame, _: None) -> None:
        value, array, key = _pop(frame, 3)
        set_item(self.threads, array, key, value)

    def get_attribute(self, gang: Gang, frame: Frame, name: str) -> None:
        owner = frame.stack[-1]
        if type(owner) is CudaName:
            frame.stack[-1] = cuda_attribute(self.threads, owner, name)
        elif isinstance(owner, (ModuleType, type)):
            if (owner, name) not in self._outer:
                self._outer[owner, name] = from_host(getattr(owner, name), name)
            frame.stack[-1] = self._outer[owner, name]
        elif type(owner) is View and not owner.shape and name in (owner.dtype.names or ()):
            frame.stack[-1] = item(self.threads, owner, name)
        elif type(owner) is View and name in ("sum", "min", "max", "fill"):
            frame.stack[-1] = Method(owner, name)
        elif name in (_ARRAY_ATTRIBUTES if type(owner) is View else getattr(owner, "_fields", _NUMBER_ATTRIBUTES)):
            frame.stack[-1] = getattr(owner, name)
        else:
            raise Misstep("unsupported", f"uses .{name}, which the simulator does not have")

    # Control

    def jump(self, gang: Gang, frame: Frame, label: Label) -> None:
        frame.next = label.index

    def join(self, gang: Gang, frame: Frame, _: None) -> bool:
        return self.rival is not None and gang.position() >= self.rival

    def branch(self, gang: Gang, frame: Frame, operand: tuple[Label, bool]) -> None:
        """Lanes in which the condition is false jump."""
        (label, counted), condition = operand, numbers.truth(frame.stack.pop())
        if type(condition) is np.ndarray:
            leaving = gang.mask & ~condition
            if 0 < (count := np.count_nonzero(leaving)) < len(gang.lanes):
                other = gang.split(leaving)
                other.frames[-1].next = label.index + 1  # past the join, where `gang` will find it
                self._add(other)
                if counted and self._counters:
                    self._counters.branch(frame.steps[frame.next - 1].line, gang.mask, leaving)
                return
            condition = count == 0
        if not condition:
            frame.next = label.index

    def begin_loop(self, gang: Gang, frame: Frame, head: Label) -> None:
        gang.last_pass = None
        self._patience.begin_loop(head)

    def begin_for(self, gang: Gang, frame: Frame, cursor: str) -> None:
        """A cursor is the sequence, its length, and how many items have been taken."""
        sequence = frame.stack.pop()
        frame.variables[cursor] = sequence, length(sequence), 0

    def has_next(self, gang: Gang, frame: Frame, cursor: str) -> None:
        _, count, taken = frame.variables[cursor] = frame.stack.pop()
        if self._patience.samples:
            self._compared(frame, taken, count)
        frame.stack.append(taken < count)

    def take_next(self, gang: Gang, frame: Frame, cursor: str) -> None:
        sequence, count, taken = frame.variables[cursor]
        frame.variables[cursor] = sequence, count, taken + 1
        frame.stack.append(item(self.threads, sequence, taken))

    def repeat(self, gang: Gang, frame: Frame, head: Label) -> None:
        self._patience.repeat(head, len(gang.lanes))
        frame.next = head.index

    def repeat_while(self, gang: Gang, frame: Frame, head: Label) -> bool:
        """A pass that changed nothing will repeat until another thread changes something, so let the others run."""
        before, gang.last_pass = gang.last_pass, (head, self.threads.changes, dict(frame.variables))
        stuck = before is not None and before[0] is head and before[1] == self.threads.changes
        stuck = stuck and all(_same(value, before[2].get(name)) for name, value in frame.variables.items())
        self.tries += not stuck
        (self.jump if stuck else self.repeat)(gang, frame, head)
        gang.waiting, gang.polled = stuck or gang.polled, False
        return gang.waiting

    def leave(self, gang: Gang, frame: Frame, _: None) -> bool:
        if len(gang.frames) > 1:
            gang.frames.pop()
            gang.frames[-1].stack.append(frame.stack.pop())
            self.settle(gang)
            return False
        if narrowed(frame.stack[-1], gang.mask) is not None:
            raise Misstep("error", "returns a value, which a kernel cannot do: write it to an array")
        self.threads.wave.running[gang.lanes] = False
        self.threads.changes += 1
        self.gangs.remove(gang)
        return True

    def fail(self, gang: Gang, frame: Frame, _: None) -> None:
        raise Misstep("error", "fails an assertion, or raises")

    # Calls

    def call(self, gang: Gang, frame: Frame, call: Call) -> bool:
        callee, *args = frame.stack[-call.count - 1 :]
        keywords = {name: args.pop() for name in reversed(call.keywords)} if call.keywords else {}
        for i in reversed(call.starred):
            args[i : i + 1] = args[i]
        if type(callee) is FunctionType:
            if len(gang.frames) == _MAX_DEPTH:
                raise Misstep("limit", f"is {_MAX_DEPTH} calls deep")
            del frame.stack[-call.count - 1 :]
            entered = self.enter(callee, args, keywords)
            if callee in self._definers:
                shared = next(f for f in reversed(gang.frames) if f.function is self._definers[callee]).variables
                entered.variables |= {name: shared[name] for name in callee.__code__.co_freevars if name in shared}
            gang.frames.append(entered)
            return False

        self.threads.target = call.target
        try:
            result = self._evaluate(callee, args, keywords)
        except NobodyPasses:
            result = Passing(np.zeros_like(gang.mask))
        if type(result) is Passing:
            passing = np.count_nonzero(result.mask)
            if passing < len(gang.lanes):
                behind = self._split(gang, gang.mask & ~result.mask, waiting=True) if passing else gang
                behind.waiting = True
                behind.frames[-1].next -= 1
                if not passing:
                    return True
            self.threads.changes += 1
            result = result.value
        frame.stack[-call.count - 1 :] = [result]
        return False

    def _evaluate(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        threads = self.threads
        if type(callee) is Instruction:
            return self._execute(callee, args)
        if type(callee) is Method:
            return callee.call(threads, *args, *keywords)
        if callee is at:
            return args[0].index((*args[1:], *[0] * (args[0].ndim + 1 - len(args))), threads.gang.mask, wrap=False)
        if type(callee) is CudaName and callee.path in FUNCTIONS:
            return FUNCTIONS[callee.path](threads, *args, **keywords)
        if isinstance(callee, np.dtype) or (isinstance(callee, type) and issubclass(callee, np.generic)):
            (value,) = args
            return numbers.convert(value, callee)
        if isinstance(getattr(callee, "__self__", None), (View, *numbers.NUMBERS)) or hasattr(callee, "_fields"):
            return callee(*args, **keywords)
        if callee is print:
            return print_values(threads, *args)
        if callee in PURE:
            return PURE[callee](*args, **keywords)
        if isinstance(callee, np.ufunc):
            return apply_ufunc(threads, callee, *args)
        raise Misstep("unsupported", f"calls {getattr(callee, '__name__', callee)}, which the simulator does not have")

    def _execute(self, instruction: Instruction, args: list[Any]) -> Any:
        if len(args) != len(instruction.operands):
            raise Misstep("error", f"must give {instruction.name} the operands ({', '.join(instruction.operands)})")
        for i, (name, operand) in enumerate(instruction.operands.items()):
            if type(operand) is Scalar:
                value = numbers.convert(args[i], operand.dtype)
                args[i] = value if type(value) is np.ndarray else np.full(self.threads.wave.size, value, operand.dtype)
            elif _space_of(args[i]) != (space := operand.space if type(operand) is Address else "local"):
                raise Misstep("error", f"gives {instruction.name} a `{name}` that is not in {space} memory")
        return instruction.meaning(*args) if instruction.pure else instruction.meaning(self.threads, *args)

    def _split(self, gang: Gang, leaving: np.ndarray, waiting: bool = False) -> Gang:
        other = gang.split(leaving)
        other.waiting = waiting
        self._add(other)
        return other

    def _add(self, gang: Gang) -> None:
        self.gangs.append(gang)
        if not gang.waiting:
            self.rival = gang.position() if self.rival is None else min(self.rival, gang.position())


def _pop(frame: Frame, count: int) -> list[Any]:
    values = frame.stack[len(frame.stack) - count :]
    del frame.stack[len(frame.stack) - count :]
    return values


def _space_of(value: Any) -> str | None:
    return "tensor map" if type(value) is BoxMap else value.buffer.space if type(value) is View else None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, numbers.NUMBERS) and isinstance(b, numbers.NUMBERS) and np.array_equal(a, b))
