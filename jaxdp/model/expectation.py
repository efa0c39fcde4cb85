"""Take in a user's own transition, and probe that its `expect` is an expectation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import unit_roundoff
from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, stop_gradient, to_device, xp
from jaxdp._internal.faults import Fault
from jaxdp._internal.functions import Traced
from jaxdp._internal.origins import is_library_code
from jaxdp._internal.purity import same_trace
from jaxdp.model.inputs import Parts, floats, owned
from jaxdp.model.validation import describe_pair, invalid_if, sum_tolerance, validated
from jaxdp.transitions import Transition
from jaxdp.transitions.base import float_dtype
from jaxdp.transitions.custom import Custom, trace_expect, with_floats
from jaxdp.transitions.program import Program

# The multiplications that probes may take. A traced model is probed again at each point of a sweep.
_BUDGET, _TRACED_BUDGET = 2**26, 2**18
# A prime, so that the neighbours on a grid seldom share a probe.
_FEWEST_PROBES = 17
_NONLINEAR, _NEGATIVE = -1, -2  # beside the codes of `Fault`


def own_transition(transition: Any, rewards: ArrayLike, **options: Any) -> dict[str, Any]:
    """The fields of an MDP."""
    table = floats("rewards", rewards, *jax.tree.leaves(transition))
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"rewards must have shape [S, A], not {table.shape}")
    if not hasattr(transition, "expect") or jax.tree_util.all_leaves([transition]):
        raise TypeError("a transition is a pytree, such as a NamedTuple, with a method `expect`")
    if is_library_code(transition.expect):
        return validated(Parts(owned(transition), table), **options)

    dtype = float_dtype((np.float32(0), table, transition))
    transition = with_floats(owned(transition), dtype)
    traced = trace_expect(transition, len(table), dtype).require_repeatable("`expect`")
    if (shape := traced.shapes.shape) != table.shape:
        raise ValueError(f"`expect` returns shape {shape}, but rewards have shape {table.shape}")
    if isinstance(transition, Transition):
        _forget_stale_traces(transition, traced)
        kept = transition
    else:
        kept = Custom.of(transition, traced, dtype)
    fields = validated(Parts(kept, table), **options)

    flaws = _flaws(fields["transition"], transition, traced)
    terminal = np.False_ if fields["terminal"] is None else fetch(fields["terminal"])[:, None]
    flaws = xp.where(fetch(fields["mask"]) & ~terminal, flaws, 0)
    if is_traced(flaws):
        return fields | {"rounding": invalid_if(flaws.any(), fields["rounding"])}
    if flaws.any():
        first = np.unravel_index(np.argmax(flaws != 0), flaws.shape)
        place = describe_pair(fields["states"], fields["actions"], *first)
        raise ValueError(f"at {place} `expect` {_explain(int(flaws[first]))}")
    return fields


def _explain(flaw: int) -> str:
    if flaw == _NONLINEAR:
        return "is not linear in the values, so it is no expectation"
    return "gives a successor a negative weight" if flaw == _NEGATIVE else str(Fault(flaw))


def _expect(transition: Transition, values: Array) -> Array:
    return transition.expect(values)


def _forget_stale_traces(transition: Transition, traced: Traced) -> None:
    """Solvers call a subclass's own methods, and would keep the globals that those first read."""
    values = jax.ShapeDtypeStruct(transition.shape[:1], traced.jaxpr.in_avals[-1].dtype)
    if not same_trace(jax.make_jaxpr(_expect)(transition, values), traced.jaxpr):
        jax.clear_caches()
        jax.make_jaxpr(_expect)(transition, values)


def _flaws(transition: Transition, own: Any, traced: Traced) -> Int[Any, "S A"]:
    size, dtype = transition.shape[0], traced.jaxpr.in_avals[-1].dtype
    budget = _TRACED_BUDGET if is_traced(transition) else _BUDGET
    count = min(size, max(_FEWEST_PROBES, budget // transition.work))
    # Both signs, and two scales, since a curve looks straight up close.
    factors = np.random.default_rng(0).uniform(-1, 1, (count, 2)) * [1, 1e9]
    flaws = fetch(_probe(*to_device((transition, factors.astype(dtype)))))
    if not traced.risks:
        return flaws
    inputs = to_device((own, np.ones(size, dtype)))
    program = Program.trace(lambda *inputs: traced.marked(*inputs).faults, *inputs)
    faults = fetch(_call(program, inputs))
    return xp.where(faults > 0, faults, flaws)


@numpy_or_jit
def _call(program: Program, inputs: tuple) -> Array:
    return program(*inputs)


@numpy_or_jit
def _probe(transition: Transition, factors: Float[Array, "N 2"]) -> Int[Array, "S A"]:
    """Take the weight of each class of states modulo N, and then of two sums of those classes.

    A negative weight shows unless a larger one of the same row shares its class.
    """
    transition, count = stop_gradient(transition), len(factors)
    classes = jnp.arange(transition.shape[0]) % count

    def probe(number: Int[Array, ""], state: tuple) -> tuple:
        least, gaps = state
        single, which = number < count, number - count
        values = jnp.where(single, classes == number, factors[classes, which])
        expected = transition.expect(values.astype(factors.dtype)).astype(factors.dtype)
        shares = jnp.where(single, factors[number], -1.0 * (jnp.arange(2) == which))
        gaps += shares.astype(factors.dtype)[:, None, None] * expected
        return jnp.where(single, jnp.minimum(least, expected), least), gaps

    zeros = jnp.zeros((2, *transition.shape), factors.dtype)
    least, gaps = lax.fori_loop(0, count + 2, probe, (zeros[0], zeros))
    rounding = 4 * (transition.roundings() + count) * unit_roundoff(factors.dtype)
    tolerance = jnp.maximum(sum_tolerance(factors.dtype), rounding)
    linear = jnp.all(abs(gaps) <= tolerance * abs(factors).max(0)[:, None, None], 0)
    return jnp.where(linear, jnp.where(least < -tolerance, _NEGATIVE, 0), _NONLINEAR)
