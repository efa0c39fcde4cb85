"""Answers by elimination on the host, where iteration would lose them in rounding."""

import contextlib
import dataclasses
import decimal
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import sparse

from jaxdp._internal.arrays import unit_roundoff
from jaxdp._internal.backends import fetch
from jaxdp._internal.batching import in_turn
from jaxdp._internal.callbacks import call_host, interruptibly
from jaxdp._internal.compilation import compiled, transforming
from jaxdp.linear.dense_lu import MAX_DENSE
from jaxdp.linear.elimination import Column, Elimination
from jaxdp.model import MDP
from jaxdp.model.mdp import terminal_of
from jaxdp.model.rounding import Rounding
from jaxdp.transitions import Dense, Transition

# The most states among whose policies to choose, which takes up to a second for each policy.
MAX_CHOOSING = 128
# A bias may be 1e250 times the rewards, and its differences must still be resolved.
_DIGITS, _GAIN_TIE, _BIAS_TIE = 320, decimal.Decimal("1e-300"), decimal.Decimal("1e-40")
_MOST_POLICIES = 1000


class Listed(NamedTuple):
    """A model's pairs, with terminal states as one more way to end."""

    moves: sparse.csr_array  # [S * A, S]
    exits: Float[np.ndarray, " SA"]
    rewards: Float[np.ndarray, "S A"]
    mask: Bool[np.ndarray, "S A"]
    live: Bool[np.ndarray, " S"]
    can_end: bool

    @classmethod
    def of(cls, mdp: MDP) -> Listed:
        if (moves := mdp.transition.to_scipy(2 * MAX_DENSE**2)) is None:
            raise MemoryError("the model has too many moves to list")
        ended = terminal_of(mdp)
        playing = np.repeat(~ended, mdp.num_actions)
        exits = moves @ ended + (0 if mdp.termination is None else mdp.termination.ravel())
        moves = sparse.csr_array(moves.multiply(playing[:, None]).multiply(~ended))
        moves.eliminate_zeros()
        rewards, mask = np.asarray(mdp.rewards, float), np.asarray(mdp.mask)
        return cls(moves, np.where(playing, exits, 1.0), rewards, mask, ~ended, mdp.can_end)


def patience(mdp: MDP) -> int:
    """The iterations to try first: minutes of work, and less where elimination is quick."""
    return 256 + min(2 * mdp.num_states, 2**31 // mdp.transition.work)


def on_the_host[T](
    function: Callable[..., T],
    needed: Bool[Any, ""],
    failure: T,
    mdp: MDP,
    *arguments: Any,
    callbacks: bool = True,
) -> T:
    """`function(listed model, *arguments)` in NumPy, or `failure` if that is out of reach.

    A program that is traced for an accelerator reaches the host only with `callbacks`.
    """

    def call(mdp: MDP, failure: T, *arguments: Any) -> T:
        with contextlib.suppress(MemoryError, FloatingPointError), np.errstate(all="ignore"):
            found = function(Listed.of(mdp), *arguments)
            return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), found, failure)
        return failure

    def attempt(mdp: MDP, failure: T, *arguments: Any) -> T:
        if (transition := _listable(mdp.transition)) is None:
            return failure
        operands: Any = dataclasses.replace(mdp, transition=transition), failure, *arguments
        if not transforming():
            return interruptibly(functools.partial(call, *fetch(operands)))

        def elsewhere() -> T:
            if not callbacks:
                return failure
            return jax.pure_callback(lambda *x: call(*fetch(x)), failure, *operands)

        return call_host(call, failure, *operands, elsewhere=elsewhere)

    def step(given: tuple[Any, ...], failure: T) -> T:
        return attempt(given[0], failure, *given[1:])

    if not transforming():
        return attempt(mdp, failure, *arguments)
    # In a batch, the elements that need it take turns, so that memory holds one list.
    return in_turn(step)(needed, (mdp, *arguments), failure)


@compiled
def _listable(transition: Transition) -> Transition | None:
    """The same transitions in a form that NumPy alone can list."""
    transition = transition.for_many_sweeps()
    if transition.stores_rows or transition.mean_successors() is not None:
        return transition
    size, actions = transition.shape
    return Dense(transition.dense()) if size**2 * actions <= MAX_DENSE**2 else None


def shares(chain: Listed, start: Column) -> Column:
    return _eliminated(chain.moves, chain.exits).shares(start.astype(np.longdouble))


def visits(chain: Listed, start: Column, discount: Float[np.ndarray, ""]) -> Column:
    """All inf if some state never ends."""
    factor = float(discount)
    eliminated = _eliminated(factor * chain.moves, 1 - factor + factor * chain.exits)
    if len(eliminated.roots):
        return start + np.inf
    return eliminated.visits(start.astype(np.longdouble))


def _eliminated(moves: sparse.csr_array, exits: Column) -> Elimination:
    try:
        return Elimination(moves, exits)
    except FloatingPointError:
        return Elimination(moves, exits.astype(np.longdouble))


class Optimum(NamedTuple):
    gain: Column
    values: Column
    policy: Int[Any, " S"]
    error_bound: Float[Any, ""]


def best_gain(model: Listed, rounding: Rounding) -> Optimum:
    """The best average reward of a small model, or of any in which no state has a choice."""
    policy = np.where(model.mask, model.rewards, -np.inf).argmax(1)
    if (model.mask.sum(1) == 1)[model.live].all():
        rows = np.ravel_multi_index((np.arange(len(policy)), policy), model.mask.shape)
        eliminated = _eliminated(model.moves[rows], model.exits[rows])
        gain, bias = _gain_and_bias(eliminated, model.rewards.ravel()[rows].astype(np.longdouble))
        relative = eliminated.roundings * unit_roundoff(np.float64)
    elif len(policy) <= MAX_CHOOSING:
        with decimal.localcontext(prec=_DIGITS):
            gain, bias, policy = _policy_iteration(model, policy)
        relative = 0
    else:
        raise MemoryError("too many policies to compare")
    # A policy that comes close pays no more in losses than its gain and its best reward allow.
    size = float(abs(gain).max()) + 2 * max(0, model.rewards.max())
    relative += float(4 * len(policy) * rounding.rows + rounding.rewards)
    error = size * relative + 2 * rounding.rewards * rounding.cancelled
    return Optimum(gain, bias if model.can_end else bias - bias[0], policy, error)


def _gain_and_bias(eliminated: Elimination, rewards: Column) -> tuple[Column, Column]:
    gain = eliminated.long_run_mean(rewards)
    return gain, eliminated.until_root(rewards - gain)


def _policy_iteration(model: Listed, policy: np.ndarray) -> tuple[Column, Column, np.ndarray]:
    """Puterman 1994, section 9.2.1, in decimal arithmetic."""
    exact = np.vectorize(decimal.Decimal, otypes=[object])
    states, entries = np.arange(len(policy)), model.moves.tocoo()
    chances, exits, rewards = map(exact, (entries.data, model.exits, model.rewards))
    scale, sources = abs(rewards).max(), entries.row // rewards.shape[1]

    def rise(values: Column) -> np.ndarray:
        change = -exits * np.repeat(values, rewards.shape[1])
        np.add.at(change, entries.row, chances * (values[entries.col] - values[sources]))
        return change.reshape(rewards.shape)

    def near_best(scores: np.ndarray, allowed: np.ndarray, tie: Any) -> tuple[Any, Any]:
        scores = np.where(allowed, scores, exact(-np.inf))
        return scores >= scores.max(1, keepdims=True) - tie * scale, scores.argmax(1)

    for _ in range(_MOST_POLICIES):
        rows = states * rewards.shape[1] + policy
        eliminated = Elimination(model.moves[rows], exits[rows])
        gain, bias = _gain_and_bias(eliminated, rewards.ravel()[rows])
        tied, best = near_best(rise(gain), model.mask, _GAIN_TIE)
        if tied[states, policy].all():
            tied, best = near_best(rewards + rise(bias), tied, _BIAS_TIE)
        if (kept := tied[states, policy]).all():
            return gain, bias, policy
        policy = np.where(kept, policy, best)
    raise FloatingPointError("the policies cycle")
