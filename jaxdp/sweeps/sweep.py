"""Call a function on the product of named axes."""

import json
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
lazy import xarray as xr

from jaxdp._internal.devices import chosen_devices, on_first_of
from jaxdp.solvers import Status, settings
from jaxdp.sweeps import processes
from jaxdp.sweeps.axes import split
from jaxdp.sweeps.identity import describe_settings
from jaxdp.sweeps.layout import OUTCOME
from jaxdp.sweeps.points import Points
from jaxdp.sweeps.program import MAX_POINTS
from jaxdp.sweeps.resume import run_into_store
from jaxdp.sweeps.table import run_in_memory


def sweep(
    fn: Callable[..., Any],
    /,
    *,
    discount: Any = None,
    store: str | os.PathLike | None = None,
    **axes: Any,
) -> xr.Dataset:
    """Call `fn(**point)` on the product of the axes, and name a dimension after each.

    If `fn` returns an MDP, it is solved at `discount`. If it returns a result or a dict of
    arrays, that is kept, and `discount` goes to `fn`. A list, tuple, range or array is an axis;
    anything else is passed along. Numeric axes are traced, and one that can't be is looped over.
    A failed point holds NaN and its status, and the sweep warns with the count.

    `store` names a Zarr folder that takes the results as they finish, and from which the dataset
    reads on demand. Running the same sweep again resumes it. The points are spread over the
    devices of `jax.set_mesh` or `jax.default_device`, or else all local ones, and over the
    processes of `jax.distributed`, which must all make the same call.

    >>> table = jaxdp.sweep(envs.forest_management, discount=[0.5, 0.9], fire=[0.1, 0.5])
    >>> table["values"].dims
    ('discount', 'fire', 'age')
    >>> table["values"].sel(discount=0.9, age=0).round(2).to_numpy().tolist()
    [26.24, 8.1]
    """
    if discount is not None:
        if settings.discount(discount).ndim > 1:
            raise ValueError("discount must be a number or a flat list of them")
        axes = {"discount": discount} | axes
    varied, fixed = split(axes)
    if (count := math.prod(map(len, varied.values()))) > MAX_POINTS:
        raise MemoryError(f"a sweep of {count:,} points exceeds the limit of {MAX_POINTS:,}")
    if processes.several():
        processes.require_same(json.dumps(describe_settings(varied, fixed)))
    devices = chosen_devices()
    # The points are spread over a mesh's devices, and each point runs on one.
    with jax.set_mesh(None), on_first_of(devices):
        points = Points(fn, fixed, varied, devices)
        dataset = run_in_memory(points) if store is None else run_into_store(points, Path(store))

    outcome = dataset[OUTCOME].to_numpy()
    if failures := np.count_nonzero(outcome):
        first = Status(outcome.flat[np.argmax(outcome != 0)])
        warnings.warn(
            f"{failures:,} of {count:,} points failed and hold NaN, the first with "
            f"{first.explanation}",
            RuntimeWarning,
            stacklevel=2,
        )
        if "status" not in dataset:
            return dataset.rename({OUTCOME: "status"})
    return dataset.drop_vars(OUTCOME)
