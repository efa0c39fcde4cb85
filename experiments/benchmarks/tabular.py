"""Discounted models that every side is given as a dense array or a SciPy matrix."""

import functools
from collections.abc import Iterator

import numpy as np

from . import arrays, sides
from .protocol import Row
from .sides import given

_ours = functools.partial(sides.ours, sides.as_mdp, "solve")


def rows(seed: int, quick: bool) -> Iterator[Row]:
    yield from _dense(seed, quick)
    for name, states, width, target in ("sparse", 100_000, 20, 2.5), ("wide", 5000, 600, 2):
        states = 1000 if quick else states
        peers = sides.quantecon(given, 0.99, (5, 3, 10, 2)), sides.mdpsolver(given, 0.99)
        yield Row(
            name,
            f"random sparse, {states:,} × 5, {width} successors, discount 0.99",
            [_ours(0.99), *peers],
            lambda model: arrays.mixed_values(model, 0.99),
            functools.partial(arrays.sparse_random, states, 5, width, seed),
            target=target,
        )
    side = 20 if quick else 300
    for discount in 0.99, 0.999:
        yield Row(
            f"grid-{discount}",
            f"{side}×{side} grid with walls and slips, as a SciPy matrix, discount {discount}",
            [_ours(discount), sides.quantecon(given, discount, (20, 10, 50, 100))],
            functools.partial(arrays.exact_values, discount=discount),
            lambda: arrays.grid(side, seed),
            target=5,
        )
    yield from _hard_shapes(100 if quick else 10_000, seed)


def _dense(seed: int, quick: bool) -> Iterator[Row]:
    states, count = (50, 16) if quick else (1000, 256)
    model = functools.partial(arrays.dense_random, states, 10, seed)
    steps = 3, 1, 2, 5, 10, None
    for discount in 0.9, 0.9999:
        yield Row(
            f"dense-{discount}",
            f"dense random, {states:,} × 10, discount {discount}",
            [_ours(discount), sides.quantecon(given, discount, steps)],
            functools.partial(arrays.mixed_values, discount=discount),
            model,
            target=2,
        )
    discounts, sample = np.linspace(0.5, 0.99, count), sides.spread(count, 8)
    yield Row(
        "dense-discounts",
        f"dense random, {states:,} × 10, {count} discounts from 0.5 to 0.99",
        [
            _ours(discounts, read=lambda result: result.values[sample]),
            sides.quantecon(given, discounts[sample], steps[:-1], scale=8),
        ],
        lambda model: [arrays.mixed_values(model, discount) for discount in discounts[sample]],
        model,
        target=60,
    )


def _hard_shapes(size: int, seed: int) -> Iterator[Row]:
    """Chains that mix so slowly that only a direct solve is quick."""
    discount, here = 0.999999, np.arange(size)[:, None, None]
    rewards = np.random.default_rng(seed).random((size, 2))
    far_end = np.repeat(1.0 * (here[:, 0] == size - 1), 2, 1)
    shapes = {
        "ring": ((here + [[1], [1]]) % size, [1.0], rewards),
        "corridor": ((here + [[-1, 1], [1, -1]]).clip(0, size - 1), [0.6, 0.4], far_end),
        "self-loops": ((here + [[0, 1], [0, 2]]) % size, [0.999, 0.001], rewards),
    }
    for name, shape in shapes.items():
        yield Row(
            f"hard-{name}",
            f"{name}, {size:,} states, discount {discount}, to 1e-8 of the largest value",
            [_ours(discount), sides.quantecon(given, discount, [None])],
            functools.partial(arrays.exact_values, discount=discount),
            functools.partial(arrays.from_successors, *shape),
            accuracy=1e-8,
            relative=True,
            target=1,
        )
