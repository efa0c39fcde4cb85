"""Solve a batch of models, of settings or of both, broadcast against each other."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.backends import fetch
from jaxdp._internal.chunks import (
    Indices,
    call_padded,
    chunk_size,
    lanes_that_fit,
    run_chunks,
    split,
    workers,
)
from jaxdp._internal.compilation import compiled_for, transforming
from jaxdp._internal.memory import require_memory
from jaxdp._internal.varying import as_varying
from jaxdp.operators import Discounted, shortlist
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.result import UNFINISHED, Result
from jaxdp.solvers.settings import Settings

type Kernel = Callable[..., Result]
type Shapes = Mapping[str, tuple[int, ...]]

# The most work in one call on a chunk, during which Ctrl-C has to wait.
_CHUNK_WORK = 2**31
# A program that holds every solver takes seconds to compile. It repays that only on more than so
# many solves, with so little work in a backup that returning to the host would show.
_FEW, _SMALL_WORK = 16, 2**20


def batch_shapes(operator: Discounted, settings: Settings) -> Shapes:
    """The leading axes of the arguments that have any."""
    shapes = {"mdp": operator.mdp.batch_shape}
    shapes |= {name: getattr(operator, name).shape for name in operator.numbers}
    for name, value in zip(settings._fields, settings, strict=True):
        if value is not None:
            shapes[name] = value.shape[:-1] if name == "values" else value.shape
    return {name: shape for name, shape in shapes.items() if shape}


def solve_batch(
    kernel: Kernel,
    operator: Discounted,
    settings: Settings,
    plan: Plan,
    shared: tuple,
    shapes: Shapes,
) -> Result:
    """Call `kernel(operator, settings, *shared, plan=plan)` for each element."""
    mdp, shape = operator.mdp, _broadcast(shapes)
    count = math.prod(shape)
    require_memory(
        count * mdp.num_states * (operator.decision_size + plan.history_length) * 32,
        f"a batch of {count:,} results",
        "use jaxdp.sweep with a function that keeps only what you need",
    )
    # Where each element of the batch lies among an argument's own.
    places = {
        name: np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel()
        for name, own in shapes.items()
    }

    def solve_chunk(plan: Plan, chunk: Any) -> Result:
        picked = {name: place[chunk] for name, place in places.items()}
        return _solve_chunk(kernel, operator, settings, picked, frozendict(shapes), plan, shared)

    def shaped(result: Result) -> Result:
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), result)

    if transforming():
        return shaped(solve_chunk(plan, slice(None)))

    work = operator.work // math.prod(mdp.batch_shape)
    if on_cpu():
        # Enough for a shared product to run at full speed, and few enough to bound the memory.
        shares = "mdp" not in shapes and shortlist.pays(mdp)
        footprint = mdp.rewards.size if shares else work
        lanes, order = int(np.clip(2**23 // footprint, 1, 128)), np.arange(count)
        budget = max(_CHUNK_WORK / lanes, 256.0 * work * shares)
    else:
        # In lockstep, solves wait for the hardest among them.
        lanes, budget = lanes_that_fit(16 * work), float(_CHUNK_WORK)
        order = np.argsort(np.broadcast_to(operator.discount, shape), axis=None)
    plan = plan._replace(throw=False, progress=False)

    def attempt(quick: bool, indices: Indices) -> Result:
        """The results of some elements, in rising order of index."""
        solve = functools.partial(solve_chunk, plan._replace(quick=quick, budget=budget))
        size, back = chunk_size(len(indices), lanes, workers()), np.argsort(indices)
        parts = run_chunks(functools.partial(call_padded, solve), split(indices, size), size)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[back], *parts)

    def keep(place: Any, found: Result) -> None:
        jax.tree.map(lambda whole, part: whole.__setitem__(place, part), result, found)

    result = attempt(True, order)
    left = np.flatnonzero(result.status == UNFINISHED)
    if len(left) > _FEW and work <= _SMALL_WORK:
        keep(left, attempt(False, left))
    try:
        for index in np.flatnonzero(result.status == UNFINISHED):
            at = {name: place[index] for name, place in places.items()}
            keep(
                index, fetch(kernel(*_element(operator, settings, at, shapes), *shared, plan=plan))
            )
    except KeyboardInterrupt:
        raise KeyboardInterrupt from None  # without the result of one element
    return jax.device_put(shaped(result))


def _broadcast(shapes: Shapes) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name.replace('mdp', 'model')} {x}" for name, x in shapes.items())
        raise ValueError(f"the batch shapes do not broadcast: {found}") from None
    if 0 in shape:
        raise ValueError(f"the batch is empty: its shape is {shape}")
    return shape


def _element(
    operator: Discounted, settings: Settings, places: dict[str, Any], shapes: Shapes
) -> tuple[Discounted, Settings]:
    def pick(name: str, tree: Any) -> Any:
        rank = len(shapes[name])
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[rank:])[places[name]], tree)

    def changes(owner: Any) -> dict[str, Any]:
        return {name: pick(name, getattr(owner, name)) for name in places if hasattr(owner, name)}

    return dataclasses.replace(operator, **changes(operator)), settings._replace(
        **changes(settings)
    )


@compiled_for("kernel", "shapes", "plan")
def _solve_chunk(
    kernel: Kernel,
    operator: Discounted,
    settings: Settings,
    places: dict[str, Any],
    shapes: Shapes,
    plan: Plan,
    shared: tuple,
) -> Result:
    def one(places: dict[str, Any]) -> Result:
        arguments = *_element(operator, settings, places, shapes), *shared
        return as_varying(functools.partial(kernel, plan=plan), *arguments)

    return jax.vmap(one)(places)
