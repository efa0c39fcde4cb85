"""Count perishable stock, and sell from it."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import matmul
from jaxdp._internal.backends import xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.inputs import check_size


def require_room(num_states: int, num_actions: int) -> None:
    require_memory(
        num_states * (30 * num_actions + 400),
        f"a model of {num_states:,} states and {num_actions:,} actions",
        "no kind holds less, so shorten the life or lower the largest order",
    )
    check_size(num_states, num_actions)


def totals(size: int, slots: int) -> Int[Any, " X"]:
    """The units in each stock, which is a flat index over slots that hold 0 to size - 1."""
    return np.indices((size,) * slots, np.int32).sum(0).ravel()


def issue(size: int, slots: int, oldest_first: bool) -> Int[Any, "X K"]:
    """What is left of each stock, freshest slot first, after selling 0, 1, ... or all units."""
    wanted = np.arange(slots * (size - 1) + 1, dtype=np.int32)
    stocks, left = np.arange(size**slots, dtype=np.int32)[:, None], np.zeros((1, 1), np.int32)
    for place in range(slots) if oldest_first else reversed(range(slots)):
        spare = stocks // size**place % size - wanted
        left, wanted = left + spare.clip(0) * size**place, (-spare).clip(0)
    return left


def reaching(size: int, slots: int, demands: int, oldest_first: bool) -> Int[np.ndarray, "N D"]:
    """The demand on the `slots` that outlive today, by the units that do not and the demand."""
    expiring = np.arange(size)[:, None] * oldest_first
    return (np.arange(demands) - expiring).clip(0, slots * (size - 1))


def law_of(outcomes: Int[np.ndarray, "N D"], masses: Float[Array, "J D"]) -> Float[Array, "J N K"]:
    """For each law of d and each n, the law of outcomes[n, d]."""
    return xp.swapaxes(
        matmul(masses, 1.0 * (outcomes[..., None] == np.arange(outcomes.max() + 1))), 0, 1
    )
