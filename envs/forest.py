"""Forest management: the example of the MDP toolbox (Chadès et al., Ecography 37(9), 2014)."""

import numpy as np

from jaxdp import MDP
from jaxdp._internal.backends import xp
from jaxdp._internal.memory import require_memory

from ._common import real, whole


def forest_management(
    ages: int = 3, wait_reward: float = 4, cut_reward: float = 2, fire: float = 0.1
) -> MDP:
    """Each year a forest is cut for its wood, or left to grow old for wildlife unless it burns.

    The state is the forest's age. Cutting pays 1, except at the lowest age and the highest.

    Args:
        ages: the number of age classes.
        wait_reward: reward for leaving a forest of the highest age.
        cut_reward: reward for cutting it.
        fire: the probability that a fire resets the age.

    Examples:
        >>> print(jaxdp.solve(envs.forest_management(fire=0.5), 0.9).values.round(2))
        [ 8.1  9.9 13.9]
    """
    size, fire = whole("ages", ages, 2), real("fire", fire, 0, 1)
    require_memory(400 * size, f"a forest with {size:,} ages", "use fewer of them")
    age = np.arange(size)
    # Each age has three entries: waiting and burning, waiting and growing, and cutting.
    rows = 2 * age[:, None] + [0, 0, 1]
    successors = np.minimum(age + 1, size - 1)[:, None] * [0, 1, 0]
    probabilities = xp.tile(xp.stack([fire, 1 - fire, np.ones(())]), size)
    oldest = xp.stack([real("wait_reward", wait_reward), real("cut_reward", cut_reward)])
    rewards = xp.where(age[:, None] == size - 1, oldest, np.outer(age > 0, [0.0, 1.0]))
    return MDP.from_sparse(
        (probabilities, (rows.ravel(), successors.ravel())),
        rewards,
        states={"age": size},
        actions=["wait", "cut"],
    )
