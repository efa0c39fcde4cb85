"""Risk measures. Each maps one row's outcomes and their chances to a number."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxdp._internal import varying
from jaxdp._internal.arrays import extremes, fused_reduce, pytree, row_sum, static
from jaxdp._internal.backends import to_device, xp
from jaxdp.model import inputs
from jaxdp.model.entries import Entries

type Row = Float[Array, " K"]
type Rules = Iterator[tuple[Any, str]]

# Up to this many outcomes, comparing all pairs of them is quicker than XLA's sort.
_FEW_OUTCOMES = 256
# Below this size, ten terms of a series are exact where a difference would cancel.
_SMALL = 1 / 16


class Measure:
    """The measures that need no probing."""

    def rules(self) -> Rules:
        """What its numbers must satisfy, and the words for it."""
        yield from ()


@pytree
class Entropic(Measure):
    """log E[exp(theta V)] / theta. A negative theta is averse to risk, and 0 is the expectation.

    References:
        Howard and Matheson (1972), "Risk-sensitive Markov decision processes".

    Examples:
        >>> values, chances = jnp.array([1.0, 4.0]), jnp.array([0.25, 0.75])
        >>> print(f"{jaxdp.risk.Entropic(-1.0)(values, chances):.3f}")  # where the mean is 3.25
        2.247
    """

    theta: ArrayLike

    def __call__(self, values: Row, probabilities: Row) -> Float[Array, ""]:
        return _exponential_mean(jnp.asarray(self.theta, values.dtype), values, probabilities)

    def by_expectation(
        self, values: Float[Array, " S"], expect: Callable[[Array], Float[Array, " N"]]
    ) -> tuple[Float[Array, " N"], Bool[Array, ""]]:
        """Every row's measure from one product, and whether no power may have underflowed."""
        theta = jnp.asarray(self.theta, values.dtype)
        low, high = extremes(lax.stop_gradient(values))
        base, span = jnp.where(theta > 0, high, low), abs(theta) * (high - low)
        sound = span < -0.75 * np.log(np.finfo(values.dtype).tiny)
        # Either form then magnifies the product's rounding by under 1.5 times the values' range.
        narrow, exponents = span < 0.75, jnp.where(sound, theta * (values - base), 0)
        powers = jnp.exp(exponents)
        mean = expect(jnp.where(narrow, (values - base) * _exprel(exponents, powers), powers))
        excess = jnp.where(narrow, theta * mean, 0)
        # A pair that is not in use may have an empty row.
        direct = jnp.log(_or_one(mean, narrow | (mean == 0))) / _or_one(theta, narrow)
        return base + jnp.where(narrow, mean * _log1p_ratio(excess), direct), sound

    def rules(self) -> Rules:
        """For the solvers to check."""
        yield xp.isfinite(self.theta), "theta must be finite"


@pytree
class CVaR(Measure):
    """The mean of the worst share `level` of the outcomes. 1 is the expectation.

    References:
        Ruszczyński (2010), "Risk-averse dynamic programming for Markov decision processes".

    Examples:
        >>> values, chances = jnp.array([1.0, 4.0]), jnp.array([0.25, 0.75])
        >>> print(jaxdp.risk.CVaR(0.5)(values, chances))  # where the mean is 3.25
        2.5
    """

    level: Any

    def __call__(self, values: Row, probabilities: Row) -> Float[Array, ""]:
        level = jnp.asarray(self.level, values.dtype)
        return _lowest(values, probabilities / level, jnp.ones_like(level))

    def rules(self) -> Rules:
        """For the solvers to check."""
        yield (self.level > 0) & (self.level <= 1), "level must lie in (0, 1]"


@pytree
class PowerMean(Measure):
    """E[V^exponent]^(1 / exponent), for positive rewards: Epstein-Zin preferences.

    The exponent 0 gives the geometric mean. It takes each pair's mean reward.

    References:
        Epstein and Zin (1989), "Substitution, risk aversion, and the temporal behavior of
        consumption and asset returns".

    Examples:
        >>> values, chances = jnp.array([1.0, 4.0]), jnp.array([0.25, 0.75])
        >>> print(f"{jaxdp.risk.PowerMean(-1.0)(values, chances):.3f}")  # the harmonic mean
        2.286
    """

    exponent: ArrayLike

    def __call__(self, values: Row, probabilities: Row) -> Float[Array, ""]:
        exponent, possible = jnp.asarray(self.exponent, values.dtype), probabilities > 0
        top = lax.stop_gradient(-_least(-values, possible))
        positive = (values > 0) & (top > 0)
        logs = jnp.log(jnp.where(positive, values, 1) / jnp.where(positive, top, 1))
        # An outcome of 0 takes its chance out of the mean, or makes the mean 0.
        lost, kept = (row_sum(jnp.where(x, probabilities, 0)) for x in (~positive, positive))
        void = (kept == 0) | (lost > 0) & (exponent <= 0)
        kept = jnp.where(void | (lost == 0), 1, kept)
        chances = jnp.where(positive | void, probabilities / kept, 0)
        log = _exponential_mean(exponent, logs, chances)
        log += jnp.log(kept) / jnp.where(kept == 1, 1, exponent)
        return jnp.where(void, 0, top * jnp.exp(log))

    def rules(self) -> Rules:
        """For the solvers to check."""
        yield xp.isfinite(self.exponent), "exponent must be finite"


@pytree
class L1(Measure):
    """Nature may move each row of probabilities by `radius` in L1 distance, afresh at each step.

    It works against the policy, or if `optimistic` for it. It may move probability to any state,
    or with `within_support` only among the row's own successors.

    References:
        Iyengar (2005), "Robust dynamic programming".

    Examples:
        >>> result = jaxdp.solve(envs.forest_management(), 0.9, risk=jaxdp.risk.L1(0.2))
        >>> print(result.values.round(3))
        [20.736 23.616 27.616]
    """

    radius: Any
    _: KW_ONLY
    optimistic: bool = static(default=False)
    within_support: bool = static(default=False)

    def __call__(self, values: Row, probabilities: Row) -> Float[Array, ""]:
        sign, radius = -1 if self.optimistic else 1, jnp.asarray(self.radius, values.dtype)
        values, moved = sign * values, jnp.where(radius < 2, radius / 2, 1)
        allowed = (probabilities > 0) | (not self.within_support)
        worst = allowed & (values == _least(lax.stop_gradient(values), allowed))
        # Among equal outcomes, those that can happen anyway come first.
        shares = worst * lax.stop_gradient(probabilities + jnp.finfo(values.dtype).eps ** 2)
        lowest = row_sum(shares * values) / row_sum(shares)
        return sign * (moved * lowest + _lowest(values, probabilities, 1 - moved))

    def rules(self) -> Rules:
        """For the solvers to check."""
        yield self.radius >= 0, "radius must be at least 0"


@jax.tree_util.register_pytree_node_class
class Intervals(Measure):
    """Nature may pick each probability between two limits, afresh at each step.

    It works against the policy, or if `optimistic` for it. The limits are arrays [S, A, S'] or, as
    for `MDP.from_sparse`, matrices (S * A, S). Without any, they are those of a model's table.

    References:
        Givan, Leach and Dean (2000), "Bounded-parameter Markov decision processes".

    Examples:
        >>> coin = np.full((2, 1, 2), 0.5)
        >>> mdp = jaxdp.MDP.from_dense(coin, [[0.0], [1.0]])
        >>> limits = jaxdp.risk.Intervals(coin - 0.1, coin + 0.1)
        >>> print(jaxdp.solve_finite(mdp, 2, risk=limits).values[0].round(3))
        [0.4 1.4]
    """

    def __init__(self, low: Any = None, high: Any = None, *, optimistic: bool = False) -> None:
        if (low is None) != (high is None):
            raise TypeError("give both limits, or neither for those of a model from a table")
        self.limits = None if low is None else to_device(_limits(low, high))
        self.optimistic = optimistic

    def __call__(self, values: Row, limits: tuple[Row, Row]) -> Float[Array, ""]:
        (low, high), sign = limits, -1 if self.optimistic else 1
        spare = 1 - row_sum(low)
        return row_sum(low * values) + sign * _lowest(sign * values, high - low, spare)

    def __repr__(self) -> str:
        return f"Intervals(..., optimistic={self.optimistic})"

    def tree_flatten(self) -> tuple[tuple, bool]:
        """For JAX."""
        return (self.limits,), self.optimistic

    @classmethod
    def tree_unflatten(cls, optimistic: bool, children: tuple) -> Intervals:
        """For JAX."""
        measure = cls(optimistic=optimistic)
        (measure.limits,) = children
        return measure


def _limits(low: Any, high: Any) -> Entries:
    if not (inputs.is_sparse(low) or inputs.is_sparse(high)):
        low, high = inputs.floats("low", low), inputs.floats("high", high)
        if not (low.shape == high.shape and low.ndim == 3 and len(low) == low.shape[2]):
            raise ValueError(
                f"limits must have one shape [S, A, S'], not {low.shape}, {high.shape}"
            )
        return Entries(inputs.owned(tuple(x.reshape(-1, len(x)) for x in (low, high))))
    (low, *first), (high, *second) = inputs.entries_of(low), inputs.entries_of(high)
    rows, successors = map(np.concatenate, zip(first, second, strict=True))
    if min(rows.min(initial=0), successors.min(initial=0)) < 0:
        raise ValueError("the limits have a negative row or column")
    both = xp.concatenate([low, 0 * high]), xp.concatenate([0 * low, high])
    return Entries.listed(int(rows.max(initial=0)) + 1, rows, successors, both)


def _least(values: Row, among: Any) -> Float[Array, ""]:
    """It has no derivative."""
    fixed = lax.stop_gradient(jnp.where(among, values, np.inf))
    return fused_reduce((jnp.minimum, fixed, np.inf))[0]


def _lowest(values: Row, caps: Row, mass: Float[Array, ""]) -> Float[Array, ""]:
    """The least Σ w · values over weights that sum to `mass`, each from 0 to its cap."""
    x, room, needed = lax.stop_gradient((values, caps, mass))
    if len(x) <= _FEW_OUTCOMES:

        def add(j: Array, up_to: Row) -> Row:
            return up_to + jnp.where(x[j] <= x, room[j], 0)

        up_to = varying.fori_loop(0, len(x), add, jnp.zeros_like(x), unroll=32)
    else:
        x, room = x[order := jnp.argsort(x)], room[order]
        up_to = jnp.cumsum(room)
    # Rounding may leave the caps short of the mass, and limits that meet leave no room at all.
    highest = -_least(-x, room > 0)
    quantile = jnp.minimum(_least(x, (up_to >= needed) & (room > 0)), highest)
    below, tied = (jnp.where(at, caps, 0) for at in (values < quantile, values == quantile))
    level = row_sum(tied)
    last = row_sum(tied * values) / jnp.where(level > 0, level, 1)
    return row_sum(below * values) + (mass - row_sum(below)) * last


def _exponential_mean(theta: Float[Array, ""], values: Row, chances: Row) -> Float[Array, ""]:
    """Exponents are measured from the row's highest, and small ones do not pass through 1 + x."""
    sign, possible = jnp.where(theta > 0, -1, 1), chances > 0
    base = sign * _least(sign * values, possible)
    gaps = values - base
    # An outcome that can't happen still has a derivative in its chance.
    exponents = jnp.where(possible | (theta * gaps < 30), theta * gaps, 30)
    powers = jnp.exp(exponents)
    mean = row_sum(chances * gaps * _exprel(exponents, powers))
    excess = theta * mean  # E[exp] - 1
    far = excess < -0.5
    direct = jnp.log(row_sum(chances * powers)) / _or_one(theta, ~far)
    return base + jnp.where(far, direct, mean * _log1p_ratio(_or_one(excess, far)))


def _exprel(x: Array, power: Array) -> Array:
    """(exp(x) - 1) / x, given exp(x)."""
    small = abs(x) < _SMALL
    series = _series(jnp.where(small, x, 0), [1 / math.factorial(n) for n in range(1, 11)])
    return jnp.where(small, series, (power - 1) / _or_one(x, small))


def _log1p_ratio(x: Array) -> Array:
    """log(1 + x) / x."""
    small = abs(x) < _SMALL / 4
    series = _series(jnp.where(small, -x, 0), [1 / n for n in range(1, 11)])
    return jnp.where(small, series, jnp.log1p(_or_one(x, small)) / _or_one(x, small))


def _series(x: Array, coefficients: list[float]) -> Array:
    total: Any = 0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _or_one(x: Array, unused: Array) -> Array:
    return jnp.where(unused, 1, x)
