"""Models in the forms of QuantEcon and pymdptoolbox. Neither library has to be installed."""

from typing import Any, Unpack

import numpy as np
lazy from scipy import sparse

from jaxdp._internal.memory import require_memory
from jaxdp.interop.steps import from_steps
from jaxdp.model import MDP, inputs
from jaxdp.model.mdp import Options


def from_quantecon(ddp: Any, **options: Unpack[Options]) -> MDP:
    """The model of a `quantecon.markov.DiscreteDP`, in either form, dense or sparse.

    Pairs that it leaves out are forbidden, and its `state_values` and `action_values` become
    labels. A model holds no discount: solve it at `ddp.beta`.

    Examples:
        >>> from quantecon.markov import DiscreteDP
        >>> transitions = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]
        >>> ddp = DiscreteDP([[5, 10], [-1, -np.inf]], transitions, 0.95)
        >>> print(jaxdp.from_quantecon(ddp).mask)
        [[ True  True]
         [ True False]]
    """
    if not all(hasattr(ddp, name) for name in ("R", "Q", "s_indices", "a_indices")):
        raise TypeError(f"from_quantecon takes a DiscreteDP, not {type(ddp).__name__}")
    state_values, action_values = (getattr(ddp, f"{x}_values", None) for x in ("state", "action"))
    labels: Options = {"states": _labels(state_values), "actions": _labels(action_values)}
    options = labels | options
    if ddp.s_indices is None:
        return MDP.from_dense(ddp.Q, ddp.R, **options)
    entries = sparse.coo_array(ddp.Q)
    num_actions = int(np.max(ddp.a_indices)) + 1
    if action_values is not None and options["actions"] is labels["actions"]:
        num_actions = len(action_values)
    shape = entries.shape[1], num_actions
    inputs.check_size(*shape)
    require_memory(
        32 * shape[0] * shape[1],
        f"a model of {shape[0]:,} states and {shape[1]:,} actions",
        "number the actions from 0 without gaps",
    )
    pairs = np.ravel_multi_index((ddp.s_indices, ddp.a_indices), shape)
    listed = np.asarray(inputs.floats("R", ddp.R, entries.data))
    rewards = np.full(shape, -np.inf, listed.dtype)
    rewards.flat[pairs] = listed
    probabilities = inputs.floats("Q", entries.data, listed)
    return MDP.from_sparse((probabilities, (pairs[entries.row], entries.col)), rewards, **options)


def from_mdptoolbox(transitions: Any, rewards: Any, **options: Unpack[Options]) -> MDP:
    """A model from pymdptoolbox's P and R.

    Args:
        transitions: an array [A, S, S'], or a list, tuple or object array of one matrix [S, S']
            for each action. The model is sparse if any of them is.
        rewards: [S], [S, A], a list of one vector [S] for each action, or [A, S, S'] in any form
            that the transitions may take.

    Examples:
        >>> from mdptoolbox.example import forest
        >>> print(jaxdp.solve(jaxdp.from_mdptoolbox(*forest()), 0.9).values.round(3))
        [26.244 29.484 33.484]
    """
    matrices = _unpacked("P", transitions)
    shape = _shape("P", matrices)
    if len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        swapped = len(shape) == 3 and shape[0] == shape[2]
        hint = "; if it is [S, A, S'], use MDP.from_dense" if swapped else ""
        raise ValueError(f"P must have shape [A, S, S'], not {shape}{hint}")
    num_actions, num_states, _ = shape
    paid = _unpacked("R", _vectors_as_columns(rewards, num_states, num_actions))
    size, reward_shape = (num_states, num_actions), _shape("R", paid)
    if reward_shape not in (size[:1], size, shape):
        raise ValueError(f"R must have shape {size[:1]}, {size} or {shape}, not {reward_shape}")
    if len(reward_shape) == 1:
        paid = paid[:, None].repeat(num_actions, 1)

    if not isinstance(matrices, list):
        if isinstance(paid, list):
            paid = np.stack([matrix.toarray() for matrix in paid])
        paid = paid.swapaxes(0, 1) if len(reward_shape) == 3 else paid
        return MDP.from_dense(matrices.swapaxes(0, 1), paid, **options)

    inputs.check_size(*size)
    blocks = [matrix.tocoo() for matrix in matrices]
    rows = np.concatenate([x.row.astype(np.int64) * num_actions + a for a, x in enumerate(blocks)])
    successors = np.concatenate([block.col for block in blocks])
    probabilities = np.concatenate([block.data for block in blocks])
    if len(reward_shape) < 3:
        entries = inputs.floats("P", probabilities, paid), (rows, successors)
        return MDP.from_sparse(entries, paid, **options)
    listed = np.concatenate([paid[a][x.row, x.col] for a, x in enumerate(blocks) if x.nnz] or [[]])
    probabilities = inputs.floats("P", probabilities, listed)
    listed = inputs.floats("R", listed, probabilities)
    return from_steps(size, rows, successors, probabilities, listed, **options)


def _labels(values: np.ndarray | None) -> Any:
    """Rows become text. Values that repeat can't tell states apart, so indices stand for them."""
    if values is None:
        return None
    if values.ndim > 1:
        rows = values.reshape(len(values), -1).tolist()
        values = np.array([row[0] if len(row) == 1 else str(tuple(row)) for row in rows])
    return values if len(np.unique(values)) == len(values) else None


def _vectors_as_columns(rewards: Any, num_states: int, num_actions: int) -> Any:
    """[S, A] from a list of a vector for each action. Other forms are left alone."""
    is_list = isinstance(rewards, list | tuple) or getattr(rewards, "dtype", None) == np.dtype("O")
    if not is_list or getattr(rewards, "ndim", 1) != 1 or len(rewards) != num_actions:
        return rewards
    # pymdptoolbox takes only arrays there. A square of plain lists is a typed table [S, A].
    if num_states == num_actions and not all(hasattr(vector, "shape") for vector in rewards):
        return rewards
    if not {np.shape(x) for x in rewards} <= {(num_states,), (num_states, 1), (1, num_states)}:
        return rewards
    return np.column_stack([np.ravel(x.toarray() if sparse.issparse(x) else x) for x in rewards])


def _unpacked(name: str, given: Any) -> Any:
    """A dense array, or a list of sparse matrices."""
    if sparse.issparse(given):
        if name == "P":
            raise TypeError(
                "P must hold one matrix for each action; for one matrix with a row for each "
                "state-action pair, use MDP.from_sparse"
            )
        return given.toarray()
    if isinstance(given, np.ndarray) and given.dtype == object and given.ndim:
        given = list(given)
    if isinstance(given, list | tuple) and any(map(sparse.issparse, given)):
        return [sparse.csr_array(matrix) for matrix in given]
    return inputs.numbers(name, given)


def _shape(name: str, unpacked: Any) -> tuple[int, ...]:
    if not isinstance(unpacked, list):
        return unpacked.shape
    first = unpacked[0].shape
    for action, matrix in enumerate(unpacked):
        if matrix.shape != first:
            raise ValueError(
                f"{name}[{action}] has shape {matrix.shape}, but {name}[0] has {first}"
            )
    return len(unpacked), *first
