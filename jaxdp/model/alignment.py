"""Give the stages of a finite horizon one set of states and actions, matched by label."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Int

from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, to_device
from jaxdp._internal.memory import require_memory
from jaxdp.model.folding import refuse_timing
from jaxdp.model.mdp import MDP
from jaxdp.model.space import Labels, Space
from jaxdp.model.validation import describe_pair, invalid_if
from jaxdp.transitions import Dense, Transition
from jaxdp.transitions.layout import lay_out

type Places = Int[np.ndarray, " _"]


def align(stages: Sequence[MDP]) -> list[MDP]:
    """The stages over all the labels that any has. Those that one lacks are terminal or forbidden.

    Each stage's successors must be states of the next.
    """
    states, rows = _union([stage.states for stage in stages], "states")
    actions, columns = _union([stage.actions for stage in stages], "actions")
    aligned = []
    for time, stage in enumerate(stages):
        if time + 1 < len(stages) and rows[time] is not rows[time + 1]:
            stage = _refuse_dead_ends(stage, time, ~np.isin(rows[time], rows[time + 1]))
        moves = (rows[time], states.size), (columns[time], actions.size)
        if not all(np.array_equal(places, np.arange(size)) for places, size in moves):
            stage = _moved(stage.stored(), rows[time], columns[time], (states.size, actions.size))
        aligned.append(dataclasses.replace(stage, states=states, actions=actions))
    return aligned


def _union(spaces: list[Space], kind: str) -> tuple[Space, list[Places]]:
    """A space with every label in order of appearance, and where each space's entries lie in it."""
    first = next((space for space in spaces if not space.is_plain), spaces[0])
    # A model without labels takes those of the others, if it has as many.
    spaces = [first if x.is_plain and x.size == first.size else x for x in spaces]
    distinct = {space: _axes_like(first, space, kind) for space in dict.fromkeys(spaces)}
    numbers: dict[str, dict[Any, int]] = {name: {} for name in first.axes}
    indices = {space: _number(axes, numbers) for space, axes in distinct.items()}
    axes = {name: _labels(first.axes[name], [*found]) for name, found in numbers.items()}
    union = (
        first
        if Space(axes).shape == first.shape
        else dataclasses.replace(first, axes=axes, marks=None)
    )
    places = {}
    for space, index in indices.items():
        grids = dict(zip(index, np.ix_(*index.values()), strict=True))
        places[space] = np.ravel_multi_index([grids[name] for name in axes], union.shape).ravel()
    return union, [places[space] for space in spaces]


def _axes_like(first: Space, space: Space, kind: str) -> dict[str, Labels]:
    if len(first.axes) == len(space.axes) == 1:
        return dict(zip(first.axes, space.axes.values(), strict=True))
    if first.axes.keys() != space.axes.keys():
        raise ValueError(f"the stages' {kind} must have the same axes, not {first} and {space}")
    return dict(space.axes)


def _number(axes: dict[str, Labels], numbers: dict[str, dict[Any, int]]) -> dict[str, list[int]]:
    """The number of each label, with new ones added to `numbers`."""
    return {
        name: [numbers[name].setdefault(x, len(numbers[name])) for x in np.asarray(labels).tolist()]
        for name, labels in axes.items()
    }


def _labels(first: Labels, found: list[Any]) -> Labels:
    if len(found) == len(first):
        return first
    if found == list(range(len(found))):
        return range(len(found))
    return np.array(found, object if len({isinstance(x, str) for x in found}) > 1 else None)


def _refuse_dead_ends(stage: MDP, time: int, gone: Bool[np.ndarray, " S"]) -> MDP:
    """A state that is terminal may be gone at the next time, since play ends there."""
    if not gone.any():
        return stage
    stuck = fetch(_may_enter(stage.bare(), gone))
    if is_traced(stuck):
        return dataclasses.replace(stage, rounding=invalid_if(stuck.any(), stage.rounding))
    if stuck.any():
        state, action = np.unravel_index(stuck.argmax(), stuck.shape)
        place = describe_pair(stage.states, stage.actions, state, action)
        raise ValueError(
            f"at time {time}, {place} may lead to a state that the next stage lacks; add it "
            "there, or make it terminal here"
        )
    return stage


@numpy_or_jit
def _may_enter(mdp: MDP, states: Bool[Any, " S"]) -> Bool[Any, "S A"]:
    live = jnp.ones_like(states) if mdp.terminal is None else ~mdp.terminal
    return mdp.mask & live[:, None] & (mdp.transition.expect((states & live).astype(mdp.dtype)) > 0)


def _moved(mdp: MDP, states: Places, actions: Places, shape: tuple[int, int]) -> MDP:
    refuse_timing(mdp, "a list of stages whose labels differ")
    pairs, absent = np.ix_(states, actions), ~np.isin(np.arange(shape[0]), states)
    zeros = np.zeros(shape, mdp.dtype)
    origins = [
        _put(np.zeros(size, np.int32), places, np.arange(len(places)))
        for size, places in zip(shape, (states, actions), strict=True)
    ]
    padding: Any = absent if mdp.absent is None else _put(absent, states, mdp.absent)
    terminal: Any = absent if mdp.terminal is None else _put(absent, states, mdp.terminal)
    return dataclasses.replace(
        mdp,
        transition=_moved_transition(mdp.transition, states, actions, shape),
        rewards=_put(zeros, pairs, mdp.rewards),
        mask=_put(absent[:, None].repeat(shape[1], 1), pairs, mdp.mask),
        terminal=to_device(terminal),
        termination=None if mdp.termination is None else _put(zeros, pairs, mdp.termination),
        can_end=True,
        costs=None,
        limits=None,
        absent=to_device(padding),
        start=_put(np.zeros(shape[0]), states, mdp.start_distribution()),
        outcomes=mdp.outcomes and Partial(_moved_outcomes, mdp.outcomes, *origins),
    )


def _moved_outcomes(
    outcomes: Any, states: Any, actions: Any, state: Any, action: Any, successor: Any
) -> Any:
    return outcomes(states[state], actions[action], jnp.where(successor < 0, -1, states[successor]))


def _moved_transition(
    transition: Transition, states: Places, actions: Places, shape: tuple[int, int]
) -> Transition:
    if is_traced(transition) or not transition.stores_rows or transition.as_array() is not None:
        require_memory(
            16 * shape[0] ** 2 * shape[1],
            "a dense layout for stages whose labels differ",
            "give them all the same states and actions, and forbid what a stage lacks",
        )
        zeros = np.zeros((*shape, shape[0]), transition.dtype)
        return Dense(_put(zeros, np.ix_(states, actions, states), transition.dense()))
    weights, rows, successors = jax.device_get(transition).entries()
    kept = np.asarray(weights) != 0
    state, action = np.divmod(rows[kept], len(actions))
    rows, successors = states[state] * shape[1] + actions[action], states[successors[kept]]
    return lay_out(weights[kept], rows, successors, np.ones(shape, bool))


def _put(background: np.ndarray, places: Any, values: Any) -> Any:
    if is_traced(values):
        return jnp.asarray(background).at[places].set(values)
    result = background.copy()
    result[places] = values
    return to_device(result)
