"""Draw a model's steps one at a time, as fast as a loop in Python can ask for them."""

import bisect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
lazy from scipy.sparse import csr_array

from jaxdp._internal.compilation import compiled
from jaxdp.analysis.simulation import complete_step
from jaxdp.interop import tabulation
from jaxdp.model import MDP
from jaxdp.model.listing import Listing

# From a state and an action to the successor, which is -1 for a termination, and the reward.
type Sampler = Callable[[np.random.Generator, int, int], tuple[int, float]]

# The numbers that can be computed in about the time that a compilation takes.
_LIMIT = 2**23


def sampler(mdp: MDP) -> Sampler:
    """Draw from tables where they come cheaply, and else with the model's compiled step."""
    try:
        listing = None if mdp.outcomes is None else tabulation.rewards_of(mdp, _LIMIT)
        listed = listing is not None or mdp.outcomes is None
        steps = tabulation.steps_of(mdp, _LIMIT) if listed else None
    except MemoryError:
        steps = None
    return _Compiled(mdp) if steps is None else _Tabulated(mdp, steps, listing)


class Categorical:
    """Draws from any run of a list of weights."""

    def __init__(self, weights: Float[np.ndarray, " N"]) -> None:
        self._totals = np.append(0, np.cumsum(weights, dtype=float))

    def draw(self, random: np.random.Generator, first: int, end: int) -> int:
        if end - first == 1:
            return first
        low, high = self._totals.item(first), self._totals.item(end)
        threshold = low + (high - low) * random.random()
        return bisect.bisect_right(self._totals, threshold, first + 1, end) - 1


class _Tabulated:
    def __init__(self, mdp: MDP, steps: csr_array, listing: Listing | None) -> None:
        self._means, self._listing = np.asarray(mdp.rewards), listing
        self._starts, self._successors = steps.indptr, steps.indices - 1
        self._moves = Categorical(steps.data)
        if listing is None:
            return
        stride = np.int64(steps.shape[1])
        keys = listing.rows * stride + listing.successors
        wanted = steps.tocoo().row * stride + self._successors
        self._runs = [np.searchsorted(keys, wanted, side) for side in ("left", "right")]
        # The weights of a rare step may be too small to show in a running total.
        groups = np.unique(keys, return_inverse=True)[1]
        self._payments = Categorical(listing.weights / np.bincount(groups, listing.weights)[groups])

    def __call__(self, random: np.random.Generator, state: int, action: int) -> tuple[int, float]:
        row = state * self._means.shape[1] + action
        step = self._moves.draw(random, self._starts.item(row), self._starts.item(row + 1))
        successor = self._successors.item(step)
        if self._listing is None:
            return successor, self._means.item(row)
        first, end = self._runs[0].item(step), self._runs[1].item(step)
        if first == end:
            return successor, 0.0
        return successor, self._listing.rewards.item(self._payments.draw(random, first, end))


class _Compiled:
    def __init__(self, mdp: MDP) -> None:
        self._mdp = mdp
        self._sampler = jax.jit(lambda transition: transition.sampler())(mdp.transition)

    def __call__(self, random: np.random.Generator, state: int, action: int) -> tuple[int, float]:
        chances = random.random(2 + self._mdp.transition.num_chances)
        pair = np.array([state, action], np.int32)
        successor, reward = _step(self._mdp, self._sampler, chances, pair)
        return np.asarray(successor).item(), np.asarray(reward).item()


@compiled
def _step(
    mdp: MDP, sampler: Any, chances: Float[Any, " N"], pair: Int[Any, "2"]
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    (state, action), (ending, paying, *moving) = pair, chances
    return complete_step(mdp, state, action, sampler(moving, state, action), ending, paying)[:2]
