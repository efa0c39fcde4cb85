"""The best policy within budgets."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp._internal.backends import fetch, is_traced, to_device, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model import MDP
from jaxdp.model.folding import refuse_timing
from jaxdp.model.inputs import floats
from jaxdp.model.policy import start_distribution
from jaxdp.model.validation import describe_pair
from jaxdp.solvers import settings as read
from jaxdp.solvers.calls import core, in_stages, make_plan
from jaxdp.solvers.columns import KEPT, Constrained, Problem, generate_columns
from jaxdp.solvers.criteria import reaches_one
from jaxdp.solvers.guard import guarded
from jaxdp.solvers.result import UNFINISHED, Status


def solve_constrained(
    mdp: MDP,
    discount: ArrayLike,
    costs: ArrayLike | Mapping[str, ArrayLike],
    budgets: ArrayLike | Mapping[str, ArrayLike],
    start: ArrayLike | Mapping[str, Any] | None = None,
    *,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    throw: bool = True,
) -> Constrained:
    """Maximise the start's value, while its expected discounted costs stay within budgets.

    Budgets that can't be met together fail with `Status.INFEASIBLE`.

    Args:
        costs: [K, S, A], or a mapping from names to [S, A], such as a table's `mdp.costs`.
        budgets: [K], or a mapping from some of those names. They are totals, and not per step.
        start: as in `simulate`.
        tolerance: the absolute error allowed. By default 1e-8 of the value and the budgets' worth,
            or the best that the dtype allows.
        max_iterations: the most ordinary solves, 10,000 by default.

    References:
        Altman (1999), *Constrained Markov Decision Processes*.

    Examples:
        >>> waiting = np.array([[1.0, 0.0]] * 3)
        >>> forest = envs.forest_management()
        >>> plan = jaxdp.solve_constrained(forest, 0.9, {"wait": waiting}, {"wait": 8}, start=0)
        >>> print(f"{plan.value:.3f}")
        20.995
    """
    settings = read.read_settings(mdp, tolerance, max_iterations)
    refuse_timing(mdp, "solve_constrained")
    discount, mdp = read.discount(discount), mdp.stored()
    if mdp.batch_shape or any(np.ndim(x) for x in jax.tree.leaves((discount, settings))):
        raise ValueError(
            "solve_constrained takes one model and one discount; use jax.vmap or sweep"
        )
    if reaches_one(discount):
        raise ValueError("solve_constrained does not combine with discount 1")
    names = list(budgets) if isinstance(budgets, Mapping) else None
    first = xp.asarray(start_distribution(mdp, start), mdp.dtype)
    problem = Problem(core(mdp), discount, *_read(mdp, costs, budgets, names), first)
    plan = make_plan(throw, progress=False)
    result = in_stages(generate_columns, plan, False, to_device(problem), settings)
    status = xp.where(plan.throw | (result.status == UNFINISHED), result.status, 0)
    shown = jnp.where(
        result.status == Status.INFEASIBLE.value, result.shortfall, result.error_bound
    )
    result = guarded(result, status, shown) if plan.throw or plan.quick else result
    fields: Any = {"states": mdp.states, "actions": mdp.actions}
    for field in ("costs", "multipliers") if names else ():
        fields[field] = dict(zip(names or (), getattr(result, field), strict=True))
    return dataclasses.replace(result, **fields)


def _read(mdp: MDP, costs: Any, budgets: Any, names: list[str] | None) -> tuple[Any, Any]:
    if names is not None:
        known = list(costs) if isinstance(costs, Mapping) else []
        if missing := [name for name in names if name not in known]:
            raise ValueError(f"there is no cost named {missing[0]!r}, only {known}")
        costs, budgets = [costs[name] for name in names], list(budgets.values())
    elif isinstance(costs, Mapping):
        raise TypeError(f"costs have names, so give budgets by name too, among {list(costs)}")
    costs, budgets = (floats(*x, mdp.rewards) for x in (("costs", costs), ("budgets", budgets)))
    if costs.shape == mdp.rewards.shape and budgets.size == 1:
        costs, budgets = costs[None], budgets.reshape(1)
    if budgets.ndim != 1 or not len(budgets) or costs.shape != (len(budgets), *mdp.rewards.shape):
        raise ValueError(
            f"for K budgets, costs must have shape (K, {mdp.num_states}, {mdp.num_actions}), not "
            f"{costs.shape} for budgets of shape {budgets.shape}"
        )
    require_memory(
        16 * (len(costs) + 1) * mdp.num_states * (2 * mdp.num_actions + KEPT),
        f"a solve with {len(costs):,} budgets",
        "use fewer of them",
        on_device=True,
    )
    mask, terminal = fetch((mdp.mask, mdp.terminal))
    costs = xp.where(mask if terminal is None else mask & ~terminal[:, None], costs, 0)
    if not is_traced(costs) and not (finite := np.isfinite(costs)).all():
        number, *pair = np.unravel_index(finite.argmin(), costs.shape)
        place = describe_pair(mdp.states, mdp.actions, *pair)
        raise ValueError(f"cost {names[number] if names else number} is not finite at {place}")
    if not is_traced(budgets) and not np.isfinite(budgets).all():
        raise ValueError(f"budgets must be finite, not {budgets}; leave out one with no limit")
    return costs.astype(mdp.dtype), budgets.astype(mdp.dtype)
