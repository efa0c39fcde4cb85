"""Save and load models and results, in a versioned format that holds no code."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdp._internal.atomic import replacing
from jaxdp.interop import container
from jaxdp.interop.stored_model import model_arrays, read_model
from jaxdp.interop.stored_result import (
    constrained_arrays,
    read_constrained,
    read_result,
    result_arrays,
)
from jaxdp.model import MDP, Space, inputs
from jaxdp.solvers import Constrained, Result

_LABEL_KINDS = "biufcSUMm"
_PLAIN = str, int, float, bool, type(None)


def save(
    path: str | os.PathLike[str],
    saved: MDP | Result | Constrained,
    *,
    realised_rewards: bool = True,
) -> None:
    """Write a model or a result, or a batch of either. The file appears whole or not at all.

    A file that is there already keeps its permissions and links.
    Transitions and rewards that a model computes are stored as tables, or refused if too large.

    Args:
        realised_rewards: if False, keep only each state-action pair's mean reward.

    Examples:
        >>> jaxdp.save("forest.jaxdp", envs.forest_management())
        >>> jaxdp.load("forest.jaxdp").actions.label(1)
        'cut'
    """
    if isinstance(path, MDP | Result | Constrained):
        raise TypeError("the path comes first, as in save(path, model)")
    header: dict[str, Any]
    if isinstance(saved, MDP):
        header = {"holds": "model", "batch": saved.batch_shape, "dtype": str(saved.dtype)}
        mdp = saved if realised_rewards else dataclasses.replace(saved, outcomes=None)
        arrays = model_arrays(mdp)
    elif isinstance(saved, Result):
        header = {"holds": "result", "batch": saved.status.shape, "dtype": str(saved.values.dtype)}
        header |= {name: getattr(saved, name) for name in ("horizon", "assumed", "risk")}
        arrays = result_arrays(saved)
    elif isinstance(saved, Constrained):
        header = {"holds": "constrained", "batch": saved.status.shape}
        header["dtype"], arrays = str(saved.value.dtype), constrained_arrays(saved)
    else:
        raise TypeError(f"save takes an MDP or a Result, not {type(saved).__name__}")
    for name, space in ("states", saved.states), ("actions", saved.actions):
        header[name] = _described(space, name, arrays)
    with replacing(Path(path)) as draft:
        container.write(draft, header, arrays)
        del arrays
        # Whoever saves can still act on a fault. Whoever loads, years later, can't.
        try:
            load(draft)
        except ValueError as error:
            cause = error.__cause__ or error
            raise ValueError(f"can't save {path}, which would not load again: {cause}") from None


def load(path: str | os.PathLike[str]) -> Any:
    """The model or result that `save` wrote, checked anew. Raises ValueError for other files.

    Examples:
        >>> jaxdp.save("result.jaxdp", jaxdp.solve(envs.forest_management(), 0.9))
        >>> print(jaxdp.load("result.jaxdp").values.round(3))
        [26.244 29.484 33.484]
    """
    with container.opened(Path(path)) as contents:
        header = contents.header
        if header["holds"] not in _READERS or header["dtype"] not in ("float32", "float64"):
            raise ValueError(f"it claims to hold {header['holds']!r} in {header['dtype']!r}")
        batch = tuple(header["batch"])
        if not all(type(size) is int and size >= 0 for size in batch):
            raise ValueError(f"its batch has the shape {batch}")
        states, actions = (_space(contents, name) for name in ("states", "actions"))
        if states.size * actions.size > inputs.MAX_PAIRS:
            raise ValueError(f"it claims {states.size:,} states and {actions.size:,} actions")
        loaded = _READERS[header["holds"]](contents, batch, states, actions)
    if jax.dtypes.canonicalize_dtype(header["dtype"]) != header["dtype"]:
        raise ValueError(
            f"{path} holds float64 numbers, which would be rounded now that JAX's 64-bit mode is "
            "off; unset JAX_ENABLE_X64"
        )
    return loaded


_READERS: frozendict[str, Any] = frozendict(
    model=read_model, result=read_result, constrained=read_constrained
)


def _described(space: Space, folder: str, arrays: dict[str, Any]) -> list[dict[str, Any]]:
    """The header's entry for each axis. Marks, and labels of one type, are added to `arrays`."""
    arrays[f"{folder}/marks"] = None if space.marks is None else np.asarray(space.marks, str)
    axes = []
    for number, (name, labels) in enumerate(space.axes.items()):
        if not isinstance(name, str):
            raise TypeError(f"can't save the axis {name!r}, whose name is not a string")
        axis: dict[str, Any] = {"name": name} | ({"grid": True} if name in space.grids else {})
        if isinstance(labels, range):
            axis["range"] = labels.start, labels.stop, labels.step
        elif np.asarray(labels).dtype.kind in _LABEL_KINDS:
            arrays[f"{folder}/{number}"] = labels
        else:
            axis["labels"] = [_plain(name, label) for label in labels]
        arrays[f"{folder}/{number}_by_time"] = space.by_time.get(name)
        axes.append(axis)
    return axes


def _plain(axis: str, label: Any) -> Any:
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    if type(label) not in _PLAIN:
        raise TypeError(
            f"can't save the label {label!r} of the axis {axis!r}; use strings or numbers"
        )
    return label


def _space(contents: container.Contents, folder: str) -> Space:
    axes: dict[str, Any] = {}
    for number, axis in enumerate(contents.header[folder]):
        if not isinstance(name := axis["name"], str) or name in axes:
            raise ValueError(f"an axis is named {name!r}")
        if "range" in axis:
            axes[name] = range(*axis["range"])
        elif "labels" in axis:
            axes[name] = np.array([_plain(name, label) for label in axis["labels"]], object)
        else:
            axes[name] = contents.array(f"{folder}/{number}", _LABEL_KINDS, (None,))
    if not axes:
        raise ValueError(f"its {folder} have no axes")
    space, marks = Space.of(axes, folder), contents.optional(f"{folder}/marks", "U")
    if marks is not None and np.broadcast_shapes(marks.shape, space.shape) != space.shape:
        raise ValueError(f"marks of shape {marks.shape} exceed {folder} of shape {space.shape}")
    tables = {
        name: contents.optional(f"{folder}/{number}_by_time", "f", (None, len(labels)))
        for number, (name, labels) in enumerate(space.axes.items())
    }
    by_time = {name: table for name, table in tables.items() if table is not None}
    grids = tuple(axis["name"] for axis in contents.header[folder] if axis.get("grid") is True)
    return Space(space.axes, marks, by_time=by_time, grids=grids)
