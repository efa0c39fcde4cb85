"""List the steps of a model of any kind, and what they pay, in arrays on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
lazy from scipy import sparse
lazy from scipy.sparse import csr_array

from jaxdp._internal.backends import is_traced, to_device
from jaxdp._internal.compilation import compiled
from jaxdp._internal.memory import require_memory
from jaxdp.model import MDP
from jaxdp.model.listing import Listing, is_listed, listing_of
from jaxdp.model.mdp import terminal_of
from jaxdp.model.stages import Paths
from jaxdp.transitions import Transition

_BLOCK = 2**21
_BYTES_PER_ENTRY = 64  # at the peak of listing
# With no more rewards than this for each step, a list is about as large as the model.
_FEW_REWARDS = 4


def require_sound(mdp: MDP, purpose: str) -> None:
    if is_traced(mdp):
        raise TypeError(f"can't {purpose} a traced model; do so outside jit, vmap and grad")
    if any(np.isnan(np.asarray(x)).any() for x in jax.tree.leaves((mdp.rounding.rows, mdp.start))):
        raise ValueError(
            f"can't {purpose} an invalid model; build it from concrete arrays to see its fault"
        )


def used_pairs(mdp: MDP) -> Bool[np.ndarray, "S A"]:
    return np.asarray(mdp.mask) & ~terminal_of(mdp)[:, None]


def matrix_of(mdp: MDP, limit: int) -> csr_array | None:
    """The probabilities (S * A, S) of the pairs in use, in float64 and in sorted order.

    None if the model stores no such list, and making one means computing over `limit` numbers.
    """
    used = used_pairs(mdp)
    matrix = _matrix(mdp.transition, used, limit)
    if matrix is None:
        return None
    matrix.sum_duplicates()
    lengths = np.diff(matrix.indptr)
    matrix.data[~used.ravel().repeat(lengths)] = 0
    if not mdp.transition.stores_rows:
        # Such kinds keep the factors that rescale their rows apart, or can't rescale at all.
        mass = 1 if mdp.termination is None else 1 - np.asarray(mdp.termination, float).ravel()
        sums = matrix.sum(1)
        matrix.data *= (mass / np.where(sums > 0, sums, np.inf)).repeat(lengths)
    matrix.eliminate_zeros()
    return matrix


def _matrix(transition: Transition, used: np.ndarray, limit: int) -> csr_array | None:
    num_states, num_actions = transition.shape
    host, pairs = jax.device_get(transition), num_states * num_actions
    if (array := host.as_array()) is not None:
        _require_room(int(np.count_nonzero(array)))
    # An entry takes far more memory than a number that is computed and then merged with others.
    room = np.inf if host.stores_rows else limit if host.as_factors() is None else limit / 16
    if not host.stores_rows:
        host = host.rescale(used.astype(host.dtype)) or host
    if (matrix := host.to_scipy(room)) is not None:
        return matrix
    if pairs * num_states > limit:
        return None
    length, blocks = min(num_states, max(1, _BLOCK // pairs)), []
    for first in range(0, num_states, length):
        columns = np.asarray(_columns(transition, np.arange(first, first + length)))
        blocks.append(sparse.csr_array(columns[: num_states - first], dtype=float))
        _require_room(sum(block.nnz for block in blocks))
    return sparse.vstack(blocks).T.tocsr()


@compiled
def _columns(transition: Transition, successors: Int[Any, " N"]) -> Float[Array, "N SA"]:
    return transition.probabilities_of(successors).reshape(len(successors), -1)


def steps_of(mdp: MDP, limit: int) -> csr_array | None:
    """As `matrix_of`, with a first column for the end of the episode."""
    if (matrix := matrix_of(mdp, limit)) is None:
        return None
    used = used_pairs(mdp)
    endings = np.where(used, 0.0 if mdp.termination is None else np.asarray(mdp.termination), 0)
    return sparse.hstack([sparse.csr_array(endings.reshape(-1, 1)), matrix], format="csr")


def rewards_of(mdp: MDP, limit: int) -> Listing | None:
    """The sorted realised rewards, or None if that means computing over `limit` numbers."""
    assert mdp.outcomes is not None
    if is_listed(mdp.outcomes):
        return listing_of(mdp.outcomes)
    if isinstance(mdp.outcomes, Paths):
        return None
    outcomes = to_device(mdp.outcomes)
    width = jax.eval_shape(outcomes, *np.zeros(3, np.int32))[0].size
    steps = steps_of(mdp, limit)
    if steps is None or (width > _FEW_REWARDS and steps.nnz * width > limit):
        return None
    rows, successors = steps.tocoo().row.astype(np.int32), steps.indices.astype(np.int32) - 1
    blocks = [Listing(rows[:0], successors[:0], *np.zeros((2, 0), mdp.dtype))]
    length = max(1, min(len(rows), _BLOCK // width))
    for first in range(0, len(rows), length):
        places = rows[first : first + length], successors[first : first + length]
        # Blocks of one length share a compilation.
        padded = (np.resize(x, length) for x in (*np.divmod(places[0], mdp.num_actions), places[1]))
        paid = _outcomes(outcomes, *padded)
        rewards, weights = (np.asarray(x, mdp.dtype)[: len(places[0])] for x in paid)
        blocks.append(_merged(*places, rewards, weights))
        _require_room(sum(len(block.rows) for block in blocks))
    return Listing(*map(np.concatenate, zip(*blocks, strict=True)))


@compiled
def _outcomes(outcomes: Any, *steps: Int[Any, " N"]) -> list[Float[Array, "N K"]]:
    return jax.vmap(lambda *step: [jnp.ravel(x) for x in outcomes(*step)])(*steps)


def _merged(
    rows: Int[np.ndarray, " N"],
    successors: Int[np.ndarray, " N"],
    rewards: Float[np.ndarray, "N K"],
    weights: Float[np.ndarray, "N K"],
) -> Listing:
    """One entry for each reward that a step can pay."""
    weights = np.array(np.broadcast_to(weights, rewards.shape))
    # Where nothing has a weight, simulation pays the first reward.
    weights[~(weights > 0).any(1), 0] = 1
    order = np.argsort(rewards, 1)
    rewards, weights = (np.take_along_axis(x, order, 1) for x in (rewards, weights))
    possible = weights > 0
    steps, rewards, weights = possible.nonzero()[0], rewards[possible], weights[possible]
    firsts = np.flatnonzero(
        np.append(True, (steps[1:] != steps[:-1]) | (rewards[1:] != rewards[:-1]))
    )
    steps = steps[firsts]
    return Listing(
        rows[steps], successors[steps], rewards[firsts], np.add.reduceat(weights, firsts)
    )


def _require_room(entries: int) -> None:
    require_memory(
        _BYTES_PER_ENTRY * entries,
        f"a list of {entries:,} or more of this model's steps",
        "keep the code that builds it instead",
    )
