"""Optimal savings: Sargent and Stachurski, QuantEcon's lectures on JAX, "Optimal Savings I"."""

import jax
import numpy as np
from jaxtyping import Array, Float
lazy from scipy import special

from jaxdp import MDP
from jaxdp._internal.backends import numpy_or_jit, on_host, xp
from jaxdp._internal.memory import require_memory

from ._common import real, whole


def optimal_savings(
    wealth_points: int = 150,
    income_points: int = 100,
    gross_return: float = 1.01,
    risk_aversion: float = 2,
    *,
    wealth_range: tuple[float, float] = (0.01, 5),
    persistence: float = 0.9,
    volatility: float = 0.1,
) -> MDP:
    """A household with a random income chooses its next wealth, and consumes the rest.

    States and actions are indices into even grids of wealth and log income. Log income is an
    autoregression, made finite by Tauchen's method over three standard deviations each way.
    Consumption c must be positive, and earns c^(1 - risk_aversion) / (1 - risk_aversion), or
    log c at a risk aversion of 1. The lecture's discount is 0.98.

    Args:
        wealth_points: points in the grid of wealth.
        income_points: points in the grid of income.
        gross_return: what one unit of wealth grows to in a period.
        risk_aversion: the coefficient of relative risk aversion.
        wealth_range: the least and the most wealth.
        persistence: the autocorrelation of log income.
        volatility: the standard deviation of its shocks.

    References:
        Sargent and Stachurski, "Optimal Savings I", in QuantEcon's lectures on JAX.

    Examples:
        >>> household = envs.optimal_savings(wealth_points=20, income_points=5)
        >>> household.state_shape, household.num_actions
        ((20, 5), 20)
    """
    sizes = whole("wealth_points", wealth_points, 2), whole("income_points", income_points, 2)
    require_memory(
        80 * sizes[0] ** 2 * sizes[1] + 80 * sizes[1] ** 2,
        f"a model with {sizes[0]:,} by {sizes[1]:,} states",
        "use fewer points",
    )
    scores, chain = _tauchen(
        np.linspace(-3, 3, sizes[1]), real("persistence", persistence, -0.999999, 0.999999)
    )
    rewards = _utility(
        np.linspace(0, 1, sizes[0]),
        real("wealth_range", wealth_range, shape=(2,)),
        scores * real("volatility", volatility, 0),
        real("gross_return", gross_return, 0),
        real("risk_aversion", risk_aversion, 0),
    )
    return MDP.from_factored(
        (np.arange(sizes[0]), np.arange(sizes[1])[:, None]),
        (None, chain),
        rewards,
        states={"wealth": sizes[0], "income": sizes[1]},
        actions={"next_wealth": sizes[0]},
    )


@numpy_or_jit
def _tauchen(
    grid: Float[Array, " Y"], persistence: Float[Array, ""]
) -> tuple[Float[Array, " Y"], Float[Array, "Y Y"]]:
    """The points and the chain of an autoregression whose shocks have variance 1."""
    normal_cdf = special.ndtr if on_host(persistence) else jax.scipy.special.ndtr
    points = grid / xp.sqrt(1 - persistence**2)
    below = normal_cdf((points[1:] + points[:-1]) / 2 - persistence * points[:, None])
    chain = xp.diff(below, prepend=0, append=1)
    return points, xp.where(chain < 0, 0, chain)


@numpy_or_jit
def _utility(
    grid: Float[Array, " W"],
    wealth_range: Float[Array, "2"],
    log_income: Float[Array, " Y"],
    gross_return: Float[Array, ""],
    risk_aversion: Float[Array, ""],
) -> Float[Array, "W Y W"]:
    wealth = wealth_range[0] + (wealth_range[1] - wealth_range[0]) * grid
    consumption = (gross_return * wealth[:, None] + xp.exp(log_income))[..., None] - wealth
    # The power and its derivative must be finite even where the action is forbidden.
    logs = xp.log(xp.where(consumption <= 0, 1, consumption))
    power = xp.where(risk_aversion == 1, 1, 1 - risk_aversion)
    utility = xp.where(risk_aversion == 1, logs, xp.exp(power * logs) / power)
    return xp.where(consumption <= 0, -np.inf, utility)
