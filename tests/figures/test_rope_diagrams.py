"""The dials say which angles training has met."""

import math

from kernelbook.figures import diagrams


def test_a_hand_is_red_only_off_its_arc():
    figure = diagrams.dials([20.0, 0.5, 1.5, math.tau + 0.5], [10.0, 1.0, 1.0, 1.0], [1.0] * 16, 3, 8)
    first, second, third, fourth = (hand.get_color() for hand in figure.axes[0].lines)
    assert first == second == fourth != third
