"""What users write in NumPy and SciPy where no peer library has the function."""

from collections.abc import Callable

import numpy as np
from scipy import optimize, sparse

from .. import arrays
from ..arrays import Arrays
from ..protocol import ACCURACY

THETA, LEVEL = -0.5, 0.5


def relative_values(expect: Callable, rewards: np.ndarray, discount: float) -> np.ndarray:
    """Value iteration with span bounds, for any `expect` that constants pass through.

    At discount 1 it gives the gain.
    """

    def backup(values: np.ndarray) -> np.ndarray:
        return (rewards + discount * expect(values).reshape(rewards.shape)).max(1)

    return arrays.iterated_values(backup, len(rewards), discount, ACCURACY)


def entropic(model: Arrays) -> Callable:
    """One product a backup. It would underflow if values were over 1,400 apart."""
    return lambda x: x.min() + np.log(model.matrix @ np.exp(THETA * (x - x.min()))) / THETA


def cvar(model: Arrays) -> Callable:
    dense = not sparse.issparse(model.matrix)
    chances, successors = (model.matrix, None) if dense else arrays.padded(model.matrix)

    def expect(values: np.ndarray) -> np.ndarray:
        outcomes = values[None] if dense else values[successors]
        order = outcomes.argsort(1)
        ranked = chances[:, order[0]] if dense else np.take_along_axis(chances, order, 1)
        weights = np.diff(np.minimum(ranked.cumsum(1), LEVEL), prepend=0) / LEVEL
        return np.vecdot(weights, np.take_along_axis(outcomes, order, 1))

    return expect


def stages(step: Callable, first: np.ndarray, horizon: int) -> np.ndarray:
    rows = [first]
    for _ in range(horizon):
        rows.append(step(rows[-1]))
    return np.array(rows)


def with_ending(model: Arrays, discounts: np.ndarray) -> Arrays:
    """What each state's discount takes away leads to one more state, which pays nothing."""
    actions = model.rewards.shape[1]
    kept = np.repeat(discounts, actions)[:, None]
    if sparse.issparse(model.matrix):
        blocks = [[model.matrix.multiply(kept), 1 - kept], [None, np.ones((actions, 1))]]
        matrix = sparse.bmat(blocks, "csr")
    else:
        last = np.eye(1, len(discounts) + 1, len(discounts)).repeat(actions, 0)
        matrix = np.vstack([np.hstack([model.matrix * kept, 1 - kept]), last])
    return Arrays(matrix, np.pad(model.rewards, ((0, 1), (0, 0))))


def linear_program(model: Arrays, costs: np.ndarray, limit: float, discount: float) -> Callable:
    """Over occupancies from an even start, scaled to about 1 to suit HiGHS's tolerances."""
    size, actions = model.rewards.shape
    leaving = sparse.kron(sparse.eye_array(size), np.ones((1, actions)))
    flow = sparse.csc_array(leaving - discount * model.matrix.T)
    program = -model.rewards.ravel(), costs.reshape(1, -1), [size * limit], flow, np.ones(size)
    return lambda method: -optimize.linprog(*program, method=method).fun / size
