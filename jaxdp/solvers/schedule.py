"""Read the model of a finite horizon: one for all times, a list of them, or a function of time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int

from jaxdp._internal import dependence
from jaxdp._internal.arrays import take
from jaxdp._internal.functions import Traced
from jaxdp.model import MDP, regridding, stack
from jaxdp.model.alignment import align
from jaxdp.model.validation import invalid_if
from jaxdp.solvers.calls import core
from jaxdp.transitions.program import Program
from jaxdp.transitions.tabulation import evaluate

type Schedule = Callable[[Int[Array, ""]], MDP]
type Stages = MDP | Sequence[MDP] | Callable[[Any], MDP]


def read_schedule(mdp: Any, horizon: int, realised: bool = False) -> tuple[MDP, Schedule | None]:
    """The first stage with the labels of all, and a pytree that gives each stage, if they vary.

    With `realised`, the stages keep what episodes really earn.
    """
    if callable(mdp):
        return _of_function(mdp, horizon, realised)
    if not isinstance(mdp, Sequence):
        return mdp, None
    if len(mdp) != horizon:
        raise ValueError(f"a horizon of {horizon} needs as many models, not {len(mdp)}")
    if not mdp or not all(isinstance(stage, MDP) and not stage.batch_shape for stage in mdp):
        raise ValueError("the stages must be one or more models, none of them a batch")
    stages = align(regridding.regridded(mdp))
    labels: Any = {"states": stages[0].states, "actions": stages[0].actions}
    bare = [dataclasses.replace(_arrays_to_keep(stage, realised), **labels) for stage in stages]
    return stages[0], Partial(_at, _arrays_to_keep(stack(bare), realised))


def _arrays_to_keep(mdp: MDP, realised: bool) -> MDP:
    kept: Any = {x: getattr(mdp, x) for x in ("outcomes", "limits", "absent") if realised}
    return dataclasses.replace(core(mdp), **{"outcomes": None} | kept)


def _of_function(
    function: Callable[[Any], MDP], horizon: int, realised: bool
) -> tuple[MDP, Schedule | None]:
    first = function(0)
    if not horizon or not isinstance(first, MDP):
        return first, None
    time = np.zeros((), jnp.result_type(int))
    tables: regridding.Points = {}

    def stage_and_points(time: Any) -> tuple[MDP, regridding.Points]:
        mdp, later = function(time), jnp.minimum(time + 1, horizon - 1)
        if mdp.recipe is None:
            regridding.require_one_grid([mdp])
        moved = regridding.leading_to(mdp, {key: take(x, later) for key, x in tables.items()})
        return _arrays_to_keep(moved, realised), regridding.points_of(mdp)

    traced = Traced(stage_and_points, time, intervals=[(0, horizon - 1)])
    if not traced.stands_for_calls:

        def stage(time: int) -> MDP:
            if traced.risks_remain and (own := Traced(lambda: function(time))).risks:
                return _invalid_if_faulty(*own.checked())
            return function(time)

        return read_schedule(list(map(stage, range(horizon))), horizon, realised)
    if tables := _points_by_time(traced, horizon):
        first = regridding.with_points(first, tables)
        traced = Traced(stage_and_points, time, intervals=[(0, horizon - 1)])
    if traced.risks:
        return first, Program.trace(functools.partial(_checked, traced), time)
    count = len(jax.tree.leaves(shapes := traced.shapes[0]))
    return first, Program.of(traced.jaxpr.replace(outvars=traced.jaxpr.outvars[:count]), shapes)


def _points_by_time(traced: Traced, horizon: int) -> regridding.Points:
    """The points [T, N] of the axes that depend on the time."""
    jaxpr, keys = traced.jaxpr, sorted(traced.shapes[1])
    outputs = list(zip(jaxpr.outvars, dependence.of_outputs(jaxpr), strict=True))
    return {
        key: evaluate(Program.of(jaxpr.replace(outvars=[output]), 0), np.arange(horizon))
        for key, (output, inputs) in zip(keys, outputs[len(outputs) - len(keys) :], strict=True)
        if inputs
    }


def _checked(traced: Traced, time: Int[Array, ""]) -> MDP:
    (stage, _), fault = traced.checked(time)
    return _invalid_if_faulty(stage, fault)


def _invalid_if_faulty(stage: MDP, fault: Int[Array, ""]) -> MDP:
    return dataclasses.replace(stage, rounding=invalid_if(fault > 0, stage.rounding))


def _at(stacked: MDP, time: Any) -> MDP:
    return jax.tree.map(lambda leaf: leaf[time], stacked)
