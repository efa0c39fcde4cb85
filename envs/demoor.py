"""One perishable product: De Moor, Gijsbrechts and Boute, EJOR 301(2), 2022."""

import jax
import numpy as np
from jaxtyping import Array, Float
lazy from scipy import special

from jaxdp import MDP
from jaxdp._internal.arrays import matmul, take
from jaxdp._internal.backends import numpy_or_jit, on_host, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.payments import Sales, pay_sales
from jaxdp.transitions.perishable import Perishable

from ._common import real, whole
from ._inventory import issue, law_of, reaching, require_room, totals


def de_moor(
    useful_life: int = 2,
    lead_time: int = 1,
    issuing: str = "lifo",
    waste_cost: float = 7,
    *,
    order_cost: float = 3,
    shortage_cost: float = 5,
    holding_cost: float = 1,
    mean_demand: float = 4,
    demand_variation: float = 0.5,
    max_order: int = 10,
    max_demand: int = 100,
) -> MDP:
    """A shop orders a perishable product each day, and loses the demand that it can't meet.

    The state is the orders in transit, newest first, and then the stock by age, freshest first.
    Demand follows a gamma law, rounded to whole units. The paper's discount is 0.99.

    Args:
        useful_life: days that a unit can be sold.
        lead_time: days until an order arrives.
        issuing: "fifo" sells the oldest units first, and "lifo" the freshest.
        waste_cost: cost of each unit that expires.
        order_cost: cost of each unit ordered.
        shortage_cost: cost of each unit of demand that is not met.
        holding_cost: cost of each unit kept overnight.
        mean_demand: mean of the gamma law.
        demand_variation: its standard deviation over its mean.
        max_order: the largest order.
        max_demand: the largest demand, which takes the law's whole tail.

    References:
        De Moor, Gijsbrechts and Boute (2022), European Journal of Operational Research 301(2).

    Examples:
        >>> shop = envs.de_moor(useful_life=2, issuing="fifo", max_order=4)
        >>> list(shop.states.axes), shop.state_shape
        (['stock_1', 'stock_2'], (5, 5))
    """
    life, lead_time = whole("useful_life", useful_life, 1), whole("lead_time", lead_time, 1)
    size, demands = whole("max_order", max_order) + 1, whole("max_demand", max_demand) + 1
    if issuing not in ("fifo", "lifo"):
        raise ValueError(f"issuing must be 'fifo' or 'lifo', not {issuing!r}")
    require_room(size ** (life + lead_time - 1), size)
    require_memory(100 * life * size**2 * demands, "the table of daily costs", "lower max_demand")
    masses = _demand(
        real("mean_demand", mean_demand, 1e-6),
        real("demand_variation", demand_variation, 1e-6),
        np.arange(demands - 1) + 0.5,
    )
    ordering = real("order_cost", order_cost) * np.arange(size)
    unit_costs = (
        real("shortage_cost", shortage_cost),
        real("waste_cost", waste_cost),
        real("holding_cost", holding_cost),
    )

    # Orders in transit move up untouched, in front of the stock that outlives today.
    fifo, transits = issuing == "fifo", size ** (lead_time - 1)
    left, lasting = issue(size, life - 1, fifo), xp.tile(totals(size, life - 1), transits)
    fronts = len(left) * np.arange(transits, dtype=np.int32)
    left = (fronts[:, None, None] + left).reshape(len(lasting), -1)
    reach = reaching(size, life - 1, demands, fifo)
    laws = law_of(reach, masses[None])
    transition = Perishable(
        left[:, : laws.shape[2]], laws, xp.zeros(1, np.int32), xp.ones((1, 1)), (size, 1)
    )

    units = _units(left.shape[1], size, demands, fifo)
    costs = matmul(xp.stack(units, axis=-1) * 1.0, xp.stack(unit_costs))
    rewards = -take(matmul(costs, masses), lasting).reshape(-1, 1) - ordering
    names = [f"transit_{i}" for i in range(1, lead_time)] + [f"stock_{i + 1}" for i in range(life)]
    mdp = MDP.from_transition(
        transition, rewards, states=dict.fromkeys(names, size), actions={"order": size}
    )
    no_other = np.zeros((1, 1), np.int32), np.ones((1, 1)), np.zeros(1)
    sales = Sales(lasting, -costs, reach, masses[None], *no_other, ordering)
    return mdp.with_outcomes(pay_sales, sales, mdp.transition)


@numpy_or_jit
def _demand(
    mean: Float[Array, ""], variation: Float[Array, ""], edges: Float[Array, " D-1"]
) -> Float[Array, " D"]:
    upper = special.gammaincc if on_host(mean, variation) else jax.scipy.special.gammaincc
    shape = variation**-2
    above = xp.concatenate([np.ones(1), upper(shape, edges * shape / mean), np.zeros(1)])
    masses = above[:-1] - above[1:]
    return xp.where(masses < 0, 0, masses)


def _units(levels: int, size: int, demands: int, fifo: bool) -> tuple[np.ndarray, ...]:
    """Units short, wasted and held, by the stock that outlives today, the rest, and the demand."""
    lasting, expiring, demand = np.indices((levels, size, demands))
    spare = lasting + expiring - demand
    wasted = (expiring - demand).clip(0) if fifo else spare.clip(0, expiring)
    return (-spare).clip(0), wasted, spare.clip(0) - wasted
