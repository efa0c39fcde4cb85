"""Stochastic growth: Aruoba and Fernández-Villaverde, A Comparison of Programming Languages."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp import MDP, Grid, Markov

_LEVELS = np.array([0.9792, 0.9896, 1.0, 1.0106, 1.0212])
_CHAIN = np.array(
    [
        [0.9727, 0.0273, 0, 0, 0],
        [0.0041, 0.9806, 0.0153, 0, 0],
        [0, 0.0082, 0.9837, 0.0082, 0],
        [0, 0, 0.0153, 0.9806, 0.0041],
        [0, 0, 0, 0.0273, 0.9727],
    ]
)


def stochastic_growth(
    points: int = 17_820,
    capital_share: float = 1 / 3,
    *,
    capital_range: tuple[float, float] = (0.0890991436962635, 0.2672891436962635),
    monotone: bool = True,
) -> MDP:
    """Output z · k^capital_share is eaten or becomes next year's capital, which lasts one year.

    Eating c earns 0.05 log c, so at the paper's discount of 0.95 a value is a mean of log c. The
    middle row of the paper's chain for z sums to 1.0001, and is rescaled here.

    Args:
        points: points in the even grid of capital, for the states and the actions.
        capital_share: the exponent of capital in output.
        capital_range: the least and the most capital; by default, half the steady state each way.
        monotone: declare that the best next capital rises with capital, as it does.

    References:
        Aruoba and Fernández-Villaverde, "A comparison of programming languages in economics".

    Examples:
        >>> growth = envs.stochastic_growth(points=20)
        >>> list(growth.states.axes), growth.state_shape
        (['z', 'k'], (5, 20))
    """
    low, high = capital_range
    capital = Grid(low + (high - low) * np.linspace(0, 1, points))

    def step(state: Any, action: Any) -> tuple[Any, Any]:
        eaten = state.z * state.k**capital_share - action.next_k
        # The logarithm of 0 is -inf, which forbids the action.
        return action.next_k, 0.05 * jnp.log(jnp.maximum(eaten, 0))

    return MDP.from_function(
        step,
        states={"z": Markov(_LEVELS, _CHAIN / _CHAIN.sum(1, keepdims=True)), "k": capital},
        actions={"next_k": capital},
        monotone={"k": "next_k"} if monotone else None,
    )
