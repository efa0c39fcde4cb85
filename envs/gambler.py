"""The gambler's problem: Sutton and Barto, Reinforcement Learning, Example 4.3."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp import MDP
from jaxdp._internal.backends import xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.inputs import check_size

from ._common import real, whole


def gamblers_problem(
    win_probability: float = 0.4, goal: int = 100, *, zero_stake: bool = False
) -> MDP:
    """Stake part of your capital on coin flips, until you reach the goal or are ruined.

    Reaching the goal pays 1, so at discount 1 a state's value is the chance of getting there.

    Args:
        win_probability: probability that a stake is doubled and not lost.
        goal: the capital to reach.
        zero_stake: allow staking nothing, which ties with the best stake but never ends.

    References:
        Sutton and Barto, *Reinforcement Learning*, Example 4.3.

    Examples:
        >>> gambler = envs.gamblers_problem()
        >>> print(gambler.rewards[gambler.states.index(50), gambler.actions.index(50)])
        0.4
    """
    win, goal = real("win_probability", win_probability, 0, 1), whole("goal", goal, 2)
    check_size(goal + 1, goal // 2 + 1)
    require_memory(90 * goal**2, f"a goal of {goal:,}", "lower the goal")
    stakes = range(0 if zero_stake else 1, goal // 2 + 1)
    capital, stake = np.meshgrid(np.arange(goal + 1), stakes, indexing="ij")
    allowed = stake <= np.minimum(capital, goal - capital)
    successors = np.stack([capital + stake, capital - stake], -1)[allowed]
    probabilities = xp.tile(xp.stack([win, 1 - win]), len(successors))
    mdp = MDP.from_sparse(
        (probabilities, (np.flatnonzero(allowed).repeat(2), successors.ravel())),
        win * (capital + stake == goal),
        mask=allowed,
        terminal=capital[:, 0] % goal == 0,
        states={"capital": goal + 1},
        actions={"stake": stakes},
    )
    return mdp.with_outcomes(_outcomes, np.int32(goal))


def _outcomes(
    goal: Int[Array, ""], state: Int[Array, ""], action: Int[Array, ""], successor: Int[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    return 1.0 * (successor == goal), jnp.ones(())
