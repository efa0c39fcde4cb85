"""A model and a policy over time, where either may be the same at every time."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from operator import index
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import fetch, is_traced, xp
from jaxdp._internal.compilation import compiled
from jaxdp.model import MDP
from jaxdp.model.policy import (
    Mixture,
    Policy,
    Solution,
    TimedPolicy,
    checked_policy,
    has_stages,
    policy_in,
    read_policy,
    restrict,
)
from jaxdp.solvers.calls import core
from jaxdp.solvers.result import SolveError, Status
from jaxdp.solvers.schedule import Schedule, read_schedule
lazy from jaxdp.model import policy_rules


@pytree
class Course:
    mdp: MDP | None  # if it is the same at every time
    schedule: Schedule | None
    policy: TimedPolicy
    timed: bool = static()  # whether the policy has a first axis of time
    horizon: int = static()

    @property
    def varies(self) -> bool:
        return self.timed or self.schedule is not None

    def stage(self, time: Any) -> MDP:
        return self.mdp if self.schedule is None else self.schedule(time)  # type: ignore[return-value]

    def decision(self, time: Any) -> Policy:
        if not self.timed:
            return self.policy
        return jax.tree.map(lambda x: jnp.asarray(x)[time], self.policy)

    @compiled
    def chain(self, time: Any) -> MDP:
        return restrict(self.stage(time), self.decision(time))


def natural_horizon(mdp: Any, policy: Any) -> int | None:
    """The number of decisions that a list of stages, or a policy for each time, covers."""
    return len(mdp) if isinstance(mdp, Sequence) else _length(mdp, policy)


def read_course(
    mdp: Any, policy: Any, horizon: int, realised: bool = False, compact: bool = True
) -> tuple[MDP, Course]:
    """Also the first stage, with its labels and start. The flags go to those who read the two."""
    if (horizon := index(horizon)) < 0:
        raise ValueError(f"horizon must be at least 0, not {horizon}")
    if (length := _length(mdp, policy)) not in (None, horizon):
        raise ValueError(f"the policy has {length} stages, and the horizon {horizon}")
    first, schedule = read_schedule(mdp, horizon, realised)
    if not isinstance(first, MDP):
        raise TypeError(f"expected an MDP, not {type(first).__name__}; see MDP.from_dense")
    if isinstance(policy, Solution) and length is not None:
        policy = policy_in(policy)
    elif callable(policy) and schedule is not None:
        policy, length = _in_each_stage(policy, first, schedule, horizon), horizon
    if length is None and schedule is None:
        policy = checked_policy(first, policy, compact)
    else:
        policy = read_policy(first, policy, () if length is None else (length,))
    same = dataclasses.replace(core(first), outcomes=first.outcomes if realised else None)
    timed = length is not None
    return first, Course(same if schedule is None else None, schedule, policy, timed, horizon)


@contextlib.contextmanager
def naming_faults(first: MDP, course: Course) -> Iterator[None]:
    """If a call fails on an invalid model, say at which time and state the policy is at fault."""
    try:
        yield
    except SolveError as error:
        if error.status != Status.INVALID_MODEL or is_traced(course):
            raise
        for time in range(course.horizon):
            stage = dataclasses.replace(_stage(course, time), states=first.states.at_time(time))
            try:
                checked_policy(stage, course.decision(time))
            except ValueError as fault:
                raise ValueError(f"at time {time}, {fault}") from None
        raise


@compiled
def _stage(course: Course, time: Any) -> MDP:
    return course.stage(time)


def _length(mdp: Any, policy: Any) -> int | None:
    """Whole numbers in the shape of one model's table are probabilities, and not stages."""
    if isinstance(policy, Solution):
        if policy.horizon is not None and not has_stages(policy):
            raise ValueError(
                "this result has only one stage; pass a whole one, solved with stages=True"
            )
        return policy.horizon
    if callable(policy):
        return None
    array = policy.weights if isinstance(policy, Mixture) else policy
    shape = np.shape(array) if hasattr(array, "shape") else np.array(array, object).shape
    if len(shape) == 2 and not isinstance(policy, Mixture):
        is_table = isinstance(mdp, MDP) and shape == mdp.transition.shape
        return shape[0] if xp.asarray(array).dtype.kind in "iu" and not is_table else None
    return shape[0] if len(shape) == 3 else None


def _in_each_stage(rule: Any, first: MDP, schedule: Schedule, horizon: int) -> Mixture:
    """A function's policy at each time, since grids and terminal states may change."""
    terminal = fetch(_terminal_states(schedule, np.arange(horizon)))

    def at(time: int) -> tuple[Any, Any]:
        spaces = first.states.at_time(time), first.actions.at_time(time)
        return policy_rules.choices_of(rule, *spaces, ~terminal[time])

    if not (first.states.by_time or first.actions.by_time):
        found = policy_rules.choices_of(rule, first.states, first.actions, ~terminal.all(0))
        return Mixture(*(xp.broadcast_to(x, (horizon, *x.shape)) for x in found))
    stages = list(map(at, range(horizon)))
    width = max(indices.shape[1] for indices, _ in stages)
    padded = [[xp.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in stage] for stage in stages]
    return Mixture(*map(xp.stack, zip(*padded, strict=True)))


@compiled
def _terminal_states(schedule: Schedule, times: Int[Any, " T"]) -> Array:
    def at(time: Int[Array, ""]) -> Array:
        stage = schedule(time)
        return jnp.zeros(stage.num_states, bool) if stage.terminal is None else stage.terminal

    return jax.lax.map(at, times)
