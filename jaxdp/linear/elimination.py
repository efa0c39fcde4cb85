"""Gaussian elimination that never subtracts (Grassmann, Taksar and Heyman 1985), on the host.

A pivot is the sum of a state's chances of leaving, and not 1 less its chance of staying. So every
number keeps its relative accuracy, however weakly the parts of a chain are joined.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

type Column = Shaped[np.ndarray, " S"]  # of long doubles or decimals
type Matrix = Any  # sparse, until elimination has filled it

# The states that go in one dense step.
_BLOCK = 128
# Limits that keep an elimination to about a minute and 2 GiB.
_MOST_DENSE, _MOST_ENTRIES, _MOST_WORK = 8192, 2**24, 2**30


class _Step(NamedTuple):
    gone: Int[np.ndarray, " G"]
    kept: Int[np.ndarray, " K"]
    into: Matrix  # [K, G]
    visits: Matrix  # [G, G], before the chain is next in a kept state
    out_of: Matrix  # [G, K]


class Elimination:
    """The factors of I - P, down to one root in each recurrent class.

    It takes the chances of moving between states and of ending, and ignores the diagonal. It raises
    MemoryError if it would take too long, and FloatingPointError if the chances underflow.
    """

    def __init__(self, moves: sparse.csr_array, exits: Column) -> None:
        classes = _count_classes(moves, exits)
        self._steps: list[_Step] = []
        # How far rounding may have moved the result, as a multiple of the unit roundoff.
        self.roundings = 0.0
        # A state that takes longer to leave stays, so that no chance that matters can underflow.
        exact = exits.dtype == object
        longest = 10**250 if exact else np.finfo(exits.dtype).max ** 0.8
        if exact:
            moves = np.vectorize(type(exits[0]))(moves.toarray())
        moves, states, work = moves.astype(exits.dtype), np.arange(len(exits)), 0
        # The expected time of one move of the chain that is left.
        times = 0 * exits + 1
        while True:
            moves = _without_diagonal(moves)
            leaving = moves.sum(1) + exits
            if not (ready := times <= longest * leaving).any():
                break
            if sparse.issparse(moves) and _is_full(moves):
                moves = moves.toarray()
            if sparse.issparse(moves):
                gone, fill = _independent(moves, ready)
                work += moves.nnz + fill
                if work > _MOST_WORK or moves.nnz + fill > _MOST_ENTRIES:
                    raise MemoryError("the chain is too large to eliminate")
                visits, width = sparse.diags_array(1 / leaving[gone]), np.diff(moves.indptr).max()
            else:
                gone, visits = _block(moves, exits, times, np.flatnonzero(ready)[:_BLOCK], longest)
                width = len(gone) * len(states)
            # Each share is a ratio of sums of products of one chance from each row.
            self.roundings += 4.0 * len(states) * (width + 4)
            kept = np.delete(np.arange(len(states)), gone)
            rows = moves[kept]
            step = _Step(states[gone], states[kept], rows[:, gone], visits, moves[gone][:, kept])
            self._steps.append(step)
            through = step.into @ visits
            moves, states = rows[:, kept] + through @ step.out_of, step.kept
            exits, times = (x[kept] + through @ x[gone] for x in (exits, times))
        if len(states) != classes:
            raise FloatingPointError("a chance of leaving is below the range of its type")
        self.roots, self._cycles = states, times

    def long_run_mean(self, rewards: Column) -> Column:
        """Each state's gain."""
        gains = 0 * rewards
        gains[self.roots] = self._forward(rewards)[self.roots] / self._cycles
        return self._back(gains)

    def until_root(self, rewards: Column) -> Column:
        """What each state earns before it reaches a root or ends."""
        totals = self._forward(rewards)
        totals[self.roots] *= 0
        return self._back(totals)

    def visits(self, start: Column) -> Column:
        """The expected visits to each state, of a chain that has no roots."""
        return self._back(self._forward(start, transposed=True), transposed=True)

    def shares(self, start: Column) -> Column:
        """The share of time in each state in the long run."""
        shares = 0 * start
        shares[self.roots] = self._forward(start, transposed=True)[self.roots] / self._cycles
        return self._back(shares, transposed=True)

    def _forward(self, x: Column, transposed: bool = False) -> Column:
        x = x.copy()
        for gone, kept, into, visits, out_of in self._steps:
            x[kept] += x[gone] @ visits @ out_of if transposed else into @ (visits @ x[gone])
        return x

    def _back(self, x: Column, transposed: bool = False) -> Column:
        for gone, kept, into, visits, out_of in reversed(self._steps):
            if transposed:
                x[gone] = (x[gone] + x[kept] @ into) @ visits
            else:
                x[gone] = visits @ (x[gone] + out_of @ x[kept])
        return x


def _count_classes(moves: sparse.csr_array, exits: Column) -> int:
    count, labels = csgraph.connected_components(moves > 0, connection="strong")
    tails, heads = (labels[x] for x in moves.nonzero())
    return count - len(np.union1d(tails[tails != heads], labels[exits > 0]))


def _without_diagonal(moves: Matrix) -> Matrix:
    if sparse.issparse(moves):
        return (moves - sparse.diags_array(moves.diagonal())).tocsr()
    moves[np.diag_indices(len(moves))] *= 0
    return moves


def _is_full(moves: sparse.csr_array) -> bool:
    size = moves.shape[0]
    # Only doubles have a fast dense product.
    share = 50 if moves.dtype == np.float64 else 4
    return size <= _BLOCK or (size <= _MOST_DENSE and share * moves.nnz > size**2)


def _independent(
    moves: sparse.csr_array, ready: Bool[np.ndarray, " S"]
) -> tuple[Int[np.ndarray, " G"], float]:
    """States that add fewer entries than any neighbour (Markowitz 1957), and how many they add."""
    tails, heads = moves.tocoo(copy=False).coords
    fill = np.diff(moves.indptr) * np.bincount(heads, minlength=len(ready)).astype(float)
    # Without chance, a chain whose states all cost about the same would lose one at a time.
    keys = np.where(ready, (fill + 1) * np.random.default_rng(0).uniform(1, 2, len(fill)), np.inf)
    chosen = ready.copy()
    chosen[np.where(keys[tails] > keys[heads], tails, heads)] = False
    return np.flatnonzero(chosen), fill[chosen].sum()


def _block(
    moves: Matrix, exits: Column, times: Column, block: Int[np.ndarray, " B"], longest: Any
) -> tuple[Int[np.ndarray, " G"], Matrix]:
    """Those of some states that can go, and their visits to each other, by Gauss-Jordan."""
    size, rows = len(block), moves[block]
    away = np.delete(rows, block, 1).sum(1) + exits[block]
    columns = rows[:, block], away, times[block], np.eye(size, dtype=int)
    table = np.column_stack(columns).astype(exits.dtype)
    done: list[int] = []
    for state, row in enumerate(table):
        row[state] *= 0
        if row[size + 1] <= longest * (pivot := row[: size + 1].sum()) or not done:
            row /= pivot
            (arriving,) = np.nonzero(table[:, state])
            table[arriving] += table[arriving, state, None] * row
            table[arriving, state] *= 0
            done.append(state)
    return block[done], table[done, size + 2 :][:, done]
