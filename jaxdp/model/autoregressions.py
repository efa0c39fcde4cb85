"""Finite chains for the process x' = mean + rho · (x - mean) + sigma · N(0, 1)."""

import operator
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
lazy from scipy import special

from jaxdp._internal.backends import is_traced, on_host, xp
from jaxdp.model.axes import Markov
from jaxdp.model.inputs import numbers

# With more, a binomial coefficient overflows.
_MOST_POINTS = 1000


def tauchen(
    n: int, rho: ArrayLike, sigma: ArrayLike, *, mean: ArrayLike = 0, width: ArrayLike = 3
) -> Markov:
    """Tauchen's (1986) chain: each next value is rounded to the nearest of n even points.

    Args:
        rho: the autocorrelation.
        sigma: the standard deviation of the shock.
        width: how many standard deviations of x the points span each way.

    References:
        Tauchen (1986), "Finite state Markov-chain approximations to univariate and vector
        autoregressions".

    Examples:
        >>> shock = jaxdp.tauchen(3, rho=0.5, sigma=0.1, width=1)
        >>> print(shock.values.round(3), shock.matrix[0].round(3))
        [-0.115  0.     0.115] [0.5   0.376 0.124]
    """
    n, rho, sigma, mean = _read(n, rho, sigma, mean)
    scores = np.linspace(-1, 1, n) * _number("width", width, 0, np.inf) / xp.sqrt(1 - rho**2)
    edges = (scores[1:] + scores[:-1]) / 2 - rho * scores[:, None]
    normal = special.ndtr if on_host(edges) else jax.scipy.special.ndtr
    # Each tail comes from its own side, so that tiny chances keep their digits.
    below, above = (
        xp.diff(normal(edges), prepend=0, append=1),
        -xp.diff(normal(-edges), prepend=1, append=0),
    )
    return Markov(mean + sigma * scores, xp.where(scores > rho * scores[:, None], above, below))


def rouwenhorst(n: int, rho: ArrayLike, sigma: ArrayLike, *, mean: ArrayLike = 0) -> Markov:
    """Rouwenhorst's (1995) chain, whose mean, variance and autocorrelation are exact.

    It suits a `rho` near 1, where Tauchen's sticks. The arguments are as in `tauchen`.

    References:
        Rouwenhorst (1995), "Asset pricing implications of equilibrium business cycle models".

    Examples:
        >>> shock = jaxdp.rouwenhorst(3, rho=0.9, sigma=0.1)
        >>> print(shock.values.round(3), shock.matrix[0].round(4))
        [-0.324  0.     0.324] [0.9025 0.095  0.0025]
    """
    n, rho, sigma, mean = _read(n, rho, sigma, mean)
    # The state counts which of n - 1 coins show heads, and each coin stays as it is or turns.
    stay, turn = (1 + rho) / 2, (1 - rho) / 2
    coins, heads = np.arange(n)[:, None], np.arange(n)
    ways, tails = special.comb(coins, heads), (coins - heads).clip(0)
    kept, turned = ways * stay**heads * turn**tails, ways * turn**heads * stay**tails
    if on_host(kept):
        matrix = np.array([np.convolve(x, y)[:n] for x, y in zip(kept, turned[::-1], strict=True)])
    else:
        matrix = jax.vmap(lambda x, y: xp.convolve(x, y, precision="highest")[:n])(
            kept, turned[::-1]
        )
    spread = sigma * xp.sqrt((n - 1) / (1 - rho**2))
    return Markov(mean + spread * np.linspace(-1, 1, n), matrix)


def _read(n: int, rho: ArrayLike, sigma: ArrayLike, mean: ArrayLike) -> tuple[Any, ...]:
    if not 2 <= (n := operator.index(n)) <= _MOST_POINTS:
        raise ValueError(f"n must be from 2 to {_MOST_POINTS:,}, not {n}")
    rho, mean = _number("rho", rho, -1, 1), _number("mean", mean, -np.inf, np.inf)
    return n, rho, _number("sigma", sigma, 0, np.inf, or_low=True), mean


def _number(name: str, value: Any, low: float, high: float, or_low: bool = False) -> Float[Any, ""]:
    """One that is traced and out of range becomes NaN, which makes the model invalid."""
    number = numbers(name, value).astype(float)
    if number.ndim:
        raise ValueError(f"{name} must be one number; use jax.vmap or jaxdp.sweep for several")
    allowed = ((number > low) | or_low & (number == low)) & (number < high)
    if is_traced(number):
        return number + xp.where(allowed, 0, np.nan)
    if not allowed:
        raise ValueError(f"{name} must lie between {low:g} and {high:g}, not {value}")
    return np.asarray(number)
