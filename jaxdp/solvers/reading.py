"""Read a result at states that are given by name, and between them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdp._internal.backends import xp
from jaxdp.model.space import free_names, is_continuous
from jaxdp.solvers.result import Result


def at(result: Result, state: Mapping[str, Any]) -> dict[str, Array]:
    indices, weights = result.states.around(state)

    def between(table: Any) -> Array:
        return (jnp.where(weights > 0, table, 0) * weights).sum(-1)

    fields = {name: getattr(result, name) for name in ("gain", "values")}
    found = {name: between(x[..., indices]) for name, x in fields.items() if x is not None}
    stochastic = result.policy.ndim > result.values.ndim

    def by_option(read: Callable[[Any], Any], table: Any) -> Any:
        if not stochastic:
            return read(table[..., indices])
        read_all = read(jnp.moveaxis(table, -1, 0)[..., indices])
        return xp.moveaxis(read_all, 0, -1)

    if stochastic:
        found["policy"] = by_option(between, result.policy)
    if stochastic and result.choices is None:
        return found
    result.actions.require_labels()
    nearest = weights.argmax(-1)[..., None] == np.arange(weights.shape[-1])

    def label(axis: int, labels: Any, actions: Int[Array, "... C"]) -> Any:
        place = jnp.unravel_index(actions.clip(0), result.actions.shape)[axis]
        if is_continuous(labels):
            return between(jnp.where(actions < 0, np.nan, jnp.asarray(labels)[place]))
        chosen = jnp.where(nearest, place, 0).sum(-1)
        named = (jnp if isinstance(labels, range) else np).asarray(labels)[chosen]
        if not stochastic:
            return named
        closed = jnp.any(nearest & (actions < 0), -1)
        if named.dtype.kind in "biuf":
            return jnp.where(closed, np.nan, named)
        return np.where(np.asarray(closed), None, named)  # type: ignore[call-overload]

    taken = result.choices if stochastic else result.policy
    names = free_names(result.actions.axes, set(found))
    for axis, (name, labels) in enumerate(zip(names, result.actions.axes.values(), strict=True)):
        found[name] = by_option(functools.partial(label, axis, labels), taken)
    return found
