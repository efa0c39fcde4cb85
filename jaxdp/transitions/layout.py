"""Lay a list of entries out as the banded or the sparse kind, whichever will run faster."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdp._internal.arrays import in_whole_blocks, sum_by
from jaxdp._internal.backends import on_host, shareable_zeros
from jaxdp.transitions.banded import Banded
from jaxdp.transitions.sparse import Packing, Sparse
from jaxdp.transitions.tail import Tail

_MAX_BANDS = 32
# How much slower an entry of the tail is than one in its row.
_TAIL_COST = 3
# Adding a block of the tail to its row takes as long as this many entries.
_BLOCK_COST = 5
# Rows are made up to this much wider to do without a tail, so that solvers can select among them.
_MOST_PADDING = 9 / 8

type Weights = Float[Any, " N"]  # NumPy's, or traced
type Indices = Int[Any, " N"]  # NumPy's


def lay_out(
    probabilities: Weights,
    rows: Indices,
    successors: Indices,
    used: Bool[np.ndarray, "S A"],
    square: bool = True,
) -> Banded | Sparse:
    """Store entries, whose indices are in range and whose rows are s * A + a, in linear time.

    Entries of pairs that are not `used` are dropped. Only a `square` matrix, whose successors are
    its own states, can have bands.
    """
    if not used.all():
        kept = np.flatnonzero(used.ravel()[rows])
        probabilities, rows, successors = probabilities[kept], rows[kept], successors[kept]
    banded = _banded(probabilities, rows, successors, used.shape) if square else None
    return banded or _sparse(probabilities, rows, successors, used)


def _banded(
    probabilities: Weights, rows: Indices, successors: Indices, shape: tuple[int, ...]
) -> Banded | None:
    num_states, num_actions = shape
    num_pairs, half = num_states * num_actions, num_states // 2

    def shifted_offsets(entries: slice) -> np.ndarray:
        return (successors[entries] - rows[entries] // num_actions + half) % num_states

    # A band costs a third of the time of a gathered entry, and two thirds of its memory.
    limit = min(_MAX_BANDS, 6 * len(rows) / num_pairs, 2 * len(rows) / num_pairs + 5)
    if len(np.unique(shifted_offsets(slice(1000)))) > limit:
        return None
    shifted = shifted_offsets(slice(None))
    present = np.zeros(num_states, bool)
    present[shifted] = True
    offsets = np.flatnonzero(present) - half
    if not 0 < len(offsets) <= limit:
        return None
    places = ((np.cumsum(present) - 1) * num_pairs)[shifted]
    places += rows
    bands = sum_by(probabilities, places, len(offsets) * num_pairs).reshape(-1, *shape)
    return Banded(tuple(bands), tuple(offsets.tolist()))


def _sparse(probabilities: Weights, rows: Indices, successors: Indices, used: np.ndarray) -> Sparse:
    shape, num_rows, packing = (used.shape[0], used.shape[1]), used.size, None
    if 0 < 4 * np.count_nonzero(used) < num_rows:
        pairs: Indices = np.flatnonzero(used).astype(np.int32)
        packed_rows: Indices = np.full(num_rows, len(pairs), np.int32)
        packed_rows[pairs] = np.arange(len(pairs))
        packing = Packing(pairs, packed_rows.reshape(shape))
        rows, num_rows = packed_rows[rows], len(pairs) + 1
    if np.any(rows[1:] < rows[:-1]):
        order = np.argsort(rows, kind="stable")
        probabilities, rows, successors = probabilities[order], rows[order], successors[order]

    lengths = np.diff(np.searchsorted(rows, np.arange(num_rows + 1, dtype=rows.dtype)))
    # One more column pays while enough rows would use it.
    longer_rows = num_rows - np.cumsum(np.bincount(lengths))
    width = max(1, int(np.count_nonzero(longer_rows * _TAIL_COST >= num_rows)))
    if (longest := int(lengths.max())) <= width * _MOST_PADDING:
        width = max(width, longest)
    width = in_whole_blocks(width)
    successors = successors.astype(np.int32, copy=False)
    tail, extra = None, (lengths - width).clip(0)
    if extra.any():
        over = _runs(np.cumsum(lengths) - extra, extra)
        tail = _tail(probabilities[over], successors[over], extra)
        head = np.ones(len(rows), bool)
        head[over] = False
        probabilities, successors = probabilities[head], successors[head]
    filled = np.arange(width) < lengths[:, None]
    return Sparse(_padded(probabilities, filled), _padded(successors, filled), shape, tail, packing)


def _runs(starts: Indices, lengths: Indices) -> Int[np.ndarray, " M"]:
    """The indices in runs of these lengths from these starts."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)


def _padded(entries: Any, filled: Bool[np.ndarray, "N K"]) -> Any:
    """A new table with the entries, in order, in the places that are filled, and 0 elsewhere."""
    if not on_host(entries):
        return sum_by(entries, np.flatnonzero(filled), filled.size).reshape(filled.shape)
    table = shareable_zeros(filled.shape, entries.dtype)
    table[filled] = entries
    return table


def _tail(probabilities: Weights, successors: Indices, lengths: Int[np.ndarray, " R"]) -> Tail:
    """Cut runs of these lengths, one for each row, into blocks of the width that costs least."""
    rows = np.flatnonzero(lengths)
    lengths = lengths[rows]
    width = min((1, 4, 8, 16, 32), key=lambda w: (w + _BLOCK_COST) * np.sum(-(-lengths // w)))
    blocks = -(-lengths // width)
    filled = np.zeros((blocks.sum(), width), bool)
    filled.flat[_runs((np.cumsum(blocks) - blocks) * width, lengths)] = True
    owners: Indices = np.repeat(rows.astype(np.int32), blocks)
    # Depths that are powers of two share their compilations.
    deepest = 1 << (int(blocks.max()) - 1).bit_length()
    return Tail(
        _padded(probabilities, filled), owners, _padded(successors, filled), deepest=deepest
    )
