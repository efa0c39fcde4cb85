"""A process in continuous time, as the chain of its jumps and the times between them."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdp._internal.arrays import sum_by, take
from jaxdp._internal.backends import is_traced, stop_gradient, xp
from jaxdp.model import inputs
from jaxdp.model.timing import Timing


def jump_chain(rates: Any, reward_rates: Any, options: Any) -> tuple[inputs.Parts, Timing]:
    if taken := [x for x in ("termination", "durations") if options.get(x) is not None]:
        raise TypeError(f"from_rates takes no {taken[0]}; give a rate of moving to another state")
    flags = options.get("mask"), options.get("terminal")
    if not inputs.is_sparse(rates):
        rates, paid = inputs.dense(rates, reward_rates)[:2]
        if paid.ndim == 3:
            raise ValueError(f"reward_rates must have shape {paid.shape[:2]}, not {paid.shape}")
        own = np.eye(len(paid), dtype=bool)[:, None]
        moving = xp.where(own, 0, rates.dense())
        used = inputs.in_use(paid, *flags)
        exits, idle = _exit_rates(moving.sum(-1), xp.any(moving < 0, -1), used)
        chances = xp.where(own & idle[..., None], 1, moving / exits[..., None])
        parts = inputs.dense(chances, paid / exits)._replace(merged=len(paid))
        return parts, Timing(durations=1 / exits, exponential=True)

    weights, rows, successors = inputs.entries_of(rates)
    paid = inputs.floats("reward_rates", reward_rates, weights)
    inputs.check_entries(rates, rows, successors, paid)
    moves = successors != rows // paid.shape[1]
    weights, rows, successors = weights[moves], rows[moves], successors[moves]
    totals = (sum_by(x, rows, paid.size) for x in (weights, xp.minimum(weights, 0)))
    exits, idle = _exit_rates(next(totals), next(totals) < 0, inputs.in_use(paid, *flags).ravel())
    pairs = np.arange(paid.size) if is_traced(idle) else np.flatnonzero(idle)
    entries = (
        xp.concatenate([weights / take(exits, rows), take(idle, pairs).astype(weights.dtype)]),
        (np.append(rows, pairs), np.append(successors, pairs // paid.shape[1])),
    )
    exits = exits.reshape(paid.shape)
    parts = inputs.sparse(entries, paid / exits, *flags)
    return parts, Timing(durations=1 / exits, exponential=True)


def _exit_rates(
    totals: Float[Any, "..."], negative: Any, used: Any
) -> tuple[Float[Any, "..."], Any]:
    """Also which pairs have none. They jump to their own state, at the lowest rate of the others.

    Rates that are not sound are divided by 1, which leaves them for validation to name.
    """
    usable = (totals > 0) & (totals < np.inf) & ~negative
    lowest = stop_gradient(xp.where(usable & used, totals, np.inf).min())
    idle = (totals == 0) & ~negative
    return xp.where(usable, totals, xp.where(idle & (lowest < np.inf), lowest, 1)), idle
