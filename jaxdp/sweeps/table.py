"""Keep a sweep's results in memory."""

import numpy as np
lazy import xarray as xr

from jaxdp._internal.memory import require_memory
from jaxdp.sweeps import processes
from jaxdp.sweeps.layout import OUTCOME, Layout, fits_in_floats
from jaxdp.sweeps.points import Points
from jaxdp.sweeps.program import Chunk


def run_in_memory(points: Points) -> xr.Dataset:
    layout, arrays = _over_processes(points) if processes.several() else _in_one_process(points)
    failed = arrays[OUTCOME] != 0
    if failed.any() and not layout.holds_results:
        for name in arrays.keys() - {OUTCOME, "status"}:
            if arrays[name].dtype.kind in "biu":
                kind = float if fits_in_floats(arrays[name]) else object
                arrays[name] = np.where(failed, np.nan, arrays[name].astype(kind).T).T
    variables = {
        name: ((*layout.axes, *layout.variables[name].dims), x.reshape(layout.shape + x.shape[1:]))
        for name, x in arrays.items()
    }
    return xr.Dataset(variables, layout.coordinates())


def _in_one_process(points: Points) -> tuple[Layout, dict[str, np.ndarray]]:
    """The outputs themselves show what room they need."""
    chunks: list[Chunk] = []
    samples: dict[int, Chunk] = {}
    for chunk in points.run():
        chunks.append(chunk)
        if chunk.outputs is not None:
            if not samples:
                _require_room(Layout(points.axes, [chunk.outputs]))
            samples.setdefault(chunk.group, chunk)
    layout = Layout(points.axes, (chunk.outputs for chunk in samples.values()))
    arrays = _blanks(layout)
    while chunks:
        _fill(layout, arrays, chunks.pop())
    return layout, arrays


def _over_processes(points: Points) -> tuple[Layout, dict[str, np.ndarray]]:
    with processes.together():
        layout = Layout(points.axes, points.samples())
        arrays = _blanks(layout)
        for chunk in points.run(processes.share(np.arange(layout.count))):
            _fill(layout, arrays, chunk)
    return layout, {name: processes.gather(array) for name, array in arrays.items()}


def _require_room(layout: Layout) -> None:
    require_memory(
        2 * layout.count * sum(layout.point_bytes().values()),
        f"keeping the results of {layout.count:,} points",
        "give a store, or sweep a function that returns only the numbers that you need",
    )


def _blanks(layout: Layout) -> dict[str, np.ndarray]:
    _require_room(layout)
    return {name: layout.blanks(name, layout.count) for name in layout.variables}


def _fill(layout: Layout, arrays: dict[str, np.ndarray], chunk: Chunk) -> None:
    for name, rows in layout.align(chunk).items():
        arrays[name][chunk.rows] = rows
