"""The check of shapes, which every other test runs under, can fail."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp._internal.arrays import take_columns
from tests.shapes import ShapeCheck

SOURCE = """
from typing import NamedTuple

from jaxtyping import Array, Float, Int

type Values = Float[Array, " S"]

class Choice(NamedTuple):
    best: Values
    policy: Int[Array, " S"]

def best(q: Float[Array, "S A"], axis: int = 1, bonus: Values | None = None) -> tuple[Values, int]:
    if q.ndim != 2:
        raise ValueError("q must be a table")
    return q.max(axis), axis

def choose(q: Float[Array, "S A"], axis: int) -> Choice:
    return Choice(q.max(1), q.argmax(axis))
"""
Q = np.zeros((3, 2))


@pytest.fixture
def checked(tmp_path):
    (tmp_path / "module.py").write_text(SOURCE)
    with ShapeCheck(tmp_path) as check:
        yield runpy.run_path(str(tmp_path.resolve() / "module.py")), check.faults


@pytest.mark.parametrize(
    "name, arguments, fault",
    [
        ("best", (Q, 0), 'return[0] is not Float["S"]'),
        ("best", (Q.astype(int),), 'q is not Float["S A"]'),
        ("best", (Q, 1, np.zeros(2)), 'bonus is not Float["S"]'),
        ("choose", (Q, 0), 'Choice: policy is not Int["S"]'),
    ],
)
def test_a_wrong_shape_or_dtype_is_caught(checked, name, arguments, fault):
    module, faults = checked
    module[name](*arguments)
    assert len(faults) == 1 and fault in faults[0]


def test_right_shapes_pass_and_bad_input_gets_the_functions_own_error(checked):
    module, faults = checked
    module["best"](Q, 1, jnp.zeros(3))
    jax.eval_shape(lambda q: module["choose"](q, 1), Q)
    with pytest.raises(ValueError, match="must be a table"):
        module["best"](Q[0])
    assert not faults


def test_the_package_is_checked_while_it_is_traced(shape_check):
    jax.eval_shape(take_columns, Q, np.zeros((1, 1), int))
    assert 'columns is not Int["S K"]' in shape_check.faults.pop()
