"""Models as plain arrays, built without jaxdp, and their exact solutions for reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import spsolve

_TIGHT = 1e-9


class Arrays(NamedTuple):
    """Row s * A + a of the matrix is a pair's. A reward of -inf forbids it."""

    matrix: np.ndarray | sparse.csr_matrix
    rewards: np.ndarray

    def q_values(self, values: np.ndarray, discount: float) -> np.ndarray:
        return self.rewards + discount * (self.matrix @ values).reshape(self.rewards.shape)

    def chain(self, policy: np.ndarray) -> tuple[np.ndarray | sparse.csr_matrix, np.ndarray]:
        pairs = np.arange(len(policy)) * self.rewards.shape[1] + policy
        return self.matrix[pairs], self.rewards.ravel()[pairs]


def from_successors(successors: np.ndarray, chances: np.ndarray, rewards: np.ndarray) -> Arrays:
    """From successors [S, A, K], and probabilities that broadcast to them."""
    width = successors.shape[-1]
    entries = np.broadcast_to(chances, successors.shape).flatten(), successors.ravel()
    starts = np.arange(0, successors.size + 1, width)
    matrix = sparse.csr_matrix((*entries, starts), shape=(rewards.size, len(rewards)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return Arrays(matrix, rewards)


def padded(matrix: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Each row's probabilities and successors, filled up with zeros to one width."""
    lengths = np.diff(matrix.indptr)
    filled = np.arange(lengths.max()) < lengths[:, None]
    tables = np.zeros(filled.shape), np.zeros(filled.shape, np.int32)
    tables[0][filled], tables[1][filled] = matrix.data, matrix.indices
    return tables


def dense_random(states: int, actions: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    matrix = rng.random((states * actions, states))
    matrix /= matrix.sum(1, keepdims=True)
    return Arrays(matrix, rng.random((states, actions)))


def sparse_random(states: int, actions: int, successors: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    chances = rng.random((states, actions, successors))
    chances /= chances.sum(-1, keepdims=True)
    reached = rng.integers(states, size=chances.shape, dtype=np.int32)
    return from_successors(reached, chances, rng.random((states, actions)))


def grid(side: int, seed: int, walls: float = 0.15) -> Arrays:
    """Moves cost 1 and slip to each side with probability 0.1, until the last cell is reached.

    Walls, and cells that they cut off from the goal, absorb for nothing, so all totals are finite.
    """
    from scipy.ndimage import label

    free = np.random.default_rng(seed).random((side, side)) >= walls
    free[-3:] = True
    regions = label(free)[0]
    free = (regions == regions[-1, -1]).ravel()
    cells = np.arange(side * side, dtype=np.int32)
    padded = np.pad(cells.reshape(side, side), 1, mode="edge")
    around = padded[:-2, 1:-1], padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2]
    moved = np.stack(around, -1).reshape(-1, 4)
    playing = free & (cells != cells[-1])
    moved = np.where(free[moved] & playing[:, None], moved, cells[:, None])
    slips = (np.arange(4)[:, None] + [0, 1, 3]) % 4
    rewards = np.repeat(-1.0 * playing[:, None], 4, 1)
    return from_successors(moved[:, slips], np.array([0.8, 0.1, 0.1]), rewards)


def jacks(
    move_cost: float = 2, rent: float = 10, requests_1: float = 3, requests_2: float = 4
) -> Arrays:
    cars, moves = np.arange(21), np.arange(-5, 6)

    def filled(rate: float) -> np.ndarray:
        mass = np.exp(special.xlogy(cars, rate) - rate - special.gammaln(cars + 1))
        law = np.triu(mass[cars - cars[:, None]])
        law[:, -1] = 1 - law[:, :-1].sum(1)
        return law

    left = [filled(rate)[::-1, ::-1] for rate in (requests_1, requests_2)]
    first, second = cars.repeat(21)[:, None] - moves, np.tile(cars, 21)[:, None] + moves
    allowed = (np.minimum(first, second) >= 0) & (np.maximum(first, second) <= 20)
    first, second = first.clip(0, 20), second.clip(0, 20)
    rented = (cars - left[0] @ cars)[first] + (cars - left[1] @ cars)[second]
    both = np.kron(left[0] @ filled(3), left[1] @ filled(2))
    rewards = np.where(allowed, rent * rented - move_cost * np.abs(moves), -np.inf)
    return Arrays(both[(21 * first + second).ravel()], rewards)


def exact_values(model: Arrays, discount: float) -> np.ndarray:
    """Policy iteration with direct solves, from a start that a few backups have made sensible."""
    states = np.arange(len(model.rewards))
    values = np.zeros(len(states))
    for _ in range(int(4 * len(states) ** 0.5) if sparse.issparse(model.matrix) else 3):
        values = model.q_values(values, discount).max(1)
    policy = model.q_values(values, discount).argmax(1)
    while True:
        values = evaluate(*model.chain(policy), discount)
        q = model.q_values(values, discount)
        better = q.max(1) > q[states, policy] + 1e-14 * np.abs(values).max()
        if not better.any():
            return values
        policy = np.where(better, q.argmax(1), policy)


def evaluate(
    chain: np.ndarray | sparse.csr_matrix, rewards: np.ndarray, discount: float
) -> np.ndarray:
    if not sparse.issparse(chain):
        return np.linalg.solve(np.eye(len(rewards)) - discount * chain, rewards)
    # Absorbing states that pay nothing would make the system singular at discount 1.
    moving = sparse.diags(1.0 * ((chain.diagonal() < 1 - 1e-12) | (rewards != 0)))
    return spsolve((sparse.identity(len(rewards)) - discount * moving @ chain).tocsc(), rewards)


def iterated_values(
    backup: Callable[[np.ndarray], np.ndarray], size: int, discount: float, error: float = _TIGHT
) -> np.ndarray:
    """Value iteration with span bounds, for models too large to factorise. At 1, the gain."""
    values = np.zeros(size)
    weight = discount / (1 - discount) if discount < 1 else 1
    while True:
        improved = backup(values)
        low, high = np.min(improved - values), np.max(improved - values)
        if weight * (high - low) < 2 * error:
            return weight * (low + high) / 2 + (improved if discount < 1 else 0)
        values = improved - improved[0]


def mixed_values(model: Arrays, discount: float) -> np.ndarray:
    def backup(values: np.ndarray) -> np.ndarray:
        return model.q_values(values, discount).max(1)

    return iterated_values(backup, len(model.rewards), discount)
