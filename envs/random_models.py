"""Seeded random models, for tests and timings."""

import numpy as np

from jaxdp import MDP
from jaxdp._internal.memory import require_memory

from ._common import whole


def random_mdp(
    num_states: int = 100, num_actions: int = 4, successors: int = 0, seed: int = 0
) -> MDP:
    """A model whose rows are uniform over the simplex, with rewards uniform in [0, 1).

    Args:
        num_states: the number of states.
        num_actions: the number of actions.
        successors: distinct successors of each state and action, or 0 for a dense model.
        seed: the same seed gives the same model.

    Examples:
        >>> envs.random_mdp(50, 3, successors=5, seed=1)
        MDP(50 states, 3 actions, sparse, float64)
    """
    shape = whole("num_states", num_states, 1), whole("num_actions", num_actions, 1)
    size, width = shape[0], whole("successors", successors)
    if width > size:
        raise ValueError(f"successors must be at most num_states, {size:,}, not {width:,}")
    require_memory(
        size * shape[1] * (60 * width or 24 * size),
        f"a {'sparse' if width else 'dense'} model of {size:,} states and {shape[1]:,} actions",
        "ask for a few `successors`, which makes it sparse" if not width else "make it smaller",
    )
    random = np.random.default_rng(whole("seed", seed))
    rewards = random.random(shape)
    probabilities = random.dirichlet(np.ones(width or size), shape)
    if not width:
        return MDP.from_dense(probabilities, rewards)
    # Sorted draws plus their ranks are distinct, and a rotation makes every state as likely.
    columns = np.sort(random.integers(size - width + 1, size=probabilities.shape)) + np.arange(
        width
    )
    columns = (columns + random.integers(size, size=(*shape, 1))) % size
    rows = np.arange(rewards.size).repeat(width)
    return MDP.from_sparse((probabilities.ravel(), (rows, columns.ravel())), rewards)
