"""The checks of assignment 4. Each takes your answer and some cases, and prints a line or raises `CheckFailed`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernelbook as kb
from kernelbook.course import CheckFailed, case, check, compare, watch

LIBRARY = {
    **dict.fromkeys(["kernelbook", "grid_sample", "segment_reduce", "embedding_bag"], "Write this step yourself."),
    **dict.fromkeys(["grad", "backward"], "Autograd would scatter for you, with atomic adds on a GPU."),
}
SCATTERS = dict.fromkeys(
    ["index_add", "index_reduce", "scatter_add", "scatter_reduce", "accumulate", "put", "bincount"],
    "It is a scatter, which a GPU does with atomic adds. Let each pixel fetch its own terms.",
)


class Layer(NamedTuple):
    """A 3 x 3 layer on one H x W image. Its offsets are uniform in ±spread, and rounded if `whole`."""

    H: int
    W: int
    stride: int = 1
    dilation: int = 1
    spread: float = 2.0
    whole: bool = False
    dtype: torch.dtype = torch.float32

    def inputs(self, channels: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """offset: (9, 2, Ho, Wo), mask: (9, Ho, Wo) and dcolumns: (9 Ho Wo, channels)."""
        size = math.ceil(self.H / self.stride), math.ceil(self.W / self.stride)
        generator = torch.Generator().manual_seed(seed)
        offset = self.spread * (2 * torch.rand(9, 2, *size, generator=generator) - 1)
        mask = torch.rand(9, *size, generator=generator)
        dcolumns = torch.randn(mask.numel(), channels, generator=generator)
        return (offset.round() if self.whole else offset).to(self.dtype), mask.to(self.dtype), dcolumns

    def dx(self, offset: Tensor, mask: Tensor, dcolumns: Tensor) -> Tensor:
        """(H W, channels), by autograd in float64. Each channel goes through a layer whose output is its columns."""
        x = torch.zeros(channels := dcolumns.shape[1], 1, self.H, self.W, dtype=torch.float64, requires_grad=True)
        offsets, masks = (each.double().expand(channels, -1, -1, -1) for each in (offset.flatten(0, 1), mask))
        weight = torch.eye(9, dtype=torch.float64).view(9, 1, 3, 3)
        columns = kb.deform_conv2d(x, offsets, weight, None, self.stride, self.dilation, self.dilation, masks)
        return torch.autograd.grad((columns.flatten(1) * dcolumns.T).sum(), x)[0].flatten(1).T


class Lists(NamedTuple):
    """Random lists for so many pixels, with up to `longest` entries each. Pixel 1 has `crowd` more."""

    pixels: int
    channels: int
    longest: int = 12
    crowd: int = 0
    mean: float = 0.0  # of dcolumns
    dtype: torch.dtype = torch.float32

    def inputs(self, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """starts, samples, weights and dcolumns. The first and last pixels, and every fifth, have no entries."""
        generator, rows = torch.Generator().manual_seed(seed), 2 * self.pixels
        counts = torch.randint(self.longest // 2, self.longest + 1, (self.pixels,), generator=generator)
        counts[::5], counts[-1], counts[1] = 0, 0, counts[1] + self.crowd
        starts, total = torch.cat([counts.new_zeros(1), counts.cumsum(0)]), int(counts.sum())
        samples, weights = torch.randint(rows, (total,), generator=generator), torch.rand(total, generator=generator)
        dcolumns = self.mean + torch.randn(rows, self.channels, generator=generator)
        return starts, samples, weights, dcolumns.to(self.dtype)


@check
def table(corners: Callable[..., Any], layers: Sequence[Layer], seed: int) -> str:
    """The table, used for a scatter, gives autograd's dx. So a sample's corners may come in any order."""
    for layer in layers:
        offset, mask, dcolumns = layer.inputs(2, seed)
        expected, size = layer.dx(offset, mask, dcolumns), layer.H * layer.W
        mistakes = {
            "y and x are exchanged: offset[k, 0] moves down.": layer.dx(offset.flip(1), mask, dcolumns),
            "The mask is missing from the weights.": layer.dx(offset, torch.ones_like(mask), dcolumns),
            "The dilation is ignored.": layer._replace(dilation=1).dx(offset, mask, dcolumns),
        }
        hint = "Test each corner's row and column separately against the edges, and round down, not towards zero."
        if layer.dtype != torch.float32:
            hint = "Convert the offsets and the mask to float32 first: in float16, 600 + 0.25 is 600."
        with case(str(layer)):
            with watch(LIBRARY):
                pixel, weight = corners(offset, mask, layer.H, layer.W, layer.stride, layer.dilation)
            if not pixel.shape == weight.shape == (len(dcolumns), 4) or pixel.dtype != torch.int64:
                raise CheckFailed(
                    f"pixel should be int64 and, like weight, have the shape {(len(dcolumns), 4)}. You return "
                    f"{pixel.dtype} {tuple(pixel.shape)} and {tuple(weight.shape)}."
                )
            if len(stray := ((pixel < -1) | (pixel >= size)).nonzero()):
                raise CheckFailed(
                    f"pixel{stray[0].tolist()} is {pixel[tuple(stray[0])]}, and there are {size} pixels. The bounds "
                    "guard is missing: a corner outside the image gets -1."
                )
            dx = _scattered(pixel, weight, dcolumns, size)
            mistakes = {why: wrong.view(layer.H, layer.W, 2) for why, wrong in mistakes.items()}
            dx, expected, axes = dx.view(layer.H, layer.W, 2), expected.view(layer.H, layer.W, 2), ["row", "column"]
            compare("the table's dx", dx, expected, atol=2e-3, axes=axes, mistakes=mistakes, hint=hint)
    return "a scatter by your table gives autograd's dx"


@check
def inversion(invert: Callable[..., Any], cases: Sequence[tuple[int, int, range]], seed: int) -> str:
    """Each case is (samples, pixels, the values in `pixel`). The right lists are made by appending, one by one."""
    generator = torch.Generator().manual_seed(seed)
    for count, size, values in cases:
        pixel = torch.randint(values.start, values.stop, (count, 4), generator=generator)
        weight = torch.rand(count, 4, generator=generator)
        lists: dict[int, list[tuple[int, float]]] = {q: [] for q in range(-1, size)}
        for entry, (q, w) in enumerate(zip(pixel.flatten().tolist(), weight.flatten().tolist(), strict=True)):
            lists[q].append((entry // 4, w))
        with case(f"{count} samples, {size} pixels, and `pixel` in {values}"):
            with watch(LIBRARY) as usage:
                starts, samples, weights = invert(pixel, weight, size)
            if len(starts) != size + 1 or starts[0] != 0 or not len(samples) == len(weights) == starts[-1]:
                raise CheckFailed(
                    f"starts should be {size + 1} numbers, from 0 to the length of samples and of weights. You have "
                    f"{len(starts)} from {starts[0]} to {starts[-1]}, with {len(samples)} samples and {len(weights)} "
                    f"weights. {len(lists[-1])} corners are outside the image, and must be dropped."
                )
            for q, (first, stop) in enumerate(starts.unfold(0, 2, 1).tolist()):
                _compare_list(
                    q, list(zip(samples[first:stop].tolist(), weights[first:stop].tolist(), strict=True)), lists[q]
                )
            if usage.peak_bytes > (allowed := 16 * (pixel.nbytes + 8 * size)):
                raise CheckFailed(
                    f"your tensors take {usage.peak_bytes:,} bytes at their peak, and may take {allowed:,}. Do not "
                    f"compare every pixel with every sample. {usage.largest}"
                )
    return "every pixel has its entries, in order"


def _compare_list(q: int, got: list[tuple[int, float]], expected: list[tuple[int, float]]) -> None:
    if got == expected:
        return
    samples, right = [sample for sample, _ in got], [sample for sample, _ in expected]
    if sorted(got) == sorted(expected):
        raise CheckFailed(f"pixel {q} has the right entries in another order, {samples[:8]}. Use a stable sort.")
    if samples == right:
        raise CheckFailed(f"pixel {q} has the right samples with other weights. Reorder both in the same way.")
    raise CheckFailed(
        f"pixel {q} should have {len(right)} samples, starting {right[:8]}, and has {len(samples)}, starting "
        f"{samples[:8]}. Entry e of the flattened table belongs to sample e // 4."
    )


@check
def sums(gather: Callable[..., Any], cases: Sequence[Lists], seed: int) -> str:
    """Against float64, to within one rounding; with no scatter, no loop over the pixels and no dense matrix."""
    for lists in cases:
        starts, samples, weights, dcolumns = inputs = lists.inputs(seed)
        expected = _summed(*inputs)
        with case(str(lists)):
            with watch(LIBRARY | SCATTERS) as usage:
                got = gather(starts, samples, weights, dcolumns)
            hint = "Pixel q has the entries from starts[q] up to, but not including, starts[q + 1]."
            if lists.mean or lists.dtype != torch.float32:
                hint = "If the ordinary case passes, precision is lost: widen the products and the sums."
            rtol = max(torch.finfo(lists.dtype).eps, 1e-5)
            compare("dx", got, expected, atol=2e-5, rtol=rtol, axes=["pixel", "channel"], hint=hint)
            if got.dtype != lists.dtype:
                raise CheckFailed(f"dx should be {lists.dtype}, like dcolumns, and is {got.dtype}.")
            depth = lists.longest + lists.crowd
            if usage.ops > (allowed := 30 * (depth + 10)):
                raise CheckFailed(f"{usage.ops:,} ops ran, and {allowed:,} may. Do not loop over the pixels.")
            if usage.peak_bytes > (allowed := 16 * 8 * lists.pixels * depth * (lists.channels + 2)):
                raise CheckFailed(
                    f"your tensors take {usage.peak_bytes:,} bytes at their peak, and may take {allowed:,}. Do not "
                    f"pair every pixel with every entry. {usage.largest}"
                )
    return "dx is right to within one rounding, with no scatter"


@check
def gather_kernel(kernel: Any, cases: Sequence[Lists], seed: int, *, traffic: bool = False) -> str:
    """With `traffic`, a warp may load 10 sectors for each entry, of which 4 are its 32 channels."""
    for lists in cases:
        inputs, dx = lists.inputs(seed), torch.full((lists.pixels, lists.channels), math.nan)
        with case(str(lists)):
            report = _launch(kernel, inputs, dx, _summed(*inputs))
            allowed = 10 * len(inputs[1]) * math.ceil(lists.channels / 32)
            if traffic and report.global_load_sectors > allowed:
                raise CheckFailed(
                    f"the loads move {report.global_load_sectors:,} sectors, and may move {allowed:,}. The lanes "
                    f"should share an entry, and take neighbouring channels. {_worst(report, 'global_load_sectors')}"
                )
    return "the right dx, with no atomics and each element stored once" + ", and coalesced loads" * traffic


@check
def search_kernel(kernel: Any, layer: Layer, channels: int, seed: int, *, traffic: bool = False) -> str:
    """With `traffic`, a thread may load three numbers for each tap of (2 reach + 3)² outputs."""
    offset, mask, dcolumns = layer.inputs(channels, seed)
    reach, dx = math.ceil(layer.spread), torch.full((layer.H * layer.W, channels), math.nan)
    with case(f"{layer}, {reach=}, {channels=}"):
        report = _launch(kernel, (offset, mask, dcolumns, reach), dx, layer.dx(offset, mask, dcolumns))
        loads, allowed = report.global_load_bytes_requested // dx.nbytes, 3 * 9 * (2 * reach + 3) ** 2
        if traffic and loads > allowed:
            raise CheckFailed(
                f"each element of dx costs {loads:,} loads, and may cost {allowed:,}. Search only the outputs within "
                f"reach, and not the whole image. {_worst(report, 'global_load_bytes_requested')}"
            )
    return f"the right dx with no atomics, for {loads} loads an element"


def _launch(kernel: Any, inputs: Sequence[Any], dx: Tensor, expected: Tensor) -> kb.sim.Report:
    report = kb.sim.launch(kernel, math.ceil(len(dx) / 4), (32, 4), *inputs, dx)
    if report.atomics:
        raise CheckFailed(
            f"the kernel makes {report.atomics:,} atomics, and may make none. {_worst(report, 'atomics')}"
        )
    hint = "Some term is missing or counted twice. Check both ends of each loop."
    nan_hint = "dx starts as NaN. Write every channel of every pixel, even one that nothing landed on."
    compare("dx", dx, expected, atol=1e-3, axes=["pixel", "channel"], hint=hint, nan_hint=nan_hint)
    if report.global_store_bytes_requested > dx.nbytes:
        raise CheckFailed(
            f"the kernel stores {report.global_store_bytes_requested:,} bytes, and dx has {dx.nbytes:,}. Keep the "
            f"sum in a register, and store it once. {_worst(report, 'global_store_bytes_requested')}"
        )
    return report


def _worst(report: kb.sim.Report, counter: str) -> str:
    return f"Most come from\n    {max(report.lines, key=lambda line: getattr(report.lines[line], counter))}"


def _scattered(pixel: Tensor, weight: Tensor, dcolumns: Tensor, size: int) -> Tensor:
    terms = weight.double()[:, :, None] * dcolumns[:, None]
    return terms.new_zeros(size, dcolumns.shape[1]).index_add_(0, pixel[pixel >= 0], terms[pixel >= 0])


def _summed(starts: Tensor, samples: Tensor, weights: Tensor, dcolumns: Tensor) -> Tensor:
    pixel = torch.repeat_interleave(starts.diff())
    return _scattered(pixel[:, None], weights[:, None], dcolumns[samples], len(starts) - 1)
