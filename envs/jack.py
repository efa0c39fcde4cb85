"""Jack's car rental: Sutton and Barto, Reinforcement Learning, Example 4.2 and Exercise 4.7."""

import functools

import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp import MDP
from jaxdp._internal.arrays import matmul, take
from jaxdp._internal.backends import numpy_or_jit, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.payments import Stages, pay_stages

from ._common import poisson, real, whole


def jacks_car_rental(
    max_cars: int = 20,
    max_move: int = 5,
    requests: tuple[float, float] = (3, 4),
    returns: tuple[float, float] = (3, 2),
    rent: float = 10,
    move_cost: float = 2,
    *,
    free_moves: float = 0,
    parking_limit: float = 10,
    parking_cost: float = 0,
    overflow: bool = False,
) -> MDP:
    """Two sites rent out cars by day, and cars can be moved between them by night.

    The state is the cars at each site in the evening, and the action the number moved from the
    first site to the second. Requests are clipped at the cars on hand and returns at the free
    room, with the whole Poisson tail on the clipped value. The book's discount is 0.9. Its
    Exercise 4.7 is `free_moves=1, parking_cost=4, overflow=True`.

    Args:
        max_cars: room at each site.
        max_move: the most cars moved in a night.
        requests: mean requests a day at each site.
        returns: mean returns a day at each site.
        rent: income for each car rented.
        move_cost: cost of each car moved.
        free_moves: cars that move from the first site to the second for nothing.
        parking_limit: the most cars that a site holds overnight for nothing.
        parking_cost: cost for each site above that limit.
        overflow: allow moves that overfill a site, whose extra cars vanish.

    References:
        Sutton and Barto, *Reinforcement Learning*, Example 4.2.

    Examples:
        >>> jack = envs.jacks_car_rental()
        >>> print(f"{jack.rewards[jack.states.index(20, 20), jack.actions.index(0)]:.2f}")
        70.00
    """
    max_cars, max_move = whole("max_cars", max_cars), whole("max_move", max_move)
    size, moves = max_cars + 1, range(-max_move, max_move + 1)
    require_memory(80 * size**2 * len(moves), f"a model with {max_cars:,} cars", "lower max_cars")
    rates = real("requests", requests, 0, shape=(2,)), real("returns", returns, 0, shape=(2,))
    prices = (
        real("rent", rent),
        real("move_cost", move_cost),
        real("free_moves", free_moves, 0),
        real("parking_limit", parking_limit, 0),
        real("parking_cost", parking_cost),
    )
    cars, allowed = _mornings(size, max_move, bool(overflow))
    matrices, rewards, stages = _day(cars, rates, *prices)
    mdp = MDP.from_factored(
        tuple(cars),
        matrices,
        rewards,
        mask=allowed,
        states={"cars_1": size, "cars_2": size},
        actions={"move": moves},
    )
    return mdp.with_outcomes(pay_stages, stages)


@functools.lru_cache(4)
def _mornings(size: int, max_move: int, overflow: bool) -> tuple[np.ndarray, np.ndarray]:
    """The cars at each site after each move, and whether the move is allowed."""
    first, second, move = np.indices((size, size, 2 * max_move + 1), np.int32)
    cars = np.stack([first - (move - max_move), second + (move - max_move)])
    allowed = np.all((cars >= 0) & (overflow | (cars < size)), axis=0)
    return cars.clip(0, size - 1), allowed


@numpy_or_jit
def _day(
    cars: Int[Array, "2 N N A"],
    rates: tuple[Float[Array, "2"], Float[Array, "2"]],
    rent: Float[Array, ""],
    move_cost: Float[Array, ""],
    free_moves: Float[Array, ""],
    parking_limit: Float[Array, ""],
    parking_cost: Float[Array, ""],
) -> tuple:
    size, max_move = cars.shape[1], cars.shape[3] // 2
    counts, moves = np.arange(size), np.arange(-max_move, max_move + 1)
    # Requests count down to an empty site as returns count up to a full one.
    left = _capped_sum(rates[0], size)[:, ::-1, ::-1]
    returned = _capped_sum(rates[1], size)
    # A NaN, which marks a traced parameter out of range, must not be lost in a comparison.
    parking = parking_cost * (counts > parking_limit) + 0 * parking_limit
    incomes = rent * (counts - matmul(left, counts.astype(float))) - parking
    moving = move_cost * xp.where(moves > 0, xp.maximum(moves - free_moves, 0), -moves)
    rewards = take(incomes[0], cars[0]) + take(incomes[1], cars[1]) - moving
    profits = rent * (counts[:, None] - counts) - parking[:, None]
    stages = Stages(cars.reshape(2, size**2, -1), left, returned, xp.stack([profits] * 2), moving)
    return tuple(matmul(left, returned)), rewards, stages


def _capped_sum(rates: Float[Array, "2"], size: int) -> Float[Array, "2 N N"]:
    """For each site and each n, the law of min(n + X, size - 1), where X is Poisson."""
    mass, tail = poisson(rates, size)
    added = np.arange(size) - np.arange(size)[:, None]
    below_cap = xp.where(added >= 0, mass[:, added.clip(0)], 0)
    return xp.where(np.arange(size) == size - 1, tail[:, ::-1, None], below_cap)
