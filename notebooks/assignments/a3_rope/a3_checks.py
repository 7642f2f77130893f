"""The checks of assignment 3. Each takes your answer and some cases, and prints a line or raises `CheckFailed`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernelbook as kb
from kernelbook.course import CheckFailed, case, check, compare, watch

FORBIDDEN = dict.fromkeys(["kernelbook", "scaled_dot_product_attention"], "Write it yourself, from plain tensor ops.")


class Rotation(NamedTuple):
    """Three heads of size D, of which r channels turn, in two sequences with positions from `start` on."""

    D: int
    r: int
    interleaved: bool
    start: int = 0
    dtype: torch.dtype = torch.float32


class Cache(NamedTuple):
    """A ring of W rows for each sequence and key head. `lengths` has the number of tokens in each sequence so far."""

    W: int
    lengths: tuple[int, ...]
    H: int = 4
    Hkv: int = 2
    D: int = 8

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the keys, and of the values."""
        return len(self.lengths), self.Hkv, self.W, self.D


def frequencies(r: int) -> Tensor:
    """theta, in float64."""
    return 10000.0 ** -(torch.arange(0, r, 2, dtype=torch.float64) / r)


@check
def rotation(rotate: Callable[..., Any], cases: Sequence[Rotation], seed: int) -> str:
    """Against the library's RoPE in float64. The result may be off by one rounding to its dtype."""
    generator = torch.Generator().manual_seed(seed)
    for problem in cases:
        D, r, interleaved, start, dtype = problem
        x, theta = torch.randn(2, 3, 6, D, generator=generator).to(dtype), frequencies(r)
        positions = start + torch.randperm(100, generator=generator)[:12].view(2, 6)
        phases, before = positions[..., None] * theta, x.clone()
        mistakes = {
            f"That is the wrong pairing: {_pairing(not interleaved)}.": _turned(x, phases, not interleaved),
            "You turn the wrong way: check the sine's sign.": _turned(x, -phases, interleaved),
            "Use `positions`, and not 0, 1, 2, ...": _turned(x, torch.arange(6)[:, None] * theta, interleaved),
            "Each sequence has positions of its own.": _turned(x, phases[:1], interleaved),
        }
        hint = f"Here {_pairing(interleaved)}, and the channels from {r} on do not change."
        if start:
            hint = "If small positions pass, precision is lost: keep the phase in float64, and round only the result."
        with case(str(problem)):
            with watch(FORBIDDEN):
                got = rotate(x, positions, theta, interleaved)
            expected, axes = _turned(before, phases, interleaved), ["sequence", "head", "token", "channel"]
            rtol = torch.finfo(dtype).eps
            compare("the result", got, expected, atol=1e-5, rtol=rtol, axes=axes, mistakes=mistakes, hint=hint)
            if got.dtype != dtype:
                raise CheckFailed(f"the result should be {dtype}, like x, and is {got.dtype}.")
            compare("x", x, before, hint="Return a new tensor, and leave x as it was.")
    return "right to within one rounding"


@check
def appending(append: Callable[..., Any], cases: Sequence[tuple[Cache, int]], seed: int) -> str:
    """Each case is a cache and a number of new tokens. The right answer comes from storing them one by one."""
    for problem, count in cases:
        B, Hkv, W, D = problem.shape
        cache, new = _random(seed, problem.shape, (B, Hkv, count, D))
        expected, lengths = cache.clone(), torch.tensor(problem.lengths)
        for sequence, ring, length in zip(new, expected, problem.lengths, strict=True):
            for position, token in enumerate(sequence.unbind(1), start=length):
                ring[:, position % W] = token
        with case(f"{problem} and {count} new tokens"):
            mistakes = {"The cache has not changed: write into it, and not into a copy.": cache.clone()}
            with watch(FORBIDDEN) as usage:
                append(cache, new, lengths)
            hint = "Sequence b's first new token goes to row lengths[b] % W. If two want one row, the later one stays."
            compare("cache", cache, expected, axes=["sequence", "head", "row"], mistakes=mistakes, hint=hint)
            compare("lengths", lengths, torch.tensor(problem.lengths), hint="The caller changes the lengths, not you.")
            if usage.peak_bytes > (allowed := 8 * new.nbytes + 1024):
                raise CheckFailed(
                    f"you use {usage.peak_bytes:,} bytes to store {new.nbytes:,}, and may use {allowed:,}. A copy of "
                    f"the cache at every token would cost as much as attention itself. {usage.largest}"
                )
    return "every token is in its row, and nothing else changed"


@check
def attention(attend: Callable[..., Any], cases: Sequence[Cache], seed: int, *, memory: bool = False) -> str:
    """Against PyTorch's attention, one sequence at a time. With `memory`, the peak is at most half the keys' size."""
    for problem in cases:
        B, Hkv, W, D = problem.shape
        q, keys, values = _random(seed, (B, problem.H, 1, D), problem.shape, problem.shape)
        cycled = torch.arange(problem.H) % Hkv
        expected = _attended(q, keys, values, problem.lengths)
        mistakes = {
            "Rows that hold no token yet are being attended to.": _attended(q, keys, values, [W] * B),
            "The scale 1/√D is missing.": _attended(q * math.sqrt(D), keys, values, problem.lengths),
            "The heads are grouped wrongly: *consecutive* query heads share a key head.": _attended(
                q, keys[:, cycled], values[:, cycled], problem.lengths
            ),
        }
        with case(str(problem)):
            with watch(FORBIDDEN) as usage:
                got = attend(q, keys, values, torch.tensor(problem.lengths))
            nan_hint = "A softmax over no keys is NaN. An empty sequence should give zeros."
            axes = ["sequence", "head"]
            compare("out", got, expected, atol=1e-4, axes=axes, mistakes=mistakes, nan_hint=nan_hint)
            if memory and usage.peak_bytes > keys.nbytes // 2:
                raise CheckFailed(
                    f"your tensors take {usage.peak_bytes:,} bytes at their peak, and may take {keys.nbytes // 2:,}. "
                    "The cache is being copied: by repeating its heads, or by a product that broadcasts over them. "
                    f"{usage.largest}"
                )
    return "the right attention" + ", with no copy of the cache" * memory


@check
def decoding(decode: Callable[..., Any], problem: Cache, steps: int, seed: int, *, interleaved: bool) -> str:
    """Token by token, against windowed attention over the whole text. `problem.lengths` tokens are cached already."""
    B, Hkv, W, D = problem.shape
    longest, theta = max(problem.lengths) + steps, frequencies(D)
    q, k, v = _random(seed, (B, problem.H, longest, D), (B, Hkv, longest, D), (B, Hkv, longest, D))
    turned_q, turned_k = (_turned(x, torch.arange(longest)[:, None] * theta, interleaved).float() for x in (q, k))
    keys, values = _random(seed + 1, problem.shape, problem.shape)
    for b, length in enumerate(problem.lengths):
        for p in range(length):
            keys[b, :, p % W], values[b, :, p % W] = turned_k[b, :, p], v[b, :, p]
    distance = torch.arange(longest)[:, None] - torch.arange(longest)
    expected = torch.nn.functional.scaled_dot_product_attention(
        turned_q, turned_k, v, (distance >= 0) & (distance < W), enable_gqa=True
    )

    batch = torch.arange(B)
    for step in range(steps):
        now = torch.tensor(problem.lengths) + step
        with case(f"W={W}, lengths={now.tolist()}, {interleaved=}"):
            lengths, new_k, new_v = now.clone(), k[batch, :, now], v[batch, :, now]
            with watch(FORBIDDEN):
                new = (x[batch, :, now, None] for x in (q, k, v))
                got = decode(*new, keys, values, lengths, theta, interleaved)
            by_row = _turned(new_k[:, :, None], (now % W)[:, None, None] * theta, interleaved)[:, :, 0]
            mistakes = {
                "It was stored before it was turned.": new_k,
                "It was turned by its row in the ring, and not by its position in the text.": by_row,
            }
            stored, right = keys[batch, :, now % W], turned_k[batch, :, now]
            hint = "It is turned to position lengths[b], and stored in that row modulo W."
            compare("the new key", stored, right, atol=1e-4, axes=["sequence"], mistakes=mistakes, hint=hint)
            compare("the new value", values[batch, :, now % W], new_v, hint="Values are stored, and never turned.")
            hint = "The cache is right. Is the query turned too? Does it see its own key?"
            compare("out", got, expected[batch, :, now, None], atol=1e-4, axes=["sequence", "head"], hint=hint)
            compare("lengths", lengths, now + 1, hint="Add 1 to the lengths, in place.")
    return f"{steps} steps equal attention over the whole text"


@check
def moving(kernel: Any, cases: Sequence[tuple[int, int, int]], seed: int, *, traffic: bool = False) -> str:
    """Each case is (rows, D, r). With `traffic`, a tenth more sectors are allowed than coalesced accesses need."""
    for rows, D, r in cases:
        (keys,), phases = _random(seed, (2, rows, D)), torch.tensor([[[37]], [[-5]]]) * frequencies(r)
        before, tables = keys[:, None].clone(), (phases[:, 0].cos().float(), phases[:, 0].sin().float())
        mistakes = {
            f"That is the wrong pairing: {_pairing(True)}.": _turned(before, phases, True)[:, 0],
            "You turn the wrong way: check the sine's sign.": _turned(before, -phases, False)[:, 0],
        }
        with case(f"{rows=}, {D=}, {r=}"):
            report = kb.sim.launch(kernel, (math.ceil(rows / 8), 2), (32, 8), keys, *tables)
            hint = "Read both numbers of a pair before you write either. There may be more pairs than lanes."
            expected, axes = _turned(before, phases, False)[:, 0], ["sequence", "row", "channel"]
            compare("keys", keys, expected, atol=1e-4, axes=axes, mistakes=mistakes, hint=hint)
            sectors, least = report.global_bytes_moved // 32, 3 * 2 * rows * r // 8
            if traffic and sectors > 1.1 * least:
                line = max(report.lines, key=lambda line: report.lines[line].global_bytes_moved)
                raise CheckFailed(
                    f"the kernel moves {sectors:,} sectors, where {least:,} would do. Let neighbouring lanes take "
                    f"neighbouring pairs, load each number once, and leave the other channels alone.\n    {line}"
                )
    return "the right numbers, with no fault" + " and no wasted sectors" * traffic


def _random(seed: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _pairing(interleaved: bool) -> str:
    return "channel 2i goes with 2i + 1" if interleaved else "channel i goes with i + r/2"


def _turned(x: Tensor, phases: Tensor, interleaved: bool) -> Tensor:
    """The library's RoPE in float64, with a row of its tables for each token. `phases` broadcasts to (B, S, r/2)."""
    B, _, S, _ = x.shape
    phases, rows = phases.expand(B, S, -1).flatten(0, 1), torch.arange(B * S).view(B, S)
    return kb.apply_rope(x.double(), phases.cos(), phases.sin(), rows, interleaved=interleaved)


def _attended(q: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int]) -> Tensor:
    out = torch.zeros(q.shape, dtype=torch.float64)
    for b, n in enumerate(lengths):
        if n:
            query, k, v = (x.double() for x in (q[b], keys[b, :, :n], values[b, :, :n]))
            out[b] = torch.nn.functional.scaled_dot_product_attention(query, k, v, enable_gqa=True)
    return out
