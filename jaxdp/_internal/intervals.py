"""Interval arithmetic on the integers of a trace, in Python's own unbounded integers."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp._internal.backends import is_traced

# The least and greatest entry of an array, or None if they are unknown or it holds no integers.
type Interval = tuple[int, int] | None

# Primitives that only move the entries of their operands.
REARRANGING = frozenset(
    """
    broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack tile transpose
    unstack
    """.split()  # noqa: SIM905
)
_MONOTONE: frozendict[str, Callable[..., int]] = frozendict(
    add=operator.add,
    sub=operator.sub,
    mul=operator.mul,
    neg=operator.neg,
    max=max,
    min=min,
    lt=operator.lt,
    le=operator.le,
    gt=operator.gt,
    ge=operator.ge,
    clamp=lambda low, x, high: min(max(low, x), high),
    sign=lambda x: (x > 0) - (x < 0),
    shift_left=lambda x, bits: x << min(max(bits, 0), 64),
    shift_right_arithmetic=lambda x, bits: x >> max(bits, 0),
)


def is_integer(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.integer) or dtype == np.bool_


def interval_of(value: Any) -> Interval:
    if is_traced(value) or not is_integer(jnp.result_type(value)) or not np.size(value):
        return None
    array = np.asarray(value)
    return int(array.min()), int(array.max())


def limits(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


def within(interval: Interval, low: int, high: int) -> bool:
    return interval is not None and low <= interval[0] and interval[1] <= high


def union(intervals: Sequence[Any]) -> Interval:
    return None if None in intervals else (min(map(min, intervals)), max(map(max, intervals)))


def power(base: Interval, exponent: Interval) -> Interval:
    if base is None or exponent is None:
        return None
    top = max(1, *map(abs, base)) ** min(max(exponent[1], 0), 64)
    return 0 if base[0] >= 0 else -top, top


def quotient(dividend: Interval, divisor: Interval) -> Interval:
    if dividend is None or divisor is None:
        return None
    if divisor[0] > 0:
        return _at_corners(operator.floordiv, [dividend, divisor])
    top = max(2, *map(abs, dividend))
    return -top, top


def remainder(_: Interval, divisor: Interval) -> Interval:
    return None if divisor is None else (min(divisor[0] + 1, 0), max(divisor[1] - 1, 0))


def result_of(equation: Any, operands: list[Any]) -> Interval:
    """The interval of an equation's results, if nothing overflowed."""
    name, params = equation.primitive.name, equation.params
    if name == "iota":
        return 0, params["shape"][params["dimension"]] - 1
    if name in ("argmax", "argmin"):
        return 0, equation.invars[0].aval.shape[params["axes"][0]] - 1
    if name == "select_n":
        first, last = operands[0] or (0, len(operands))
        return union(operands[1:][max(first, 0) : last + 1] or [None])
    if name in ("dynamic_slice", "gather"):
        return operands[0] if params.get("fill_value") is None else None
    if None in operands:
        return None
    if name in _MONOTONE:
        return _at_corners(_MONOTONE[name], operands)
    if name in REARRANGING or name in ("reduce_max", "reduce_min", "stop_gradient"):
        return union(operands)
    match name:
        case "convert_element_type":
            return (0, 1) if params["new_dtype"] == np.bool_ else operands[0]
        case "abs":
            return 0, max(map(abs, operands[0]))
        case "integer_pow":
            return power(operands[0], (params["y"], params["y"]))
        case "reduce_sum":
            count = math.prod(equation.invars[0].aval.shape[axis] for axis in params["axes"])
            return count * operands[0][0], count * operands[0][1]
        case "and" | "or" | "xor" | "not":
            top = 1 << max(abs(end) for ends in operands for end in ends).bit_length()
            return 0 if name != "not" and min(map(min, operands)) >= 0 else -top, top - 1
    return None


def _at_corners(function: Callable[..., int], operands: Sequence[Any]) -> Interval:
    results = [int(function(*corner)) for corner in itertools.product(*operands)]
    return min(results), max(results)
