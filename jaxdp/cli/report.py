"""What the subcommands print."""

import decimal
import hashlib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
lazy import xarray as xr

from jaxdp import MDP, Result, Status, display
from jaxdp._internal.devices import chosen_devices
from jaxdp.cli.catalog import Model
from jaxdp.cli.job import Job
from jaxdp.display.content import WALL, directions, first_stage, likeliest_actions, marks_of
from jaxdp.display.text import aligned, named, numerals, printable
from jaxdp.model.space import is_continuous

_MOST_POINTS = 40
_MOST_OWN_STATES = 1000
_VALUES_AT_ONCE = 2**21


def catalogue(models: list[Model], width: int) -> str:
    indent = max(len(model.name) for model in models) + 2
    lines = (
        textwrap.fill(
            model.summary,
            max(width, 40),
            initial_indent=model.name.ljust(indent),
            subsequent_indent=" " * indent,
        )
        for model in models
    )
    return "\n".join([*lines, "", "For a model's parameters: jaxdp solve MODEL --help"])


def solution(job: Job, mdp: MDP, result: Result, width: int) -> str:
    sizes = f"{mdp.num_states:,} states, {mdp.num_actions:,} actions"
    parts = [f"{printable(job.model.name)}: {sizes}, {job.criterion()}, on {_device(1)}"]
    continuous = any(map(is_continuous, mdp.states.axes.values()))
    if (len(mdp.state_shape) == 2 and not continuous) or directions(mdp):
        policy = "policy" if result.log_policy is None else "likeliest actions"
        parts += [
            f"{policy} ({', '.join(mdp.actions.axes)})".replace(" (action)", "")
            + f"\n{display.policy_board(mdp, result, width=width)}",
            f"{'values' if result.gain is None else 'bias'}\n"
            + display.value_board(mdp, result, width=width),
        ]
    elif job.model.file and mdp.num_states <= _MOST_OWN_STATES:
        parts.append(display.table(mdp, result, rows=_MOST_OWN_STATES))
    else:
        hint = "\n--output FILE.csv writes every state" * bool(job.model.file)
        parts.append(display.table(mdp, result) + hint)

    name = "values" if result.gain is None else "gain"
    open_cells = np.asarray(getattr(first_stage(result), name))[marks_of(mdp) != WALL]
    low, high = numerals(np.array([open_cells.min(), open_cells.max()]), 8)
    span = low if low == high else f"from {low} to {high}"
    bound = _rounded_up(float(result.error_bound)) + " if monotone as declared" * result.assumed
    parts.append(f"{name} {span}, error ≤ {bound}")
    return "\n\n".join(parts)


def spending(job: Job, found: Any) -> str:
    """What a policy within budgets earns and spends from its start."""
    rows = [["cost", "budget", "spent", "multiplier"]]
    for name in job.aims.budgets:
        figures = job.settings[f"budget-{name}"], found.costs[name], found.multipliers[name]
        rows.append([printable(name), *(f"{float(x):.8g}" for x in figures)])
    origin = "the start" if job.aims.start is None else printable(job.aims.start)
    bound = _rounded_up(float(found.error_bound))
    return f"{aligned(rows)}\n\nvalue from {origin} {float(found.value):.8g}, error ≤ {bound}"


def sweep(job: Job, dataset: xr.Dataset, seconds: float) -> str:
    """The dataset is read a block at a time, since a store may be larger than memory."""
    status, bounds = (at_points(job, dataset[name]) for name in ("status", "error_bound"))
    name = "gain" if "gain" in dataset else "value"
    extremes = _extremes(job, dataset["gain" if "gain" in dataset else "values"])
    if status.size <= _MOST_POINTS:
        body = _points(job, dataset, name, extremes)
    else:
        body = _effects(job, dataset, name, extremes[1])
    solved = status == Status.CONVERGED
    where = _device(min(len(chosen_devices()), status.size))
    return (
        f"{printable(job.model.name)}: {status.size:,} settings, {job.criterion()}, on {where}\n\n"
        f"{body}\n\n{solved.sum():,} solved in {seconds:.1f} s with compilation, "
        f"every error ≤ {_rounded_up(bounds[solved].max())}"
    )


def at_points(job: Job, array: xr.DataArray) -> np.ndarray:
    """An array in memory, with the swept axes first and in the order typed."""
    return array.compute().transpose(*job.axes, ..., missing_dims="ignore").to_numpy()


def _blocks(array: xr.DataArray, axes: Sequence[str]) -> Iterator[dict[str, slice]]:
    """Cut some axes into blocks of bounded size, in the order that they are stored."""
    size, cuts = array.size, {}
    for axis in (str(dim) for dim in array.dims if dim in axes):
        size //= array.sizes[axis]
        step = max(1, _VALUES_AT_ONCE // size)
        cuts[axis] = [slice(i, i + step) for i in range(0, array.sizes[axis], step)]
    return (dict(zip(cuts, block, strict=True)) for block in itertools.product(*cuts.values()))


def _extremes(job: Job, values: xr.DataArray) -> np.ndarray:
    """The lowest, mean and highest value at each point."""
    extremes = np.empty((3, *map(len, job.axes.values())))
    for block in _blocks(values, list(job.axes)):
        part = at_points(job, values.isel(block))
        part = part.reshape(*part.shape[: len(job.axes)], -1)
        # NaN marks a failed point, and a state that only other points have.
        present = ~np.isnan(part)
        with np.errstate(invalid="ignore"):
            means = part.sum(-1, where=present) / present.sum(-1)
        place = slice(None), *(block[axis] for axis in job.axes)
        extremes[place] = np.fmin.reduce(part, -1), means, np.fmax.reduce(part, -1)
    return extremes


def _actions(dataset: xr.Dataset, place: dict[str, Any]) -> np.ndarray:
    return likeliest_actions(dataset[["policy"]].isel(place).compute()).to_numpy()


def _points(job: Job, dataset: xr.Dataset, name: str, extremes: np.ndarray) -> str:
    """A line for each point. Points with the same policy have the same number for it."""
    status, bounds = (at_points(job, dataset[name]) for name in ("status", "error_bound"))
    columns = [numerals(column, 6) for column in extremes]
    choices = "likeliest actions" if "log_policy" in dataset else "policy"
    rows = [[*job.axes, f"lowest {name}", "mean", "highest", "error ≤", choices]]
    policies: dict[bytes, int] = {}
    for point, place in enumerate(np.ndindex(status.shape)):
        row = [printable(axis[i]) for axis, i in zip(job.axes.values(), place, strict=True)]
        if status[place]:
            row += ["failed", "", "", "", ""]
        else:
            actions = _actions(dataset, dict(zip(job.axes, place, strict=True)))
            digest = hashlib.sha256(actions.tobytes()).digest()
            policy = policies.setdefault(digest, len(policies) + 1)
            row += [*(x[point] for x in columns), _rounded_up(bounds.item(place)), f"#{policy}"]
        rows.append(row)
    return aligned(rows)


def _effects(job: Job, dataset: xr.Dataset, name: str, means: np.ndarray) -> str:
    """What each parameter does from its first setting to its last, averaged over the others."""
    rows = [
        ["parameter", "first", "last", "count", f"mean {name}: first", "last", "actions changed"]
    ]
    for axis, (parameter, settings) in enumerate(job.axes.items()):
        ends = np.moveaxis(means, axis, 0)[[0, -1]].reshape(2, -1)
        with np.errstate(invalid="ignore"):
            levels = np.nansum(ends, 1) / np.sum(~np.isnan(ends), 1)
        changed = _share_changed(job, dataset, parameter)
        span = printable(settings[0]), printable(settings[-1]), f"{len(settings):,}"
        rows.append([parameter, *span, *numerals(levels, 6), f"{changed:.1%}"])
    lines = [aligned(rows), ""]
    if not np.isnan(means).all():
        for word, pick in ("lowest", np.nanargmin), ("highest", np.nanargmax):
            place = np.unravel_index(pick(means), means.shape)
            point = (axis[i] for axis, i in zip(job.axes.values(), place, strict=True))
            lines.append(f"{word} mean {name} {means[place]:.6g} at {named(job.axes, point)}")
    return "\n".join(lines)


def _share_changed(job: Job, dataset: xr.Dataset, parameter: str) -> float:
    changed = compared = 0
    for block in _blocks(dataset["policy"].isel({parameter: 0}), list(job.axes)):
        before, after = (_actions(dataset, block | {parameter: end}) for end in (0, -1))
        both = (before >= 0) & (after >= 0)
        changed += int(np.sum((before != after) & both))
        compared += int(both.sum())
    return changed / compared if compared else np.nan


def _device(count: int) -> str:
    device = chosen_devices()[0]
    name = "CPU" if device.platform == "cpu" else device.device_kind
    return name if count == 1 else f"{count} × {name}"


def _rounded_up(bound: float) -> str:
    """Two digits of a bound that is still a bound."""
    context = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(float(bound))):.2g}"
