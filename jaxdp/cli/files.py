"""Write results, and read them to resume. A file appears whole or not at all."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
lazy import pandas as pd
lazy import xarray as xr

import jaxdp
from jaxdp import MDP, Result, Status
from jaxdp._internal.atomic import replacing
from jaxdp.display.content import action_axes, first_stage, likeliest_actions
from jaxdp.display.text import printable
from jaxdp.model.mdp import terminal_of

_ROWS_AT_ONCE = 2**17
# What a spreadsheet would run. A plain negative number is safe.
_FORMULA = re.compile(r"\s*[=+\-@](?![\d.]+$)")


def write_solution(path: Path, mdp: MDP, result: Result) -> None:
    # A sweep of no axes labels the result as any other does, but blanks an unfinished one.
    finished = dataclasses.replace(first_stage(result), status=result.status * 0)
    dataset = jaxdp.sweep(lambda: finished).assign(status=int(result.status))
    values = dataset["values"]
    write_results(path, dataset, lambda: values.copy(data=terminal_of(mdp).reshape(values.shape)))


def read_values(path: Path, mdp: MDP) -> np.ndarray:
    """The values that `write_solution` wrote. Any that are not finite start from 0."""
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as saved:
                values = saved["values"].ravel()
        else:
            frame = pd.read_csv(path, usecols=lambda name: name in ("value", "bias"))
            values = frame.iloc[:, 0].to_numpy(float)
    except OSError as error:
        raise OSError(f"can't read {path}: {error.strerror or error}") from None
    except ValueError, LookupError, EOFError, BadZipFile:
        raise ValueError(f"--resume needs what --output wrote, and {path} is not that") from None
    if len(values) != mdp.num_states:
        raise ValueError(f"{path} has {len(values):,} values, for {mdp.num_states:,} states")
    return np.where(np.isfinite(values), values, 0).astype(mdp.dtype)


def write_results(path: Path, dataset: xr.Dataset, terminal: Callable[[], xr.DataArray]) -> None:
    """Only a CSV asks which states are terminal, to name no action for them."""
    with replacing(path) as draft:
        if path.suffix.lower() == ".csv":
            _write_csv(draft, dataset, terminal())
            return
        arrays: Any = {name: x.to_numpy() for name, x in dataset.data_vars.items()}
        # Labels can be held as objects, which would need pickling.
        arrays |= {name: np.array(x.to_numpy().tolist()) for name, x in dataset.coords.items()}
        with draft.open("wb") as file:
            np.savez(file, **arrays, dims=np.array(dataset["values"].dims))


def _write_csv(path: Path, dataset: xr.Dataset, terminal: xr.DataArray) -> None:
    """A row for each state at each point, with the action by its label."""
    values, actions = dataset["values"], action_axes(dataset)
    chosen = likeliest_actions(dataset)
    chosen = chosen.copy(data=chosen.variable.where(~terminal.variable, -1).to_numpy())
    columns = {str(dim): _escaped_labels(dataset[dim]) for dim in values.dims}
    columns |= {"gain": dataset["gain"], "bias": values} if "gain" in dataset else {"value": values}
    columns |= dict.fromkeys(actions, chosen)
    if "action" in dataset["policy"].dims:
        for action, labels in enumerate(zip(*actions.values(), strict=True)):
            columns[f"p({' '.join(map(str, labels))})"] = dataset["policy"].isel(action=action)
    columns |= {
        name: dataset[name] for name in ("error_bound", "assumed", "status") if name in dataset
    }
    views = {
        name: x.variable.set_dims(dict(values.sizes)).to_numpy() for name, x in columns.items()
    }
    words = {name: dict(enumerate(map(_escaped, labels))) for name, labels in actions.items()}
    words["status"] = {status.value: status.name.lower() for status in Status}
    with path.open("w", encoding="utf-8", newline="") as file:
        for first in range(0, values.size, _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            frame = pd.DataFrame({name: view.flat[rows] for name, view in views.items()})
            # Where a sweep changes the states, each point lists only its own.
            absent = np.isnan(values.to_numpy().flat[rows]) & (frame["status"] == Status.CONVERGED)
            frame = frame.assign(**{name: frame[name].map(words[name]) for name in words})
            header: Any = not first and list(map(_escaped, frame))
            frame[~absent].to_csv(file, header=header, index=False, lineterminator="\n")


def _escaped(label: Any) -> str:
    """A label that a spreadsheet will show and not run."""
    if not isinstance(label, str):
        return str(label)
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: printable(match[0]), label)
    return "'" + text if _FORMULA.match(text) else text


def _escaped_labels(labels: xr.DataArray) -> xr.DataArray:
    if labels.dtype.kind in "biuf":
        return labels
    return labels.copy(data=np.array(list(map(_escaped, labels.to_numpy().tolist())), object))
