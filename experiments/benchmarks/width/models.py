"""The models of the wide table: one of each kind at three sizes, and some awkward shapes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .. import arrays, sides
from ..arrays import Arrays

SIZES = {"small": 100, "medium": 3000, "large": 100_000}
_DENSE_SIZES = {100: 100, 3000: 1000, 100_000: 2500}


class Model(NamedTuple):
    arrays: Arrays  # for the peers
    build: Callable[[], Any]


def _plain(model: Arrays) -> Model:
    return Model(model, lambda: sides.as_mdp(model))


def _dense(states: int, seed: int) -> Model:
    return _plain(arrays.dense_random(_DENSE_SIZES[states], 6, seed))


def _random(actions: int, successors: int, states: int, seed: int) -> Model:
    return _plain(arrays.sparse_random(states, actions, successors, seed))


def _banded(states: int, seed: int, side: int | None = None) -> Model:
    """A torus, on which a move may slip to either side."""
    side = side or round(states**0.5)
    moves = np.array([1, side, -1, -side])[(np.arange(4)[:, None] + [0, 1, 3]) % 4]
    successors = (np.arange(states)[:, None, None] + moves) % states
    rewards = np.random.default_rng(seed).random((states, 4))
    return _plain(arrays.from_successors(successors, np.array([0.6, 0.2, 0.2]), rewards))


def _factored(states: int, seed: int) -> Model:
    """The action chooses one axis, and chance moves the other."""
    rng, shape = np.random.default_rng(seed), (states // 20, 20)
    chosen = rng.integers(shape[0], size=(*shape, 8), dtype=np.int32)
    weather, now = rng.dirichlet(np.ones(20), 20), np.arange(20)[:, None]
    rewards = rng.random((*shape, 8))
    successors = 20 * chosen.reshape(states, 8, 1) + np.arange(20, dtype=np.int32)
    chances = np.tile(weather, (shape[0], 1))[:, None]

    def build() -> Any:
        from jaxdp import MDP

        return MDP.from_factored((chosen, now), (None, weather), rewards)

    return Model(arrays.from_successors(successors, chances, rewards.reshape(states, 8)), build)


def _generated(states: int, seed: int) -> Model:
    """Streamed, which by default only a model too large to store would be."""

    def move(state: Any, action: Any, event: Any) -> Any:
        return (37 * state + 613 * action + 89 * event * event + event) % states

    rewards = np.random.default_rng(seed).random((states, 4))

    def build() -> Any:
        from jaxdp import MDP

        return MDP.from_function(
            lambda state, action, event: (move(state.s, action.a, event.e), 0.0),
            states={"s": states},
            actions={"a": 4},
            events={"e": 8},
            tabulate=False,
        ).replace(rewards=rewards)

    successors = move(*np.indices((states, 4, 8)))
    return Model(arrays.from_successors(successors, np.array(1 / 8), rewards), build)


def _chain(states: int, seed: int) -> Model:
    """Step left or right for certain, past a few cells that pay."""
    successors = (np.arange(states)[:, None, None] + [[-1], [1]]).clip(0, states - 1)
    prizes = np.random.default_rng(seed).random((2, states, 1))
    rewards = np.repeat(prizes[0] * (prizes[1] < 0.01), 2, 1)
    return _plain(arrays.from_successors(successors, np.ones(1), rewards))


def _queue(states: int, seed: int) -> Model:
    """Pay for a faster server, or for those who wait."""
    waiting, service = np.arange(states)[:, None], np.linspace(0.2, 0.6, 5)
    successors = np.broadcast_to(waiting[..., None] + [-1, 0, 1], (states, 5, 3))
    chances = np.stack([service, 0.65 - service, np.full(5, 0.35)], -1)
    rewards = -waiting / 100 - (1 + seed % 3) * service**2
    return _plain(arrays.from_successors(successors.clip(0, states - 1), chances, rewards))


def _uneven(states: int, seed: int) -> Model:
    """Rows whose lengths follow Zipf's law."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(4 * states), np.minimum(rng.zipf(1.8, 4 * states), states))
    weights = rng.random(len(rows))
    entries = (
        weights / np.bincount(rows, weights)[rows],
        (rows, rng.integers(states, size=len(rows))),
    )
    matrix = sparse.csr_matrix(entries, (4 * states, states))
    return _plain(Arrays(matrix, rng.random((states, 4))))


def _float32(states: int, seed: int) -> Model:
    narrow = Arrays(*(x.astype(np.float32) for x in arrays.sparse_random(states, 6, 8, seed)))
    return _plain(narrow)


KINDS: dict[str, Callable[[int, int], Model]] = {
    "dense": _dense,
    "sparse": functools.partial(_random, 6, 8),
    "banded": _banded,
    "factored": _factored,
    "streamed": _generated,
}
# How to make each shape, and its states at the small, medium and large size.
SHAPES: dict[str, tuple[Callable[[int, int], Model], tuple[int, ...]]] = {
    "2 actions": (functools.partial(_random, 2, 8), (100, 3000, 100_000)),
    "500 actions": (functools.partial(_random, 500, 4), (100, 1000, 8000)),
    "1 successor": (functools.partial(_random, 4, 1), (100, 3000, 100_000)),
    "1,000 successors": (functools.partial(_random, 2, 1000), (100, 2000, 10_000)),
    "deterministic chain": (_chain, (100, 3000, 20_000)),
    "far offsets": (lambda states, seed: _banded(states, seed, states // 4), (100, 3000, 20_000)),
    "queue": (_queue, (100, 3000, 100_000)),
    "uneven rows": (_uneven, (100, 3000, 30_000)),
    "float32": (_float32, (100, 3000, 100_000)),
}
