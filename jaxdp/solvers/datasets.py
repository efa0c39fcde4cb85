"""A result's fields, over named and labelled dimensions."""

from collections.abc import Collection
from typing import Any

import numpy as np
lazy import xarray as xr

from jaxdp.model import Space
from jaxdp.model.space import free_names
from jaxdp.solvers.result import ANSWERS, Result

_SCALARS = "error_bound", "converged", "status", "iterations"


def blank(dtype: np.dtype) -> Any:
    """What stands for an entry that is missing."""
    return {"f": np.nan, "c": np.nan, "i": -1}.get(dtype.kind, dtype.type())


def labelled(
    result: Result, leading: int | None, reserved: Collection[str] = ()
) -> dict[str, tuple[dict[str, Any], np.ndarray]]:
    """The dimensions of `to_xarray` and of sweeps. A state axis whose name is taken gets a `_`."""
    batch = result.status.shape
    leading = len(batch) if leading is None else leading
    extra: dict[str, Any] = {f"batch_{i}": range(size) for i, size in enumerate(batch[leading:])}
    arrays = {name: x for name in (*ANSWERS, *_SCALARS) if (x := getattr(result, name)) is not None}
    if result.assumed:
        arrays["assumed"] = np.full(batch, True)
    timed, last = result.values.ndim - len(batch) == 2, _dimension_of_policy(result)
    names = free_names(result.states.axes, {*reserved, *arrays, *extra, *["time"] * timed, *last})
    fields = {}
    for name, array in arrays.items():
        dims, trailing = dict(extra), array.shape[len(batch) :]
        if trailing and timed:
            dims["time"], trailing = range(trailing[0]), trailing[1:]
        if trailing:
            dims |= zip(names, result.states.axes.values(), strict=True)
            dims |= zip(last, map(range, trailing[1:]), strict=False)
        shape = (*batch[:leading], *map(len, dims.values()))
        fields[name] = dims, np.asarray(array).reshape(shape)
    return fields


def _dimension_of_policy(result: Result) -> list[str]:
    """The one that a policy of probabilities has beyond those of the values."""
    if result.policy.ndim == result.values.ndim:
        return []
    return ["action" if result.choices is None else "option"]


def to_xarray(result: Result) -> xr.Dataset:
    reserved = {"discount", "gain", "log_policy"}
    fields, stochastic = labelled(result, 0, reserved), _dimension_of_policy(result) == ["action"]
    batch, dimensions = fields["status"][0], fields["values"][0]
    names = list(dimensions)[-len(result.states.axes) :]
    timed = len(dimensions) > len(batch) + len(names)

    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = dict(dimensions)
    for name, (dims, array) in fields.items():
        variables[name] = xr.Variable(tuple(dims), array)
        if timed and name in ("policy", "log_policy", "choices"):
            # No decision is left at the last time.
            variables[name] = variables[name].pad(time=(0, 1), constant_values=blank(array.dtype))
    time = xr.Variable("time", coordinates["time"]) if timed else xr.Variable((), 0)
    for old, name in zip(result.states.axes, names, strict=True):
        if (table := result.states.by_time.get(old)) is not None:
            points = table[np.minimum(time.data, len(table) - 1)]
            coordinates[f"{name}_points"] = (*time.dims, name), points
    chosen = variables["policy" if result.choices is None else "choices"]
    if stochastic:
        chosen = xr.Variable("action", np.arange(result.actions.size))
    labels = _action_labels(result.actions, chosen, time)
    # The labels of the axis `action` are the coordinates of the dimension of that name.
    names = free_names(
        labels, {*reserved, *fields, *dimensions, *["option"] * ("choices" in fields)}
    )
    (coordinates if stochastic else variables).update(zip(names, labels.values(), strict=True))
    discount = np.broadcast_to(result.discount, result.status.shape)
    ordered = sorted(variables.items(), key=lambda item: item[0] in _SCALARS)
    return xr.Dataset(dict(ordered), coordinates | {"discount": (tuple(batch), discount)})


def _action_labels(actions: Space, chosen: xr.Variable, time: xr.Variable) -> dict[str, Any]:
    """On each axis, with NaN where the index is -1."""
    times = (time if actions.by_time else 0) + 0 * chosen
    chosen = chosen.set_dims(times.sizes)
    labels = actions.labels_of(chosen.data.clip(0), times.data)
    named = {name: chosen.copy(data=label) for name, label in labels.items()}
    return {name: x.where(chosen >= 0) for name, x in named.items()} if chosen.min() < 0 else named
