"""Bus engines: Rust, Optimal Replacement of GMC Bus Engines, Econometrica 55 (1987)."""

import numpy as np
from jaxtyping import Array, Float

from jaxdp import MDP
from jaxdp._internal.backends import is_traced, numpy_or_jit, xp
from jaxdp._internal.memory import require_memory

from ._common import real, whole

_ROUNDING = 1e-12


def rust_bus(
    replacement_cost: float = 10.075,
    maintenance_cost: float = 2.293,
    increments: tuple[float, ...] = (0.3919, 0.5953),
    bins: int = 90,
) -> MDP:
    """Each month a bus gets a new engine, or keeps one that costs more the further it has run.

    The state is the mileage since the last replacement, in bins of 5,000 miles. The paper's
    choice probabilities are the policy of `solve_soft` at discount 0.9999 and temperature 1. The
    defaults are its estimates for bus group 4.

    Args:
        replacement_cost: cost of a new engine, the paper's RC.
        maintenance_cost: a month's cost for each bin of mileage, in thousandths: the paper's θ11.
        increments: probabilities that a month adds 0, 1, ... bins. The next number gets the rest.
        bins: the number of mileage bins. The last one holds all higher mileages.

    References:
        Rust (1987), "Optimal replacement of GMC bus engines".

    Examples:
        >>> bus = envs.rust_bus()
        >>> print(bus.rewards[50].round(3))  # keep or replace, at 250,000 miles
        [ -0.115 -10.075]
    """
    bins = whole("bins", bins, 1)
    if not np.iterable(increments):
        raise ValueError(f"increments must be a list of probabilities, not {increments}")
    chances = real("increments", increments, 0, 1, shape=(len(increments),))
    if not is_traced(chances) and chances.sum() > 1 + _ROUNDING:
        raise ValueError(f"increments must sum to at most 1, not {chances.sum():.12g}")
    require_memory((40 + 9 * len(chances)) * bins**2, f"a model with {bins:,} bins", "lower bins")
    mileage = np.arange(bins)
    costs = real("replacement_cost", replacement_cost), real("maintenance_cost", maintenance_cost)
    return MDP.from_factored(
        [np.stack([mileage, np.zeros_like(mileage)], axis=1)],
        [_driving(chances, mileage)],
        _rewards(*costs, mileage),
        start=1.0 * (mileage == 0),
        states={"mileage": bins},
        actions=["keep", "replace"],
    )


@numpy_or_jit
def _driving(chances: Float[Array, " J"], mileage: np.ndarray) -> Float[Array, "S S"]:
    rest = 1 - chances.sum()
    law = xp.append(chances, xp.where((rest < 0) & (rest > -_ROUNDING), 0, rest))
    reached = xp.minimum(mileage[:, None, None] + np.arange(len(law)), len(mileage) - 1)
    return xp.sum(law * (reached == mileage[:, None]), -1)


@numpy_or_jit
def _rewards(
    replacement_cost: Float[Array, ""], maintenance_cost: Float[Array, ""], mileage: np.ndarray
) -> Float[Array, "S 2"]:
    keep = 0.001 * maintenance_cost * mileage
    return -xp.where(np.array([True, False]), keep[:, None], replacement_cost)
