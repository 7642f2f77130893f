"""Curves on logarithmic axes."""

import pytest

from kernelbook.figures import curves


@pytest.mark.parametrize(
    ("ends", "labels"),
    [((2e-4, 2e-3), {"0.0002", "0.0005", "0.001"}), ((1, 1e4), {"1", "10,000"}), ((1e-8, 1), {"10⁻⁸", "10⁰"})],
)
def test_an_axis_has_several_readable_ticks_whatever_its_range(ends, labels):
    (axes,) = curves({"a": (ends, ends)}, "x", "y").axes
    assert labels <= {label.get_text() for label in axes.get_yticklabels()}
