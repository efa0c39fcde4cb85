"""Turn each constructor's arguments into a transition and rewards, checking types and shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.backends import fetch, is_traced, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model.layouts import refuse_foreign, shape_hint
from jaxdp.model.space import Space, SpaceLike
from jaxdp.transitions import Dense, Factored, Transition
from jaxdp.transitions.base import float_dtype
from jaxdp.transitions.layout import lay_out

MAX_PAIRS = 2**31 - 1


class Parts(NamedTuple):
    """A model before validation. Its rewards are [S, A], or [S, A, S'] with a dense transition."""

    transition: Transition
    rewards: Any
    outcomes: Any = None
    averaging: tuple[Any, Any] = (0.0, 0.0)  # the last two fields of `Rounding`
    state_shape: tuple[int, ...] | None = None
    merged: int = 0  # the most probabilities that were added to make one entry
    flaw: Callable[[int, int], str] | None = None  # speaks in place of the transition's
    # Given if the transition comes from a valid model, whose termination it keeps.
    row_error: Any = None
    invalid: Any = False  # a traced flag, for a fault that the numbers don't show


def numbers(name: str, values: Any) -> Any:
    """An array of real numbers, in NumPy unless it is traced or on an accelerator."""
    if is_traced(values) or (isinstance(values, jax.Array) and not on_cpu()):
        array: Any = jnp.asarray(values)
    else:
        try:
            array = np.asarray(values)
        except ValueError:
            raise ValueError(f"the rows of {name} differ in length") from None
    if array.dtype.kind not in "biuf":
        found = type(values).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name} must be an array of real numbers, not {found}")
    return array


def floats(name: str, values: Any, *others: Any) -> Any:
    """An array of floats. Integers and lists have no precision, and take that of `others`."""
    array = numbers(name, values)
    precise = array.dtype.kind == "f" and not isinstance(values, list | tuple)
    dtype = jnp.promote_types(float_dtype(array if precise else others), np.float32)
    return array.astype(dtype, copy=False)


def owned(tree: Any) -> Any:
    """Copy NumPy arrays that the model keeps as they are: on CPU, JAX may share their memory."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def dense(transitions: ArrayLike, rewards: ArrayLike) -> Parts:
    refuse_foreign(transitions)
    probabilities = floats("transitions", transitions, rewards)
    shape = probabilities.shape
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        hint = shape_hint(shape, rewards)
        raise ValueError(f"transitions must have shape [S, A, S'], not {shape}{hint}")
    rewards = floats("rewards", rewards, probabilities)
    if rewards.shape not in (shape[:2], shape):
        raise ValueError(f"rewards must have shape {shape[:2]} or {shape}, not {rewards.shape}")
    require_memory(
        2 * (probabilities.nbytes + rewards.nbytes),
        f"a dense model of {shape[0]:,} states and {shape[1]:,} actions",
        "use MDP.from_sparse, MDP.from_factored or MDP.from_function",
    )
    return Parts(Dense(probabilities), rewards)


def sparse(matrix: Any, rewards: ArrayLike, mask: Any, terminal: Any) -> Parts:
    probabilities, rows, columns = entries_of(matrix)
    rewards = floats("rewards", rewards, probabilities)
    check_entries(matrix, rows, columns, rewards)
    num_states = len(rewards)
    require_memory(
        24 * (rewards.size + len(rows)),
        f"a sparse model of {num_states:,} states and {len(rows):,} entries",
        "MDP.from_function streams its transitions, and MDP.from_factored needs no list of them",
    )

    # The layout is concrete, so it keeps the rows that only traced arguments rule out.
    known = [None if is_traced(x) else x for x in (mask, terminal)]
    used = in_use(np.zeros(rewards.shape) if is_traced(rewards) else rewards, *known)
    rows, columns = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return Parts(lay_out(probabilities, rows, columns, used), rewards)


def in_use(rewards: Float[Any, "S A"], mask: Any, terminal: Any) -> Bool[Any, "S A"]:
    """Options of the wrong shape or type are left for validation to refuse."""
    used = fetch(rewards) != -np.inf
    for name, given, size in ("mask", mask, used.size), ("terminal", terminal, len(used)):
        if given is not None and (flags := fetch(numbers(name, given))).size == size:
            used = used & ((flags != 0) if name == "mask" else flags == 0).reshape(len(used), -1)
    return used


def check_entries(matrix: Any, rows: np.ndarray, columns: np.ndarray, rewards: Any) -> None:
    if rewards.ndim != 2 or 0 in rewards.shape:
        raise ValueError(f"rewards must have shape [S, A], not {rewards.shape}")
    check_size(*rewards.shape)
    shape = rewards.size, len(rewards)
    if getattr(matrix, "shape", shape) != shape:
        raise ValueError(
            f"for rewards of shape {rewards.shape} the matrix must have shape (S * A, S) = "
            f"{shape}, not {matrix.shape}"
        )
    for name, index, size in ("row", rows, shape[0]), ("column", columns, shape[1]):
        if index.size and not 0 <= index.min() <= index.max() < size:
            entry = np.argmax((index < 0) | (index >= size))
            raise ValueError(f"entry {entry} has {name} {index[entry]}, outside 0 to {size - 1}")


def is_sparse(matrix: Any) -> bool:
    """Whether it is given as to `from_sparse`."""
    match matrix:
        case tuple((_, tuple((rows, _)))):
            return np.ndim(rows) == 1 and np.ndim(matrix[0]) == 1
    return hasattr(matrix, "tocsr")


def entries_of(matrix: Any) -> tuple[Any, Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    if hasattr(matrix, "tocsr"):
        entries = matrix.tocsr().tocoo(copy=False)
        matrix = entries.data, (entries.row, entries.col)
    match matrix:
        case (probabilities, (rows, columns)):
            probabilities = floats("probabilities", probabilities)
        case _:
            raise TypeError(
                "the matrix must be a SciPy sparse matrix or (probabilities, (rows, columns)); "
                "for an array, use MDP.from_dense"
            )
    if is_traced(rows, columns):
        raise TypeError("rows and columns fix the layout and can't be traced; build them in NumPy")
    rows, columns = np.asarray(rows), np.asarray(columns)
    if rows.dtype.kind not in "iu" or columns.dtype.kind not in "iu":
        raise TypeError(f"rows and columns must be integers, not {rows.dtype} and {columns.dtype}")
    if not (rows.ndim == 1 and probabilities.shape == rows.shape == columns.shape):
        raise ValueError(
            "probabilities, rows and columns must be flat and equally long, not "
            f"{probabilities.shape}, {rows.shape} and {columns.shape}"
        )
    if not is_traced(probabilities):
        probabilities = np.asarray(probabilities)
    return probabilities, rows, columns


def factored(
    post_states: Sequence[ArrayLike],
    matrices: Sequence[ArrayLike | None],
    rewards: ArrayLike,
    states: SpaceLike | None,
) -> Parts:
    if not 0 < len(matrices) == len(post_states):
        raise ValueError(
            "give one post-decision index and one matrix for each state axis, not "
            f"{len(post_states)} and {len(matrices)}"
        )
    factors = [m if m is None else floats(f"matrix {i}", m) for i, m in enumerate(matrices)]
    rewards = floats("rewards", rewards, *jax.tree.leaves(factors))
    if rewards.ndim == len(factors) + 1:
        state_shape = rewards.shape[:-1]
    elif rewards.ndim == 2 and states is not None:
        state_shape = Space.of(states, "state").shape
    else:
        raise ValueError(
            f"with {len(factors)} state axes, rewards must have shape [*state shape, A], or "
            f"[S, A] along with `states`, not {rewards.shape}"
        )
    if len(state_shape) != len(factors) or math.prod(state_shape) != math.prod(rewards.shape[:-1]):
        raise ValueError(
            f"states of shape {state_shape} do not fit {len(factors)} matrices and rewards of "
            f"shape {rewards.shape}"
        )
    require_memory(
        40 * rewards.size,
        f"a factored model of {rewards.size:,} state-action pairs",
        "no kind holds much less, so use fewer of them",
    )
    check_size(math.prod(state_shape), rewards.shape[-1])
    for axis, (size, matrix) in enumerate(zip(state_shape, factors, strict=True)):
        if matrix is not None and matrix.shape[1:] != (size,):
            raise ValueError(f"matrix {axis} must have {size} columns, not shape {matrix.shape}")
    sizes = zip(state_shape, factors, strict=True)
    posts = math.prod(size if matrix is None else len(matrix) for size, matrix in sizes)
    if not 0 < posts <= MAX_PAIRS:
        raise ValueError(
            f"the matrices make {posts:,} post-decision states, not 1 to {MAX_PAIRS:,}"
        )
    require_memory(
        16 * posts, f"a model of {posts:,} post-decision states", "give the matrices fewer rows"
    )
    indices = [_indices(axis, index, rewards.shape) for axis, index in enumerate(post_states)]
    rewards = rewards.reshape(-1, rewards.shape[-1])
    return Parts(Factored.build(indices, factors, state_shape), rewards, state_shape=state_shape)


def _indices(axis: int, values: ArrayLike, shape: tuple[int, ...]) -> Int[Array, "S A"]:
    index = numbers(f"post-decision index {axis}", values)
    if index.dtype.kind not in "iu":
        raise TypeError(f"post-decision index {axis} must hold integers, not {index.dtype}")
    try:
        index = xp.broadcast_to(index, shape)
    except ValueError:
        raise ValueError(
            f"post-decision index {axis} has shape {index.shape}, which does not broadcast to "
            f"that of the rewards, {shape}"
        ) from None
    return index.reshape(-1, shape[-1])


def check_size(num_states: int, num_actions: int) -> None:
    if num_states * num_actions > MAX_PAIRS:
        raise MemoryError(
            f"{num_states:,} states with {num_actions:,} actions exceed the limit of "
            f"{MAX_PAIRS:,} state-action pairs"
        )
