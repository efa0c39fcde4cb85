"""Platelets: Mirjalili's thesis (Toronto, 2022), as adapted by Farrington and others (2025)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jaxtyping import Array, Float

from jaxdp import MDP, Stage


def platelets(
    life_logits: tuple[float, ...] = (1.0, 0.5),
    life_slopes: tuple[float, ...] = (0.0, 0.0),
    *,
    max_order: int = 20,
    max_demand: int = 20,
    mean_demand: tuple[float, ...] = (5.7, 6.9, 6.5, 6.2, 5.8, 3.3, 3.4),
    demand_size: tuple[float, ...] = (3.5, 11.0, 7.2, 11.1, 5.9, 5.5, 2.2),
    order_cost: float = 10,
    shortage_cost: float = 20,
    waste_cost: float = 5,
    holding_cost: float = 1,
) -> MDP:
    """A hospital orders platelets, which arrive at once with a random shelf life.

    The state is the weekday and the units with each number of days left, freshest first. The
    oldest are issued first. The paper's discount is 0.95.

    Args:
        life_logits: the log odds that a unit arrives with 2, 3, ... days left rather than 1. Their
            number sets the longest life.
        life_slopes: what each unit ordered adds to those. Zeros fit any life, and are far quicker.
        max_order: the largest order, and the most units of one age.
        max_demand: the highest demand, which stands for all above it.
        mean_demand: each weekday's mean demand, from Monday on.
        demand_size: the size parameter of each weekday's negative binomial demand.
        order_cost: cost of placing an order.
        shortage_cost: cost of each unit that is wanted and missing.
        waste_cost: cost of each unit that expires.
        holding_cost: cost of each unit that is left at night, expiring or not.

    References:
        Mirjalili's thesis (Toronto, 2022), as in Farrington, Wong, Li and Utley (2025), "Going
        faster to see further".

    Examples:
        >>> bank = envs.platelets(max_order=2, max_demand=2)
        >>> list(bank.states.axes), bank.state_shape
        (['weekday', 'life_2', 'life_1'], (7, 3, 3))
    """
    life, counts, days = len(life_logits) + 1, max_order + 1, len(mean_demand)
    sloped = any(isinstance(x, jax.core.Tracer) or x != 0 for x in life_slopes)
    if life < 2 or (sloped and len(life_slopes) != life - 1) or len(demand_size) != days:
        raise ValueError(
            "give one or more life_logits, as many life_slopes, and a demand_size for "
            "each mean_demand"
        )
    ages = [f"life_{left}" for left in range(life - 1, 0, -1)]
    stock = {"weekday": days} | dict.fromkeys(ages, counts)
    slopes = jnp.asarray(life_slopes if sloped else np.zeros(life - 1), float)
    splits = _splits(jnp.asarray(life_logits, float), slopes, np.arange(counts))
    demands = _demands(jnp.asarray(mean_demand), jnp.asarray(demand_size), np.arange(max_demand))

    def axes(left: int) -> dict[str, int]:
        """Once units with so many days left have arrived. The order may bear on the others."""
        remembers = sloped and left < life - 1
        return stock | {"fresher": counts} | ({"order": counts} if remembers else {})

    def arrive(left: int, before: dict[str, Any], units: Any) -> dict[str, Any]:
        age = f"life_{left}"
        changes = {age: jnp.minimum(before[age] + units, max_order)}
        changes["fresher"] = before["fresher"] - units
        return {name: (before | changes)[name] for name in axes(left)}

    def order(state: Any, action: Any, event: Any) -> tuple[dict[str, Any], Any]:
        placed = state._asdict() | {"fresher": action.order, "order": action.order}
        return arrive(1, placed, event.units), -order_cost * (action.order > 0)

    def delivery(left: int) -> Stage:
        return Stage(
            lambda state, event: (arrive(left, state._asdict(), event.units), 0.0),
            states=axes(left - 1),
            events={"units": counts},
            probabilities=lambda state: splits[left - 1, getattr(state, "order", 0), state.fresher],
        )

    def issue(state: Any, event: Any) -> tuple[list[Any], Any]:
        wanted, kept = event.demand, []
        for units in *(getattr(state, age) for age in reversed(ages)), state.fresher:
            kept.append(jnp.maximum(units - wanted, 0))
            wanted = jnp.maximum(wanted - units, 0)
        cost = shortage_cost * wanted + waste_cost * kept[0] + holding_cost * sum(kept)
        return [(state.weekday + 1) % days, *kept[:0:-1]], -cost

    demand = Stage(
        issue,
        states=axes(life - 1),
        events={"demand": max_demand + 1},
        probabilities=lambda state: demands[state.weekday],
    )
    return MDP.from_function(
        order,
        states=stock,
        actions={"order": counts},
        events={"units": counts},
        probabilities=lambda state, action: splits[0, action.order, action.order],
        then=[*map(delivery, range(2, life)), demand],
    )


@jax.jit
def _splits(
    logits: Float[Array, " L"], slopes: Float[Array, " L"], counts: np.ndarray
) -> Float[Array, "L N N N"]:
    """By life, order and units with at least that life, the law of those with no more."""
    logits = jnp.vstack([0.0 * counts, logits[:, None] + slopes[:, None] * counts])
    shares = jnp.exp(logits - jax.lax.cumlogsumexp(logits, reverse=True))[:-1, :, None, None]
    return stats.binom.pmf(counts, counts[:, None], shares)


@jax.jit
def _demands(
    means: Float[Array, " D"], sizes: Float[Array, " D"], counts: np.ndarray
) -> Float[Array, "D K"]:
    laws = stats.nbinom.pmf(counts, sizes[:, None], (sizes / (sizes + means))[:, None])
    return jnp.column_stack([laws, jnp.maximum(1 - laws.sum(1), 0)])
