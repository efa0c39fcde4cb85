"""A fixed number of decisions: the best plan, and the values of a policy."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from operator import index
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp._internal.backends import is_traced, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model import MDP
from jaxdp.model.named import in_every_state
from jaxdp.model.policy import PolicyLike
from jaxdp.operators import Discounted
from jaxdp.solvers import settings as read
from jaxdp.solvers.calls import conclude, make_plan, run
from jaxdp.solvers.course import naming_faults, read_course
from jaxdp.solvers.criteria import (
    checked_terminal_values,
    essential,
    hard_operator,
    named,
    require_shifting,
)
from jaxdp.solvers.discounted import soft_operator
from jaxdp.solvers.induction import Evaluation, Form, Induction
from jaxdp.solvers.result import Result
from jaxdp.solvers.schedule import Schedule, Stages, read_schedule
from jaxdp.solvers.settings import Settings, read_settings
from jaxdp.solvers.sharded import takes_sharded
from jaxdp.transitions.program import Program


@takes_sharded
def solve_finite(
    mdp: Stages,
    horizon: int,
    discount: ArrayLike = 1.0,
    *,
    terminal_values: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    risk: Any = None,
    temperature: ArrayLike | Mapping[str, ArrayLike] | None = None,
    stages: bool = True,
    verify: bool = False,
    throw: bool = True,
) -> Result:
    """Plan T = `horizon` decisions: `values` [T + 1, S] and `policy` [T, S], from time 0 on.

    Args:
        mdp: a model, a list of one for each time, or a function from the traced time to one.
            A list's states and actions are matched by label, and the result has them all. If
            their grids differ, each step is interpolated on the next stage's.
        terminal_values: what each state is worth at time T, or a function of the named state;
            0 by default. -inf marks a state to avoid at any cost.
        temperature: use the log-sum-exp backup, as `solve_soft` does.
        stages: if False, keep only time 0, so that memory does not grow with the horizon.
        risk, verify: as in `solve`.

    References:
        Puterman (1994), *Markov Decision Processes*.

    Examples:
        >>> plan = jaxdp.solve_finite(envs.forest_management(), 3)
        >>> print(plan.values[0].round(2))
        [ 3.33  6.93 10.93]
        >>> print(plan.policy[:, 1])  # a middle-aged forest is cut only in the last year
        [0 0 1]
    """
    if (horizon := index(horizon)) < 0:
        raise ValueError(f"horizon must be at least 0, not {horizon}")
    first, schedule = read_schedule(mdp, horizon, realised=risk is not None)
    settings = _read_settings(first, terminal_values, horizon, stages, risk)
    form, discount = (
        Form(not isinstance(temperature, Mapping | None), verify),
        read.discount(discount),
    )
    model, schedule = form(essential(first, risk)), _at_risk(schedule, risk, horizon)
    operator = hard_operator(model, discount, risk, stationary=False)
    if temperature is not None:
        require_shifting(risk)
        operator = soft_operator(model, first.actions, discount, temperature)
    infinite = risk is None and _may_be_infinite(settings)
    induction = Induction(horizon, stages, infinite, form, first.timing is not None)
    return named(_run(induction, operator, settings, schedule, first, throw), risk)


def evaluate_finite(
    mdp: Stages,
    policy: PolicyLike,
    horizon: int,
    discount: ArrayLike = 1.0,
    *,
    terminal_values: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    risk: Any = None,
    stages: bool = True,
    throw: bool = True,
) -> Result:
    """The values of following a policy for `horizon` decisions. The rest is as in `solve_finite`.

    The policy may have a first axis of time, as that of a finite horizon's result has.

    Examples:
        >>> forest, always_wait = envs.forest_management(), [0, 0, 0]
        >>> print(jaxdp.evaluate_finite(forest, always_wait, 3).values[0].round(2))
        [ 3.24  6.84 10.84]
    """
    first, course = read_course(mdp, policy, horizon, realised=risk is not None, compact=False)
    settings = _read_settings(first, terminal_values, course.horizon, stages, risk)
    operator = hard_operator(
        essential(first, risk), read.discount(discount), risk, stationary=False
    )
    infinite, form = risk is None and _may_be_infinite(settings), Form(False, False)
    induction = Evaluation(course.horizon, stages, infinite, form, first.timing is not None)
    shared = dataclasses.replace(
        course, mdp=None, schedule=_at_risk(course.schedule, risk, course.horizon)
    )
    with naming_faults(first, course):
        return named(_run(induction, operator, settings, shared, first, throw), risk)


def _at_risk(schedule: Schedule | None, risk: Any, horizon: int) -> Schedule | None:
    """Traced now, so that a measure of the user's is read with its present globals."""
    if schedule is None or risk is None:
        return schedule

    def stage(time: Any) -> MDP:
        # Nature chooses among the next stage's states.
        absent = schedule(jnp.minimum(time + 1, horizon - 1)).absent
        return essential(dataclasses.replace(schedule(time), absent=absent), risk)

    return Program.trace(stage, np.zeros((), jnp.result_type(int)))


def _read_settings(first: MDP, final: Any, horizon: int, stages: bool, risk: Any) -> Settings:
    if not (horizon or stages):
        raise ValueError("a horizon of 0 has no first decision to keep")
    settings = read_settings(first)
    if callable(rule := final):
        states = first.states.at_time(horizon)
        (final,), spoiled = in_every_state("terminal_values", lambda x: [rule(x)], states)
        final = xp.where(spoiled, np.nan, final)
    final = read.terminal_values(first, final)
    if risk is not None and final is not None:
        final = checked_terminal_values(final, risk)
    return settings._replace(values=final)


def _may_be_infinite(settings: Settings) -> bool:
    final = settings.values
    return final is not None and (is_traced(final) or bool(np.isinf(np.asarray(final)).any()))


def _run(
    induction: Induction,
    operator: Discounted,
    settings: Settings,
    shared: Any,
    first: MDP,
    throw: bool,
) -> Result:
    kept = induction.horizon * induction.stages
    require_memory(
        kept * first.num_states * (8 + 16 * operator.decision_size),
        f"keeping {kept:,} stages",
        "pass stages=False to keep only the first",
        on_device=True,
    )
    if not induction.stages:
        labels: Any = {"states": first.states.at_time(0), "actions": first.actions.at_time(0)}
        first = dataclasses.replace(first, **labels)
    plan = make_plan(throw)._replace(history_length=kept)
    find = functools.partial(run, induction, operator, settings, plan, shared, small=False)
    return conclude(find, first, plan)
