"""Run the points that a store lacks, once it has proved to belong to this sweep."""

import contextlib
import json
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int
lazy import xarray as xr

from jaxdp.sweeps import comparison, processes
from jaxdp.sweeps.creation import create, is_vacant
from jaxdp.sweeps.fingerprint import fingerprint
from jaxdp.sweeps.identity import describe_environment, describe_settings
from jaxdp.sweeps.layout import OUTCOME, PENDING, Layout
from jaxdp.sweeps.points import Points
from jaxdp.sweeps.store import Arrays, Block, Store

# Chunks wait this long for company, since a file costs far more than a small solve.
_WAIT_SECONDS, _WAIT_BYTES = 0.5, 2**26


def run_into_store(points: Points, path: Path) -> xr.Dataset:
    settings, leader = describe_settings(points.axes, points.fixed), jax.process_index() == 0
    with processes.together():
        layout = _storable(Layout(points.axes, points.samples()))
        origin = {"environment": describe_environment(), "fingerprint": fingerprint(points)}
    if not processes.agree(json.dumps(origin)):
        origin["fingerprint"] = None
    with processes.together():
        if leader and is_vacant(path):
            create(path, layout, {"settings": settings, **origin})
    with processes.together():
        store = Store(path)
        _refuse(store, comparison.other_settings(store.record["settings"], settings))
        _refuse(store, comparison.other_layout(store, layout))
        # No two processes write to one file.
        own = [x for turn, x in enumerate(store.blocks()) if processes.share(np.array(turn))]
        damaged = [x for x in own if not store.is_intact(x, layout.variables.keys() - {OUTCOME})]
        unlabelled = [name for name in layout.coordinates() if store.labels(name) is None]
        intact = not (damaged or unlabelled)
        finished = intact and not _done_and_wanted(store, layout, own, damaged)[1].any()
        # Without the lock, only a record that is read after the points applies to them.
        finished = finished and _has_origin(Store(path), origin)
    if not processes.in_any(not finished):
        return store.dataset()

    with contextlib.ExitStack() as held:
        with processes.together():
            if leader and store.writable:
                held.enter_context(store.locked())
        with processes.together():
            store = Store(path)  # another run may have had it until now
            done, wanted = _done_and_wanted(store, layout, own, damaged)
        if not _has_origin(store, origin):
            _verify_and_update(store, layout, points, done, origin)
        with processes.together():
            labels = xr.Dataset(coords=layout.coordinates())
            for name in unlabelled if leader else ():
                store.restore_labels(name, labels[name].to_numpy())
            store.discard(damaged, layout.variables)
            _run(points, layout, wanted, store.write)
    if processes.several() and np.any(store.arrays[OUTCOME][...] == PENDING):
        raise OSError(f"{path} lacks what other processes wrote; they must all share that folder")
    return store.dataset()


def _storable(layout: Layout) -> Layout:
    if layout.variables.keys() == {OUTCOME}:
        raise ValueError("there is nothing to store: the function gave no outputs at any point")
    for name, variable in layout.variables.items():
        if variable.dtype.kind not in "biufc":
            raise TypeError(f"a store holds only numbers, and {name} is {variable.dtype}")
        if variable.dtype.kind in "biu" and not layout.holds_results and name != OUTCOME:
            layout.make_room_for_nan(name)
    return layout


def _refuse(store: Store, difference: str | None) -> None:
    if difference:
        raise ValueError(
            f"{store.path} belongs to another sweep, and is left as it is: {difference}. Give a "
            "new path, or delete it"
        )


def _has_origin(store: Store, origin: dict[str, Any]) -> bool:
    return bool(origin["fingerprint"]) and origin.items() <= store.record.items()


def _done_and_wanted(
    store: Store, layout: Layout, blocks: list[Block], damaged: list[Block]
) -> tuple[Bool[np.ndarray, " points"], Bool[np.ndarray, " points"]]:
    """Of some blocks' points, those that are done and those to run. A failure may have passed."""
    done, wanted = np.zeros((2, layout.count), bool)
    skipped = {block.place for block in damaged}
    for block in blocks:
        done[block.rows] = block.place not in skipped and store.outcomes(block) == 0
        wanted[block.rows] = ~done[block.rows]
    return done, wanted


def _verify_and_update(
    store: Store,
    layout: Layout,
    points: Points,
    done: Bool[np.ndarray, " points"],
    origin: dict[str, Any],
) -> None:
    """Run every stored point again. If all agree, the store gets the new numbers and origin."""
    same_environment = store.record["environment"] == origin["environment"]
    may_record = store.writable and jax.process_index() == 0
    # Nothing may change before the last point has agreed, so the new numbers wait in here.
    with tempfile.SpooledTemporaryFile(_WAIT_BYTES, dir=str(store.path)) as waiting:

        def check(rows: Int[np.ndarray, " N"], new: Arrays) -> None:
            old = store.read(rows, new)
            _refuse(store, comparison.other_answers(layout, rows, old, new, same_environment))
            if store.writable and (changed := comparison.changed(old, new)).any():
                pickle.dump((rows[changed], {name: x[changed] for name, x in new.items()}), waiting)

        with processes.together():
            _run(points, layout, done, check)
        with processes.together():
            if may_record:  # for now, the points are of two origins
                store.update_record(fingerprint=None)
        with processes.together():
            end = waiting.tell()
            waiting.seek(0)
            while waiting.tell() < end:
                store.write(*pickle.load(waiting))
    with processes.together():
        if may_record:
            store.update_record(**origin)


def _run(
    points: Points,
    layout: Layout,
    wanted: Bool[np.ndarray, " points"],
    receive: Callable[[Int[np.ndarray, " N"], Arrays], None],
) -> None:
    """Hand over the results in batches, the last of them even after an error or Ctrl-C."""
    waiting: list[tuple[np.ndarray, Arrays]] = []
    held, due, size = 0, 0.0, sum(layout.point_bytes().values())

    def hand_over() -> None:
        rows = np.concatenate([rows for rows, _ in waiting])
        arrays = {name: np.concatenate([x[name] for _, x in waiting]) for name in layout.variables}
        try:
            receive(rows, arrays)
        except Exception:
            waiting.clear()  # only after Ctrl-C is another try of any use
            raise
        waiting.clear()

    try:
        with contextlib.closing(points.run(wanted)) as chunks:
            for chunk in chunks:
                waiting.append((chunk.rows, layout.align(chunk)))
                held += size * len(chunk.rows)
                if held > _WAIT_BYTES or time.monotonic() > due:
                    hand_over()
                    held, due = 0, time.monotonic() + _WAIT_SECONDS
    finally:
        if waiting:
            hand_over()
