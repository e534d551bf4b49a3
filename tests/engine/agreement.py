"""Comparing the engine's arrays."""

import numpy as np


def assert_same_to_rounding(actual, expected):
    """Arrays, or dicts of them. Errors count against an array's largest value, since sums cancel."""
    if not isinstance(expected, dict):
        actual, expected = {"values": actual}, {"values": expected}
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        bound = 1e-5 * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=bound, equal_nan=False, err_msg=name)
