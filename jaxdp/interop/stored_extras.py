"""A model's timing, costs, limits and padding, as the arrays that docs/saving.md describes."""

import dataclasses
from typing import Any

import numpy as np

from jaxdp._internal.backends import to_device
from jaxdp.interop.container import Contents
from jaxdp.model import MDP
from jaxdp.model.entries import ABSENT, Entries
from jaxdp.model.timing import Timing

_LIMITS = "low", "high"


def extra_arrays(mdp: MDP) -> dict[str, Any]:
    arrays: dict[str, Any] = {"absent": mdp.absent}
    if (timing := mdp.timing) is not None:
        arrays["discounts"] = timing.discounts
        arrays["mean_sojourns" if timing.exponential else "durations"] = timing.durations
        if (own := timing.by_successor) is not None:
            arrays |= {"steps/durations": own.values, "steps/successors": own.successors}
    if mdp.costs:
        arrays |= {"costs/names": list(mdp.costs), "costs/tables": list(mdp.costs.values())}
    if mdp.limits is not None:
        arrays |= {f"limits/{name}": x for name, x in zip(_LIMITS, mdp.limits.values, strict=True)}
        arrays["limits/successors"] = mdp.limits.successors
    return arrays


def timing_options(contents: Contents, folder: str, shape: tuple[int, int]) -> dict[str, Any]:
    exponential = f"{folder}mean_sojourns" in contents
    means = contents.optional(
        folder + ("mean_sojourns" if exponential else "durations"), "f", shape
    )
    own = None
    if means is not None and not exponential and f"{folder}steps/durations" in contents:
        own = _entries(contents, f"{folder}steps/", ("durations",), shape)
        own = dataclasses.replace(own, values=own.values[0])
    durations = None if means is None else Timing(None, means, own, exponential)
    return {"discounts": contents.optional(f"{folder}discounts", "f"), "durations": durations}


def with_other_fields(contents: Contents, folder: str, mdp: MDP) -> MDP:
    """The calls that use them check the rest."""
    fields = {"absent": contents.optional(f"{folder}absent", "b", (mdp.num_states,))}
    if f"{folder}costs/names" in contents:
        names = contents.array(f"{folder}costs/names", "U", (None,)).tolist()
        tables = contents.array(f"{folder}costs/tables", "f", (len(names), *mdp.transition.shape))
        fields["costs"] = dict(zip(names, tables, strict=True))
    if f"{folder}limits/low" in contents:
        fields["limits"] = _entries(contents, f"{folder}limits/", _LIMITS, mdp.transition.shape)
    return dataclasses.replace(mdp, **to_device(fields))


def _entries(
    contents: Contents, folder: str, names: tuple[str, ...], shape: tuple[int, int]
) -> Entries:
    size, successors = (shape[0] * shape[1], shape[0]), None
    if (path := f"{folder}successors") in contents:
        successors = contents.indices(path, (size[0], None), range(ABSENT, shape[0]))
        size = successors.shape
    values = tuple(contents.array(folder + name, "f", size) for name in names)
    if not all(np.all((x >= 0) & (x < np.inf)) for x in values):
        raise ValueError(f"an array in {folder} holds a negative number, an infinity or NaN")
    return Entries(values, successors, successors is not None and bool((successors == -1).any()))  # type: ignore[arg-type]
