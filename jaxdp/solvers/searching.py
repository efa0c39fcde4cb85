"""Solve a model with many actions by bisection, and then certify the answer without it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp._internal.backends import fetch
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import when
from jaxdp.operators import Discounted
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.inexact import InexactPolicyIteration
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import MAX_ITERATIONS, Settings

type Finder = Callable[[Discounted, Settings, Plan], Result]

# Where the policy is not monotone, iterations may cycle.
_PATIENCE = 64


def find_by_search(
    rough: Finder, final: Finder, operator: Discounted, settings: Settings, plan: Plan
) -> Result:
    mdp: Any = operator.mdp
    trusted = mdp.search.trusted
    certain = dataclasses.replace(
        operator, mdp=mdp.with_search(mode="checked" if trusted else "full")
    )
    if plan.history_length:
        return _judged(final(certain, settings, plan), np.int32(0), trusted)
    patience = _PATIENCE if isinstance(plan.method, InexactPolicyIteration) else 100 * _PATIENCE
    searching = dataclasses.replace(operator, mdp=mdp.with_search(mode="bisect"))
    first = rough(searching, settings.at_most(patience), plan)

    def finish() -> Result:
        return final(certain, _settings_to_resume(settings, first), plan)

    last = when(fetch(first.status) != UNFINISHED, finish, first)
    return _judged(last, first.iterations, trusted)


@compiled
def _settings_to_resume(settings: Settings, first: Result) -> Settings:
    limit = MAX_ITERATIONS if settings.max_iterations is None else settings.max_iterations
    return settings._replace(
        values=jnp.where(jnp.isfinite(first.values).all(), first.values, 0),
        max_iterations=jnp.where(limit >= 1, jnp.maximum(limit - first.iterations, 1.0), limit),
    )


def _judged(result: Result, earlier: Any, assumed: bool) -> Result:
    return dataclasses.replace(_counted(result, earlier), assumed=assumed)


@compiled
def _counted(result: Result, earlier: Any) -> Result:
    """A backup that met an unsound pair, or a state with no action, gives an infinite value."""
    unsound = (result.status == Status.PRECISION_LIMIT.value) & ~jnp.isfinite(result.values).all()
    return dataclasses.replace(
        result,
        status=jnp.where(unsound, Status.INVALID_MODEL.value, result.status),
        values=jnp.where(unsound, np.nan, result.values),
        iterations=result.iterations + earlier,
    )
