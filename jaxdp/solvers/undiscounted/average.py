"""Long-run average reward."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from jaxdp._internal.arrays import unit_roundoff
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.batching import batched_for
from jaxdp._internal.control import when
from jaxdp.model import MDP
from jaxdp.model.policy import PolicyLike, checked_policy, restrict
from jaxdp.operators import Average, Hard
from jaxdp.operators.base import COARSEST_TARGET, RELATIVE_TARGET
from jaxdp.solvers.broadcast import Kernel
from jaxdp.solvers.calls import QUICK_ITERATIONS, conclude, core, has_small_chains, make_plan, run
from jaxdp.solvers.discounted import Following, values_to_start_from
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import fall_back, find, find_or_show, voided, without_derivatives
from jaxdp.solvers.guard import first_that_holds
from jaxdp.solvers.implicit import differentiable, solve_linear, unless_ill_conditioned
from jaxdp.solvers.iteration import refusal
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import Settings, read_settings
from jaxdp.solvers.sharded import takes_sharded
from jaxdp.transitions.base import follow
lazy from jaxdp.model.folding import refuse_timing
lazy from jaxdp.solvers.timed import PerUnitOfTime
lazy from jaxdp.solvers.undiscounted import exact
lazy from jaxdp.solvers.undiscounted.adjacency import graph_of
lazy from jaxdp.solvers.undiscounted.collapse import collapse
lazy from jaxdp.solvers.undiscounted.gains import component_gains
lazy from jaxdp.solvers.undiscounted.long_run import GainAndBias, LongRun

_MOST_LISTED = 2**26
_SPLIT_ITERATIONS = 2048


@takes_sharded
def solve_average(
    mdp: MDP,
    *,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    initial_policy: PolicyLike | None = None,
    verify: bool = False,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """Find each state's best reward per step in the long run: `gain`, which `error_bound` covers.

    `values` is a bias h of the policy: gain + h = r + P h. It is 0 in state 0 or, if the model can
    end, in terminal states, where the gain is 0 too. The arguments are as in `solve`.
    `initial_values` is a bias. Only a model with one gain that can't end starts from that, or from
    `initial_policy`.

    References:
        Puterman (1994), *Markov Decision Processes*.

    Examples:
        >>> result = jaxdp.solve_average(envs.forest_management())
        >>> print(result.gain.round(2), result.values.round(2))
        [3.24 3.24 3.24] [0.  3.6 7.6]
    """
    if initial_policy is not None:
        initial_values = values_to_start_from(evaluate_average, initial_values, mdp, initial_policy)
    settings = read_settings(mdp, tolerance, max_iterations, initial_values)
    plan = _plan(throw, progress)
    # The analysis of a graph needs a table, and a model too large for one must have one gain.
    listed = mdp.can_end or mdp.num_states * mdp.num_actions <= _MOST_LISTED
    operator = Hard(core(mdp.stored() if listed else mdp, verify), np.float64(1))
    return conclude(
        lambda: run(_kernel(mdp), operator, settings, plan, small=False if mdp.can_end else None),
        mdp,
        plan,
    )


@takes_sharded
def evaluate_average(
    mdp: MDP,
    policy: PolicyLike,
    *,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """The gain and bias of a policy, certified as in `solve_average`.

    Examples:
        >>> cut_when_old = [0, 0, 1]
        >>> print(jaxdp.evaluate_average(envs.forest_management(), cut_when_old).gain.round(3))
        [0.598 0.598 0.598]
    """
    settings, plan = read_settings(mdp, tolerance, max_iterations), _plan(throw, progress)
    arguments = Hard(core(mdp), np.float64(1)), settings, plan, checked_policy(mdp, policy)
    small = has_small_chains(mdp) and not mdp.can_end
    return conclude(lambda: run(Following(_kernel(mdp)), *arguments, small=small), mdp, plan)


def _kernel(mdp: MDP) -> Kernel:
    if mdp.timing is None:
        return _solve
    refuse_timing(mdp, "average reward", "discounts")
    return PerUnitOfTime(_solve)


def _plan(throw: bool, progress: bool | None) -> Plan:
    return make_plan(throw, progress)._replace(unproven=Status.PRECISION_LIMIT, undiscounted=True)


def _solve(operator: Hard, settings: Settings, plan: Plan) -> Result:
    mdp, given = without_derivatives((operator.mdp, settings))
    eliminable = (mdp.num_states <= exact.MAX_CHOOSING or not operator.chooses) and not mdp.search
    split = mdp.transition.is_split
    if split and mdp.can_end:
        raise ValueError("average reward does not combine with a sharded model that can end")
    eliminable &= not split
    impatient = eliminable and given.max_iterations is None
    settings = given.at_most(exact.patience(mdp)) if impatient else given
    general = batched_for(operator.work, functools.partial(_several_gains, plan=plan))
    if mdp.can_end:
        result = general(mdp, settings)
    else:
        # Most models have the same gain in every state, which needs no look at the graph.
        one_gain = Average(mdp, operator.discount, np.zeros(mdp.num_states, np.int32))
        # No device holds the graph of a split one, so there a second gain ends in a miss.
        limit = _SPLIT_ITERATIONS if split else QUICK_ITERATIONS
        patient = split and given.max_iterations is not None
        result = find_or_show(one_gain, settings if patient else settings.at_most(limit), plan)
    if not (mdp.can_end or mdp.search or split):
        status = fetch(result.status)
        missed = (status == Status.ITERATION_LIMIT.value) | (status == Status.PRECISION_LIMIT.value)
        result = fall_back(result, missed, lambda: general(mdp, settings), plan)
    iterated = result
    if eliminable:
        lost = _lost_in_rounding(mdp, given, result)
        result = fall_back(
            result, lost, lambda: _eliminated(mdp, given, iterated, lost, plan), plan
        )
    if not plan.differentiable:
        return result
    both = jnp.array([result.gain, result.values])
    # How far iteration got shows how much rounding there would be in a derivative.
    gained = unit_roundoff(mdp.dtype) ** (1 / 3) * abs(both[0]).max()
    sound = iterated.converged & (iterated.error_bound <= jnp.maximum(result.error_bound, gained))
    both = differentiable(plan, GainAndBias(operator.mdp), both, result.policy, sound)
    gain, bias = unless_ill_conditioned(both, result.converged & ~sound) if plan.throw else both
    return dataclasses.replace(result, gain=gain, values=bias)


def _lost_in_rounding(mdp: MDP, settings: Settings, result: Result) -> Bool[Any, ""]:
    """Whether the solve missed, or has a bound far wider than elimination would give."""
    status, error, gain, rows = fetch(
        (result.status, result.error_bound, result.gain, mdp.rounding.rows)
    )
    missed = (status == Status.ITERATION_LIMIT.value) & (settings.max_iterations is None)
    missed |= (status == Status.PRECISION_LIMIT.value) | (status == Status.ILL_CONDITIONED.value)
    if settings.tolerance is not None:
        return missed
    share = xp.maximum(RELATIVE_TARGET, 16 * mdp.num_states * rows)
    coarse = (status == 0) & (error > share * xp.abs(gain).max())
    return missed | when(coarse, lambda: error > share * fetch(mdp.rewards).max(), coarse)


def _eliminated(
    mdp: MDP, settings: Settings, iterated: Result, lost: Bool[Any, ""], plan: Plan
) -> Result:
    before = fetch(exact.Optimum(*(getattr(iterated, name) for name in exact.Optimum._fields)))
    failure = before._replace(error_bound=before.error_bound + np.inf)
    found = exact.on_the_host(
        exact.best_gain, lost, failure, mdp, mdp.rounding, callbacks=plan.throw
    )
    target = np.inf if settings.tolerance is None else settings.tolerance
    better = xp.isfinite(found.error_bound) & (found.error_bound <= target)
    better &= (fetch(iterated.status) != 0) | (found.error_bound < before.error_bound)
    fields = jax.tree.map(functools.partial(xp.where, better), found, before)._asdict()
    status = xp.where(better, 0, fetch(iterated.status))
    return to_device(dataclasses.replace(iterated, **fields, status=status))


def _several_gains(mdp: MDP, settings: Settings, plan: Plan) -> Result:
    """Find each end component's gain, and then the best way to choose where to stay."""
    graph, one = graph_of(mdp), np.float64(1)
    refused = refusal(Hard(mdp, one), settings)
    playable = graph.playable & (refused == 0)
    components = graph.end_components(playable)
    staying = component_gains(mdp, components, settings.max_iterations, plan)
    collapsed = collapse(mdp, np.zeros((), mdp.dtype), components, playable, staying.gain)
    limited = Settings(max_iterations=settings.max_iterations)
    merged = fetch(find(Hard(collapsed.mdp, one), limited, plan))
    gain = collapsed.values(merged.values)
    policy = xp.maximum(collapsed.policy(graph, merged.policy, staying.policy)[0], 0)

    error = staying.error + merged.error_bound
    # A gain of 0 may be the mean of rewards that are not, and rounding is relative to those.
    rewards, cancelled = fetch((mdp.rewards, mdp.rounding.cancelled))
    earned = xp.where(components.members, follow(rewards, staying.policy)[:, 0], 0)
    coarsest = COARSEST_TARGET * xp.maximum(abs(earned).max(), cancelled)
    target = coarsest if settings.tolerance is None else settings.tolerance
    cut_short = (merged.status == Status.ITERATION_LIMIT.value) | (merged.status == UNFINISHED)
    status = first_that_holds(
        (refused != 0, refused),
        (staying.status != 0, staying.status),
        (cut_short, merged.status),
        (~(error <= target), Status.PRECISION_LIMIT),
    )

    solve = functools.partial(solve_linear, solvable=status == 0, plan=plan._replace(throw=False))
    chain = restrict(mdp, policy)
    _, bias = LongRun(chain, solve).gain_and_bias(fetch(chain.rewards)[:, 0])
    status = xp.where((status == 0) & xp.isnan(bias).any(), plan.after_a_miss, status)
    void = refused != 0
    result = Result(
        **voided(void, {"gain": gain, "values": bias, "policy": policy}),
        error_bound=xp.where(void, np.inf, error),
        status=status,
        iterations=staying.iterations + merged.iterations,
        discount=merged.discount,
    )
    return to_device(result)
