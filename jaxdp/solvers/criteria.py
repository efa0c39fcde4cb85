"""Choose the operator, the method and the solver that a call's model and risk need."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdp._internal.backends import is_traced, xp
from jaxdp.model import MDP
from jaxdp.operators import Discounted, Hard
from jaxdp.solvers.broadcast import Kernel
from jaxdp.solvers.calls import core
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import fixed_point
from jaxdp.solvers.inexact import InexactPolicyIteration
from jaxdp.solvers.methods import PolicyIteration, ValueIteration
from jaxdp.solvers.result import Result
lazy from jaxdp.operators.measures import L1, Intervals, PowerMean
lazy from jaxdp.operators.ratios import Ratios
lazy from jaxdp.operators.risk import name_of, with_risk
lazy from jaxdp.solvers.strategies import StrategyIteration
lazy from jaxdp.solvers.timed import Folded, Transient
lazy from jaxdp.solvers.undiscounted import total
lazy from jaxdp.solvers.undiscounted.robust import solve_robust_total


def reaches_one(discount: Any) -> bool:
    return not is_traced(discount) and bool(np.count_nonzero(discount == 1))


def essential(mdp: MDP, risk: Any, verify: bool = False) -> MDP:
    """What solvers read of a model under a risk measure, if there is one."""
    return core(mdp, verify) if risk is None else with_risk(mdp, risk)


def hard_operator(mdp: MDP, discount: Any, risk: Any, stationary: bool = True) -> Discounted:
    scales = risk is not None and isinstance(risk, PowerMean)
    return Ratios(mdp, discount, stationary) if scales else Hard(mdp, discount)


def require_shifting(risk: Any) -> None:
    if risk is not None and isinstance(risk, PowerMean):
        raise ValueError("a temperature does not combine with PowerMean")


def checked_terminal_values(values: Any, risk: Any) -> Any:
    """Traced ones that the measure can't take become NaN, which a solve refuses."""
    scales = isinstance(risk, PowerMean)
    sound = values >= 0 if scales else values > -np.inf
    if is_traced(values) or sound.all():
        return xp.where(sound, values, np.nan)
    found = "negative terminal values" if scales else "terminal values of -inf"
    raise ValueError(f"{name_of(risk)} does not combine with {found}")


def choose(
    operator: Discounted,
    risk: Any,
    plan: Plan,
    plain: Kernel | None = None,
    around: Callable[[Kernel], Kernel] = lambda kernel: kernel,
) -> tuple[Kernel, Plan]:
    """`plain` takes the place of the solvers for a hard maximum, and `around` follows a policy."""
    timing, total_reward = operator.mdp.timing, reaches_one(operator.discount)
    if timing is not None and timing.discounts is not None:
        discounts = timing.discounts
        total_reward = total_reward and not (
            is_traced(discounts) or np.asarray(discounts).max() > 1
        )
    kernel = plain or fixed_point
    if risk is not None:
        plan = _against_nature(plan)
        if total_reward:
            _require_total(operator, risk, plain)
            kernel = solve_robust_total
    elif total_reward and plain is None:
        absorbing = not (operator.can_end or timing) and np.all(operator.discount == 1)
        kernel = total.solve_absorbing if absorbing else total.solve_ending
    if timing is not None and not total_reward:
        kernel = Transient(kernel)
    kernel = around(kernel) if timing is None and risk is None else Folded(around(kernel))
    return kernel, plan._replace(undiscounted=total_reward)


def _against_nature(plan: Plan) -> Plan:
    if isinstance(plan.method, InexactPolicyIteration | PolicyIteration):
        return plan._replace(method=StrategyIteration(plan.method.ladder))
    if not isinstance(plan.method, ValueIteration):
        raise ValueError("risk does not combine with modified policy iteration, which may cycle")
    return plan


def _require_total(operator: Discounted, risk: Any, plain: Kernel | None) -> None:
    if not isinstance(risk, L1 | Intervals):
        raise ValueError(
            f"discount 1 does not combine with {name_of(risk)}; use a horizon, or a lower one"
        )
    if plain is not None:
        raise ValueError("at discount 1, risk does not combine with a temperature or a history")
    if not np.all(operator.discount == 1):
        raise ValueError("with risk, the discount 1 does not combine with others in one call")


def named(result: Result, risk: Any) -> Result:
    return result if risk is None else dataclasses.replace(result, risk=name_of(risk))
