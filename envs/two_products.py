"""Two perishable products: Hendrix et al., Computational and Mathematical Methods 1(4), 2019."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp import MDP
from jaxdp._internal.arrays import matmul, sum_by, take
from jaxdp._internal.backends import numpy_or_jit, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.payments import Sales, pay_sales
from jaxdp.transitions.perishable import Perishable

from ._common import poisson, real, whole
from ._inventory import issue, law_of, reaching, require_room, totals

# At this mean, a Poisson count reaches this many with a probability below 1e-30.
_MAX_MEAN, _MAX_TURNED_AWAY = 100, 256


def hendrix(
    useful_life: int = 2,
    mean_demand: tuple[float, float] = (5, 5),
    max_order: tuple[int, int] = (10, 10),
    *,
    substitution: float = 0.5,
    price: tuple[float, float] = (1, 1),
    order_cost: tuple[float, float] = (0.5, 0.5),
) -> MDP:
    """A shop orders two perishable products, and customers who find b sold out may take a.

    The state is the stock of a and then of b by age, freshest first. Demands are Poisson, the
    oldest units sell first, and orders arrive overnight. The paper maximises the average reward.

    Args:
        useful_life: days that a unit can be sold.
        mean_demand: mean customers a day for each product, at most 100.
        max_order: the largest order of each product.
        substitution: the probability that a customer who finds no b asks for a.
        price: income for each unit of each product sold.
        order_cost: cost of each unit of each product ordered.

    References:
        Hendrix, Ortega, Haijema, Buisman and Garcia (2019), "On computing optimal policies in
        perishable inventory control using value iteration".

    Examples:
        >>> shop = envs.hendrix(mean_demand=(1, 1), max_order=(2, 2))
        >>> list(shop.states.axes), list(shop.actions.axes)
        (['a_1', 'a_2', 'b_1', 'b_2'], ['order_a', 'order_b'])
    """
    life = whole("useful_life", useful_life, 1)
    if np.shape(max_order) != (2,):
        raise ValueError("max_order must be 2 numbers")
    size_a, size_b = (whole("max_order", limit) + 1 for limit in max_order)
    require_room((size_a * size_b) ** life, size_a * size_b)
    require_memory(32 * size_b ** (2 * life - 1), "the law of b's stock", "lower b's max_order")
    rates = real("mean_demand", mean_demand, 0, _MAX_MEAN, (2,))
    price, order_cost = real("price", price, shape=(2,)), real("order_cost", order_cost, shape=(2,))
    stock_a, stock_b = totals(size_a, life), totals(size_b, life)
    units_a, units_b = np.arange(stock_a[-1] + 1), np.arange(stock_b[-1] + 1)
    demand_a, demand_b, sold_out, revenue = _day(
        units_a, units_b, rates, real("substitution", substitution, 0, 1), price
    )

    # While b lasts, the products are independent and the case is what is left of b. Once it is
    # sold out nothing is left, and the case is how much there was, which sets the demand for a.
    remainders = size_b ** (life - 1)
    left_b = issue(size_b, life, oldest_first=True) // size_b
    places = left_b + remainders * np.arange(len(left_b))[:, None]
    lasts = demand_b * (units_b < stock_b[:, None])
    cases = sum_by(lasts.ravel(), places.ravel(), len(left_b) * remainders).reshape(-1, remainders)
    demands = xp.concatenate([xp.tile(demand_a, (remainders, 1)), sold_out])
    reach = reaching(size_a, life - 1, len(units_a), oldest_first=True)
    transition = Perishable(
        left=issue(size_a, life - 1, oldest_first=True),
        laws=law_of(reach, demands),
        other_left=xp.concatenate([np.arange(remainders), 0 * units_b]),
        cases=xp.concatenate([cases, 1.0 * (units_b == stock_b[:, None])], axis=1),
        orders=(size_a, size_b),
    )

    ordering = matmul(order_cost, 1.0 * xp.indices((size_a, size_b)).reshape(2, -1))
    sizes = {"a": size_a, "b": size_b}
    mdp = MDP.from_transition(
        transition,
        take(revenue, stock_a)[:, stock_b].reshape(-1, 1) - ordering,
        states={f"{name}_{i + 1}": size for name, size in sizes.items() for i in range(life)},
        actions={f"order_{name}": size for name, size in sizes.items()},
    )
    lasting = totals(size_a, life - 1)
    on_hand = np.arange(lasting[-1] + 1)[:, None, None] + np.arange(size_a)[:, None]
    sales = Sales(
        levels=lasting,
        rewards=price[0] * np.minimum(on_hand, units_a),
        reach=reach,
        demands=demands,
        cases=xp.where(units_b < stock_b[:, None], left_b, remainders + stock_b[:, None]),
        other_weights=lasts + (units_b == stock_b[:, None]),
        other_rewards=price[1] * units_b,
        costs=ordering,
    )
    return mdp.with_outcomes(pay_sales, sales, mdp.transition)


@numpy_or_jit
def _day(
    units_a: Int[Array, " A"],
    units_b: Int[Array, " B"],
    rates: Float[Array, "2"],
    substitution: Float[Array, ""],
    price: Float[Array, "2"],
) -> tuple[Float[Array, " A"], Float[Array, " B"], Float[Array, "B A"], Float[Array, "A B"]]:
    """Each product's own demand, that for a jointly with b selling out, and the mean revenue.

    The last two depend on the units in stock. The highest demand for a stands for all above it.
    """
    size_a, size_b = len(units_a), len(units_b)
    mass_a = poisson(rates[0], size_a)[0]
    mass_b, tail_b = poisson(rates[1], size_b + _MAX_TURNED_AWAY)
    turned_away = take(mass_b, units_b[:, None] + np.arange(_MAX_TURNED_AWAY))
    switching = matmul(turned_away, _binomial(substitution, size_a))
    own = units_a - units_a[:, None]
    sold_out = matmul(switching, xp.where(own >= 0, take(mass_a, own.clip(0)), 0))
    demand_a, sold_out = _with_tail(mass_a, 1), _with_tail(sold_out, tail_b[:size_b])

    all_demand_a = (1 - tail_b[:size_b, None]) * demand_a + sold_out
    sales_a = matmul(1.0 * xp.minimum(units_a[:, None], units_a), all_demand_a.T)
    sales_b = xp.cumsum(tail_b[:size_b]) - 1
    return demand_a, mass_b[:size_b], sold_out, price[0] * sales_a + price[1] * sales_b


def _binomial(chance: Float[Array, ""], size: int) -> Float[Any, "T N"]:
    """The law of the successes, below `size`, in each number of trials."""
    trials, successes = np.indices((_MAX_TURNED_AWAY, size), sparse=True)
    ratios = np.where(successes > 0, (trials - successes + 1) / successes.clip(1), 1).clip(0)
    return ratios.cumprod(1) * chance**successes * (1 - chance) ** (trials - successes).clip(0)


def _with_tail(masses: Float[Array, "... N"], total: Float[Array, "..."] | int) -> Array:
    tail = total - masses[..., :-1].sum(-1)
    return xp.concatenate([masses[..., :-1], xp.where(tail < 0, 0, tail)[..., None]], axis=-1)
