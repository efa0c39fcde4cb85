"""Successive approximation, which always converges (Puterman 1994, section 6.5)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import dots, on_cpu
from jaxdp._internal.control import loop
from jaxdp.linear.system import System, Vector


class Sweeps(NamedTuple):
    """The last two iterates. Their difference is the residual of the earlier one."""

    earlier: Vector
    later: Vector
    squared: Float[Array, ""]  # the 2-norm of that residual, squared
    fast: Bool[Array, ""]
    work: Float[Array, ""]


def sweep(system: System, target: Vector, x: Vector, count: Int[Array, ""] | int) -> Vector:
    """Apply x ← target + system.sweep(x) at least so many times."""
    stride = _stride()

    def trip(index: Array, x: Vector) -> Vector:
        return _in_a_row(system, target, x, index * stride, stride)

    return varying.fori_loop(0, (count + stride - 1) // stride, trip, x)


def _stride() -> int:
    """The sweeps between two tests of a loop, during which an accelerator idles.

    On CPU, XLA may fuse two sweeps, and redo the first for every successor that the second reads.
    """
    return 1 if on_cpu() else 4


def _in_a_row(system: System, target: Vector, x: Vector, first: Array | int, count: int) -> Vector:
    for step in range(count):
        following = target + system.sweep(x)
        if system.anchors is not None:
            # With no discount to damp it, a periodic chain would swing for ever.
            following = jnp.where((first + step) % 2 == 0, (x + following) / 2, following)
        x = following
    return x


def sweep_while_fast(
    system: System, target: Vector, goal: Float[Array, ""], count: Int[Array, ""], initial: Array
) -> Sweeps:
    """Sweep `count` times. If that is 1, go on while each halves the residual: nothing beats that.

    `initial` and `goal` are the squared 2-norms of the target and of the residual to reach.
    """

    stride, unit = _stride(), float(system.work)

    def step(state: Sweeps) -> Sweeps:
        if stride == 1:
            earlier, work = sweep(system, target, state.later, count - 1), state.work + count * unit
        else:
            # An inner loop would be one more test for the host to read.
            earlier = _in_a_row(system, target, state.later, 0, stride - 1)
            work = state.work + stride * unit
        later = target + system.sweep(earlier)
        (squared,) = dots((later - earlier,) * 2)
        halves = (count == 1) & (4**stride * squared < state.squared)
        going = (squared > goal) & (halves | (work < (count - 0.5) * unit))
        return Sweeps(earlier, later, squared, going, work)

    first = Sweeps(jnp.zeros_like(target), target, initial, initial > goal, jnp.zeros(()))
    return loop(lambda state: state.fast, step, first)
