"""Let a solver take a sharded model: one program on all its devices, hiding the spare states."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdp._internal.backends import is_traced
from jaxdp._internal.compilation import compiled_for, transforming, under_axis
from jaxdp.model import MDP
from jaxdp.model.policy import Solution, policy_in
from jaxdp.solvers import settings
from jaxdp.solvers.calls import QUICK_AXIS, conclude, make_plan
from jaxdp.solvers.criteria import reaches_one
from jaxdp.solvers.result import ANSWERS, Result
lazy from jaxdp.model.sharding import Sharded

_NUMBERS = "discount", "temperature", "tolerance", "max_iterations"
_POLICIES, _VALUES = ("policy", "initial_policy"), ("initial_values", "terminal_values")


def takes_sharded[F: Callable[..., Result]](solver: F) -> F:
    @functools.wraps(solver)
    def call(mdp: Any, *args: Any, **kwargs: Any) -> Result:
        if isinstance(mdp, MDP) or not isinstance(mdp, Sharded):
            return solver(mdp, *args, **kwargs)
        given = inspect.signature(solver).bind(mdp, *args, **kwargs).arguments
        return _solve(solver, given.pop("mdp"), **given)

    return call  # type: ignore[return-value]


def _solve(solver: Callable[..., Result], mdp: Sharded, throw: bool = True, **given: Any) -> Result:
    if under_axis(QUICK_AXIS):
        raise TypeError("a sharded solve takes all its devices, so a sweep must loop over it")
    given = {name: x for name, x in given.items() if x is not None}
    for name, value in given.items():
        if (name in ("risk", "history") and value) or callable(value):
            what = f"a function as {name}" if name != "risk" and callable(value) else name
            raise ValueError(f"a sharded model does not combine with {what}")
    arrays = {
        x: _read(x, given.pop(x), mdp) for x in (*_NUMBERS, *_POLICIES, *_VALUES) if x in given
    }
    # Only a plain 1 reaches the solver for total reward.
    if "discount" in arrays and reaches_one(arrays["discount"]):
        given["discount"] = (
            tuple(x) if isinstance(x := arrays.pop("discount").tolist(), list) else x
        )
    plan, mesh = make_plan(throw and not transforming()), mdp.transition.mesh
    # An eager call raises from the host, where the error keeps its type.
    fixed = frozendict(given, throw=throw and transforming())
    within = jax.sharding.use_abstract_mesh if transforming() else jax.set_mesh
    with within(mesh.abstract_mesh if transforming() else mesh):  # type: ignore[arg-type]
        result = _on_devices(solver, fixed, mdp, arrays)
    return conclude(lambda: result, mdp, plan)  # type: ignore[arg-type]


def _read(name: str, value: Any, mdp: Sharded) -> Any:
    if name == "discount":
        return settings.discount(value)
    if name in _NUMBERS:
        check = settings.count if name == "max_iterations" else settings.positive
        if isinstance(value, Mapping):
            return {axis: check(name, x) for axis, x in value.items()}
        return check(name, value)
    value = policy_in(value) if isinstance(value, Solution) else value
    value = np.asarray(value) if isinstance(value, list) and not is_traced(value) else value
    for array in jax.tree.leaves(value):
        if np.shape(array)[:1] != (mdp.num_states,):
            raise ValueError(
                f"{name} must have a row for each of {mdp.num_states:,} states, not shape "
                f"{np.shape(array)}"
            )
    return value


@compiled_for("solver", "fixed")
def _on_devices(
    solver: Callable[..., Result], fixed: Mapping[str, Any], mdp: Sharded, arrays: dict[str, Any]
) -> Result:
    size, mesh = mdp.num_states, mdp.transition.mesh
    spare = len(mdp.rewards) - size

    def padded(x: Any) -> Any:
        return jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), "edge")

    arrays = {k: x if k in _NUMBERS else jax.tree.map(padded, x) for k, x in arrays.items()}
    result = solver(mdp.padded(), **arrays, **fixed)
    axis = result.values.ndim - 1

    def trimmed(x: Any) -> Any:
        # JAX splits an array only evenly.
        spec = PartitionSpec() if spare else PartitionSpec(*[None] * axis, *mesh.axis_names)
        x = jax.lax.slice_in_dim(x, 0, size, axis=axis)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    fields = {name: jax.tree.map(trimmed, getattr(result, name)) for name in ANSWERS}
    return dataclasses.replace(result, **fields)
