"""Batch different models as one."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.backends import is_traced, to_device
from jaxdp._internal.memory import require_memory
from jaxdp.model.listing import aligned, is_listed
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import layout_of, mean, stackable
from jaxdp.model.space import Space
from jaxdp.transitions import Dense, Transition
from jaxdp.transitions.layout import lay_out


def stack(mdps: Iterable[MDP]) -> MDP:
    """One model with a leading batch axis, for `solve` or `jax.vmap`.

    Models of one kind and layout keep it. Others are stored sparsely if they all are, and
    densely if not. Smaller models are padded with terminal states and forbidden actions, after
    their own. Labels are kept where all models share them.

    Examples:
        >>> forests = jaxdp.stack([envs.forest_management(fire=fire) for fire in (0.1, 0.5)])
        >>> print(jaxdp.solve(forests, 0.9).values[:, 0].round(3))
        [26.244  8.1  ]
    """
    mdps = list(mdps)
    if not mdps or not all(isinstance(mdp, MDP) and not mdp.batch_shape for mdp in mdps):
        raise ValueError("stack takes a list of one or more models, none of them a batch")
    if mdps[0].search and _alike(mdps):
        return jax.tree.map(_stacked, *mdps)
    mdps = [mdp.stored() for mdp in mdps]
    if len({mdp.dtype for mdp in mdps}) > 1:
        raise ValueError("the models to stack mix float32 and float64; build them in one dtype")
    shape = max(mdp.num_states for mdp in mdps), max(mdp.num_actions for mdp in mdps)
    transitions, outcomes = [mdp.transition for mdp in mdps], [mdp.outcomes for mdp in mdps]
    if not _alike(transitions) or len({mdp.rewards.shape for mdp in mdps}) > 1:
        transitions = _common_transitions(transitions, shape)
    if all(map(is_listed, outcomes)) and not is_traced(outcomes):
        outcomes = list(aligned(outcomes))
    elif not _alike(outcomes):
        outcomes = list(stackable(list(map(_outcomes, mdps))))
    ends = any(mdp.terminal is not None or mdp.num_states < shape[0] for mdp in mdps)
    pads = any(mdp.absent is not None or mdp.num_states < shape[0] for mdp in mdps)
    stops = any(mdp.termination is not None for mdp in mdps)
    extras = [(mdp.timing, mdp.costs, mdp.limits) for mdp in mdps]
    if jax.tree.leaves(extras) and not _alike(extras):
        raise ValueError(
            "models with discounts, durations, costs or limits stack only with others that have "
            "the same ones, in the same shapes"
        )
    starts = any(mdp.start is not None for mdp in mdps)
    states = _shared([mdp.states for mdp in mdps], "state", shape[0])
    actions = _shared([mdp.actions for mdp in mdps], "action", shape[1])

    def padded(mdp: MDP, transition: Transition, outcome: Any) -> MDP:
        size = mdp.num_states
        terminal = _pad(_or(mdp.terminal, np.zeros(size, bool)), shape[:1], True)
        termination = _or(mdp.termination, np.zeros(mdp.rewards.shape, mdp.dtype))
        return dataclasses.replace(
            mdp,
            transition=transition,
            rewards=_pad(mdp.rewards, shape),
            mask=_pad(_pad(mdp.mask, (size, shape[1])), shape, True),
            terminal=terminal if ends else None,
            termination=_pad(termination, shape) if stops else None,
            can_end=ends or stops,
            start=_pad(mdp.start_distribution(), shape[:1]) if starts else None,
            outcomes=outcome,
            absent=_pad(_or(mdp.absent, np.zeros(size, bool)), shape[:1], True) if pads else None,
            states=states,
            actions=actions,
        )

    members = list(map(padded, mdps, transitions, outcomes))
    return jax.tree.map(_stacked, *members)


def _outcomes(mdp: MDP) -> Any:
    return jax.tree_util.Partial(mean, mdp.rewards) if mdp.outcomes is None else mdp.outcomes


def _stacked(*leaves: Any) -> Any:
    # Compiling a stack takes time quadratic in its length. NumPy can't hold a random key.
    opaque = is_traced(leaves) or jnp.issubdtype(jax.typeof(leaves[0]).dtype, jax.dtypes.extended)
    return jnp.stack(leaves) if opaque or not on_cpu() else to_device(np.stack(leaves))


def _or(array: Any, default: Any) -> Any:
    return default if array is None else array


def _pad(array: Any, shape: tuple[int, ...], fill: Any = 0) -> Any:
    widths = [(0, size - length) for size, length in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else jnp.pad(array, widths, constant_values=fill)


def _alike(trees: list[Any]) -> bool:
    return len(set(map(layout_of, trees))) == 1


def _shared(spaces: list[Space], name: str, size: int) -> Space:
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    unmarked = [dataclasses.replace(space, marks=None, grids=()) for space in spaces]
    return unmarked[0] if len(set(unmarked)) == 1 else Space({name: range(size)})


def _common_transitions(transitions: list[Any], shape: tuple[int, int]) -> list[Transition]:
    listed = all(t.stores_rows and t.as_array() is None for t in transitions)
    if is_traced(transitions) or not listed:
        require_memory(
            16 * len(transitions) * shape[0] ** 2 * shape[1],
            f"a dense layout for these {len(transitions):,} models",
            "build them all with one constructor, or solve them one by one",
        )
        return [Dense(_pad(t.dense(), (*shape, shape[0]))) for t in transitions]
    # Each model gets the union of all the entries, with probability 0 for those that it lacks.
    weights, keys = [], []
    for transition in transitions:
        probabilities, rows, successors = jax.device_get(transition).entries()
        states, actions = np.divmod(rows.astype(np.int64), transition.shape[1])
        kept = probabilities != 0
        weights.append(probabilities[kept])
        keys.append(((states * shape[1] + actions) * shape[0] + successors)[kept])
    union = np.unique(np.concatenate(keys))
    require_memory(
        40 * len(union) * len(transitions),
        f"a common layout for these {len(transitions):,} models",
        "stack fewer of them, or solve them one by one",
    )
    rows, successors = np.divmod(union, shape[0])
    return [
        lay_out(
            np.bincount(np.searchsorted(union, key), weight, len(union)).astype(weight.dtype),
            *(rows, successors, np.ones(shape, bool)),
        )
        for weight, key in zip(weights, keys, strict=True)
    ]
