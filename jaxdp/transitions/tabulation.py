"""Store generated transitions, which makes each later use many times faster."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import sum_by
from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, to_device
from jaxdp._internal.memory import device_bytes, require_memory
from jaxdp.transitions import Sparse, Transition
from jaxdp.transitions.generated import Generated, checked_weights
from jaxdp.transitions.layout import lay_out
from jaxdp.transitions.program import Program

_BLOCK_EVENTS = 2**20
_BYTES_PER_ENTRY = 64  # at the peak of building
_LARGEST_TABLE = 2**32


def tabulated(
    generated: Generated,
    used: Bool[Array, "S A"],
    insist: bool,
    own: Int[Any, "S A"] | Int[Any, " SA"],
) -> Transition:
    """The same transitions in a table. If that is too large they stay generated, or are refused.

    `own` holds each row's pair, concretely, from before the unused ones were replaced.
    """
    known = np.ones(generated.shape, bool) if is_traced(used) else np.asarray(used)
    pairs = np.flatnonzero(known).astype(np.int32)
    if not len(pairs):
        return generated
    size = _BYTES_PER_ENTRY * _estimated_entries(generated, own, pairs)
    if insist:
        require_memory(
            size,
            "a table of these transitions",
            "pass tabulate=False to stream them",
            on_device=True,
        )
    elif size > 2**26 and size > min(_LARGEST_TABLE, device_bytes() / 2):
        return generated
    if is_traced(generated.successors):
        programs = generated.successors, generated.probabilities
        successors, weights = (evaluate(p, generated.pairs.ravel()) for p in programs)
        return Sparse(checked_weights(weights, successors), successors.clip(0), generated.shape)
    length = len(pairs) if is_traced(generated.probabilities) else _block_length(generated, pairs)
    blocks = [
        _entries(generated, own, pairs[i : i + length], length)
        for i in range(0, len(pairs), length)
    ]
    entries = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks, strict=True))
    del blocks
    weights, rows, successors = entries
    return lay_out(weights, rows, successors, known, generated.square)


def evaluate(program: Program, indices: Int[Array | np.ndarray, " N"]) -> Any:
    """A program's result at each index, in NumPy unless it is traced."""
    return fetch(_evaluate(program, to_device(indices)))


@numpy_or_jit
def _evaluate(program: Program, indices: Int[Array, " N"]) -> Array:
    return jax.vmap(program)(indices)


def _block_length(generated: Generated, pairs: np.ndarray) -> int:
    return min(len(pairs), max(1, _BLOCK_EVENTS // generated.num_events))


def _estimated_entries(generated: Generated, own: np.ndarray, pairs: np.ndarray) -> float:
    events = len(pairs) * generated.num_events
    if is_traced(generated.successors, generated.probabilities) or events <= _BLOCK_EVENTS:
        return events
    sample = np.random.default_rng(0).choice(pairs, _block_length(generated, pairs))
    return len(_entries(generated, own, sample, len(sample))[0]) * len(pairs) / len(sample)


def _entries(
    generated: Generated, own: np.ndarray, pairs: np.ndarray, length: int
) -> tuple[Float[Array, " N"], Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """The probabilities, rows and successors of some pairs, with one entry for each successor."""
    # Blocks of one length share a compilation.
    padded = np.resize(pairs, length)
    own = np.asarray(own).ravel()[padded]
    successors = evaluate(generated.successors, own)[: len(pairs)]
    sources = generated.pairs.ravel()[padded] if is_traced(generated.probabilities) else own
    weights = checked_weights(evaluate(generated.probabilities, sources)[: len(pairs)], successors)

    order = np.argsort(successors, axis=1, kind="stable")
    order += np.arange(0, order.size, generated.num_events)[:, None]
    ordered = successors.ravel()[order]
    first = np.ones(ordered.shape, bool)
    first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    rows, merged = np.repeat(pairs, first.sum(1)), ordered[first].clip(0)
    weights = sum_by(weights.ravel()[order.ravel()], np.cumsum(first) - 1, len(rows))
    kept = slice(None) if is_traced(weights) else weights != 0
    return weights[kept], rows[kept], merged[kept]
