"""Put a risk measure in the place of a model's expectation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import unit_roundoff
from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, stop_gradient, xp
from jaxdp._internal.compilation import transforming
from jaxdp.model import MDP
from jaxdp.model.entries import Entries
from jaxdp.model.folding import refuse_timing
from jaxdp.model.generation import pays_its_mean
from jaxdp.model.rounding import Rounding, sum_error
from jaxdp.model.stages import Paths
from jaxdp.model.validation import describe_pair, sum_tolerance
from jaxdp.operators.measures import L1, Intervals, Measure, PowerMean
from jaxdp.operators.own_measures import probed
from jaxdp.transitions.risky import ENDED, Risky
from jaxdp.transitions.table import Table, every_successor, require_room

_MEANS = "to measure only the successors' values, pass mdp.replace(rewards=mdp.rewards)"


def with_risk(mdp: MDP, risk: Any) -> MDP:
    """The model as solvers read it. What is traced and breaks a rule makes it invalid."""
    if mdp.batch_shape:
        return jax.vmap(with_risk, (0, None))(mdp, risk)
    refuse_timing(mdp, "risk")
    # Inside a caller's `jit`, what is concrete stays so, and errors can name the place.
    if transforming() and isinstance(risk, Measure) and not is_traced(mdp, risk):
        with jax.core.eval_context():
            return with_risk(mdp, risk)
    mdp, faults = mdp.stored(), []
    used = mdp.mask if mdp.terminal is None else mdp.mask & ~mdp.terminal[:, None]

    def require(sound: Any, words: str) -> None:
        """Of each pair in use, or of the whole."""
        broken = ~fetch(xp.asarray(sound))
        broken = broken.reshape(used.shape) & fetch(used) if broken.ndim else broken
        if is_traced(broken):
            faults.append(broken.any())
        elif broken.any():
            at = np.unravel_index(broken.argmax(), broken.shape)
            place = (
                f", unlike {describe_pair(mdp.states, mdp.actions, *at)}"
                if at and mdp.states
                else ""
            )
            raise ValueError(f"{name_of(risk)}: {words}{place}")

    measure = _checked(risk, mdp, require) if isinstance(risk, Measure) else None
    table = _table_of_limits(mdp, risk, require) if isinstance(risk, Intervals) else _table(mdp)
    bonuses, largest = None, 0.0
    if isinstance(risk, PowerMean):
        require(mdp.rewards > 0, "rewards must be positive")
    elif not pays_its_mean(mdp.outcomes):
        table, bonuses = _with_rewards(mdp, table, risk, require)
    reach = isinstance(risk, L1) and not risk.within_support and (1 if risk.optimistic else -1)
    if bonuses is not None:
        largest = abs(stop_gradient(bonuses)).max()
        if reach:
            words = "outside the support, no reward is known for a new successor, so rewards must"
            require(
                largest == 0, f"{words} not depend on it; pass within_support=True, or {_MEANS}"
            )
            bonuses = None

    if measure is None:
        spread = abs(stop_gradient(fetch(mdp.rewards))).max() + largest
        spread = xp.where(spread > 0, spread, 1)
        measure = probed(risk, table.successors.shape[-1], spread, mdp.dtype, require)

    # A change in the chances counts in proportion to the spread of the values, which is up to twice
    # the largest, and by less than half as much again in a logarithm.
    width = table.successors.shape[-1] * (table.successors.ndim > 1 or isinstance(risk, Intervals))
    rows, paid, cancelled = mdp.rounding
    rows = 3 * (jnp.maximum(rows, sum_error(width, mdp.dtype)) + 32 * unit_roundoff(mdp.dtype))
    paid = paid if bonuses is None else paid + rows
    rows = jnp.where(jnp.any(jnp.array(faults)), np.nan, rows)
    transition = Risky(measure, table, bonuses, None, mdp.transition.shape, int(reach), mdp.absent)
    rounding = Rounding(rows, paid, cancelled + largest)
    can_end = mdp.can_end or isinstance(risk, PowerMean)  # so that no solver centres the values
    return MDP(transition, mdp.rewards, mdp.mask, mdp.terminal, rounding, can_end)


def name_of(risk: Any) -> str:
    return getattr(risk, "__name__", type(risk).__name__)


def _checked(risk: Any, mdp: MDP, require: Callable[..., None]) -> Any:
    if isinstance(risk, Intervals):
        return Intervals(optimistic=risk.optimistic)
    if any(map(np.ndim, jax.tree.leaves(risk))) or len(jax.tree.leaves(risk)) != 1:
        raise ValueError(
            f"{type(risk).__name__} takes one number; use jax.vmap or sweep for several"
        )
    for sound, words in risk.rules():
        require(sound, words)
    return jax.tree.map(lambda x: xp.asarray(x, mdp.dtype), risk)


def _table(mdp: MDP) -> Table:
    table = mdp.transition.rows_at_one_width()
    return table if mdp.termination is None else _with_ending(table.by_pair(), mdp.termination)


@numpy_or_jit
def _with_ending(table: Table, termination: Float[Array, "S A"]) -> Table:
    ending = termination.reshape(-1, 1)
    successors = jnp.broadcast_to(table.successors, (len(ending), table.successors.shape[-1]))
    chances = jax.tree.map(lambda x: jnp.hstack([x, ending]), table.probabilities)
    # Where play can't end, the ending is not among the outcomes.
    last = jnp.where(ending > 0, ENDED, 0).astype(np.int32)
    return Table(chances, jnp.hstack([successors, last]))


def _table_of_limits(mdp: MDP, risk: Intervals, require: Callable[..., None]) -> Table:
    limits: Entries | None = mdp.limits if risk.limits is None else risk.limits
    if limits is None:
        raise ValueError("Intervals needs `low` and `high`, or a table with those columns")
    (size, actions), (count, width) = mdp.transition.shape, limits.values[0].shape
    dense = limits.successors is None
    if count > size * actions or (dense and (count, width) != (size * actions, size)):
        raise ValueError(f"the limits do not fit a model of {size} states and {actions} actions")

    def padded(x: Array) -> Array:
        return x if count == size * actions else jnp.pad(x, ((0, size * actions - count), (0, 0)))

    successors = every_successor(size) if limits.successors is None else padded(limits.successors)
    require(successors.max() < size, f"the limits must be on the model's {size} states")
    chances: Any = tuple(padded(x.astype(mdp.dtype)) for x in limits.values)
    table = Table(chances, jnp.where(successors < ENDED, 0, successors))
    if mdp.termination is not None and not limits.has_endings:
        table = _with_ending(table, mdp.termination)
    table, ordered, roomy = _cleaned(table)
    require(ordered, "limits must satisfy 0 ≤ low ≤ high ≤ 1")
    require(roomy, "a pair's low limits must sum to at most 1, and its high ones to at least 1")
    return table


@numpy_or_jit
def _cleaned(table: Table) -> tuple[Table, Bool[Array, " SA"], Bool[Array, " SA"]]:
    low, high = table.probabilities
    margin = sum_tolerance(low.dtype)
    ordered = jnp.all((low >= 0) & (low <= high) & (high <= 1 + margin), 1)
    least, most = lax.stop_gradient((low.sum(1), high.sum(1)))
    roomy = (least <= 1 + margin) & (most >= 1 - margin)
    sound, scale = (ordered & roomy)[:, None], jnp.clip(1, least, most)[:, None]
    chances: Any = tuple(jnp.where(sound, x, 0) / jnp.where(sound, scale, 1) for x in (low, high))
    return table._replace(probabilities=chances), ordered, roomy


def _with_rewards(
    mdp: MDP, table: Table, risk: Any, require: Callable[..., None]
) -> tuple[Table, Float[Array, "N K"] | None]:
    """An outcome for each successor and reward, and what it pays beyond the pair's mean."""
    if isinstance(mdp.outcomes, Paths):
        raise ValueError(f"risk does not combine with rewards in stages; {_MEANS}")
    events = jax.eval_shape(mdp.outcomes, *np.zeros(3, np.int32))[0].size  # type: ignore[arg-type]
    try:
        require_room(mdp.rewards.size, table.successors.shape[-1] * events)
    except MemoryError as error:
        raise MemoryError(f"{error}; or {_MEANS}") from None
    bare = dataclasses.replace(mdp.bare(), outcomes=mdp.outcomes)
    shares, bonuses, unknown = _paid(bare, table := table.by_pair())
    if isinstance(risk, Intervals):
        words = "the limits must allow only successors whose rewards the model knows"
        require(~unknown.any(1), f"{words}; {_MEANS}")
        each = (shares * bonuses).sum(-1)
        alike = jnp.all((shares == 0) | jnp.isclose(bonuses, each[..., None], 1e-6, 0), (1, 2))
        require(alike, f"each successor must pay one reward; {_MEANS}")
        return table, each
    chances = (table.probabilities[..., None] * shares).reshape(len(shares), -1)
    parts = chances, table.each_successor.repeat(events, 1), bonuses.reshape(chances.shape)
    if not is_traced(chances):
        impossible = np.asarray(chances) == 0
        order = np.argsort(impossible, 1, stable=True)[:, : max(1, (~impossible).sum(1).max())]
        parts = tuple(jnp.take_along_axis(x, order, 1) for x in parts)  # type: ignore[assignment]
    return Table(*parts[:2]), parts[2]


@numpy_or_jit
def _paid(mdp: Any, table: Table) -> tuple[Array, Array, Bool[Array, "N K"]]:
    """Each event's share of a move and its bonus, both [N, K, E], and the moves that have none."""

    def step(pair: Array, successor: Array, possible: Array) -> tuple[Array, Array, Array]:
        state, action = jnp.divmod(pair, mdp.num_actions)
        rewards, weights = jnp.broadcast_arrays(
            *map(jnp.ravel, mdp.outcomes(state, action, successor))
        )
        total, mean = weights.sum(), mdp.rewards[state, action]
        # Where nothing has a weight, the first reward is paid, as in a simulation.
        shares = jnp.where(
            total > 0, weights / jnp.where(total > 0, total, 1), np.arange(len(weights)) == 0
        )
        known = possible & (shares > 0) & jnp.isfinite(rewards) & mdp.mask[state, action]
        bonuses = jnp.where(known, rewards - mean, 0).astype(mdp.dtype)
        rounding = 4 * mdp.rounding.rewards * (abs(mean) + mdp.rounding.cancelled)
        bonuses -= lax.stop_gradient(jnp.where(abs(bonuses) <= rounding, bonuses, 0))
        return shares.astype(mdp.dtype), bonuses, possible & (total == 0) & (successor != ENDED)

    possible = jax.tree.leaves(table.probabilities)[-1] > 0
    if mdp.terminal is not None:
        possible &= ~mdp.terminal.repeat(mdp.num_actions)[:, None]
    pairs = lax.iota(np.int32, len(possible))
    successors = jnp.broadcast_to(table.successors, possible.shape)
    return jax.vmap(jax.vmap(step, (None, 0, 0)))(pairs, successors, possible)
