"""Take a call as users make it, single or batched, eager or traced, to the compiled solve."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxdp.arrays import on_cpu
from jaxdp.control import when
from jaxdp.hybrid import is_traced, transforming
from jaxdp.memory import require_memory
from jaxdp.model import MDP
from jaxdp.solvers.batching import lanes_that_fit, map_chunks
from jaxdp.solvers.compilation import tuned
from jaxdp.solvers.guard import guarded, raise_on_failure
from jaxdp.solvers.result import Result, Status
from jaxdp.solvers.settings import Settings
from jaxdp.solvers.watch import Interrupted, stopped, watch, worth_watching

Kernel = Callable[..., Result]

# What a quick first attempt may spend before the general solver takes over.
QUICK_ITERATIONS = 128

# While set, traced solves leave the general solvers out, which take most of the time to compile,
# and raise NEEDS_PLAIN_DISCOUNT if they turn out to be needed. The caller then traces again.
optimistic = jax.make_user_context(False)


def core(mdp: MDP) -> MDP:
    """What solvers read of a model, so that nothing else can cause a compilation."""
    bare = mdp.bare()
    return (
        bare if mdp.termination is None else dataclasses.replace(bare, termination=mdp.termination)
    )


def run(kernel: Kernel, mdp: MDP, settings: Settings, plan: Any, *shared: Any) -> Result:
    """Call `kernel(mdp, settings, plan, *shared)` for every element of the broadcast batch."""
    shapes, traced = _batch_shapes(settings), transforming()
    if plan.throw and not traced:
        # There can be no derivatives, so both choices share one compilation.
        plan = plan._replace(throw=False)
    if mdp.batch_shape or shapes:
        return _batch(kernel, core(mdp), settings, plan, shared, shapes, traced)
    return tuned(kernel, mdp.transition, 2)(core(mdp), settings, plan, *shared)


def fall_back(first: Result, needed: Bool[Array, "*batch"], second: Callable[[], Result]) -> Result:
    """Take some elements from a second solver, which an eager call compiles only if it must."""

    def pick(old: Array, new: Array, rank: int) -> Array:
        new = jnp.reshape(new, (1,) * (needed.ndim - rank) + new.shape).astype(old.dtype)
        return jnp.where(needed.reshape(needed.shape + (1,) * (old.ndim - needed.ndim)), new, old)

    def merged() -> Result:
        other = second()
        return jax.tree.map(functools.partial(pick, rank=other.status.ndim), first, other)

    if is_traced(needed) and optimistic.value:
        return guarded(first, jnp.where(needed, Status.NEEDS_PLAIN_DISCOUNT.value, 0))
    if is_traced(needed):
        return when(needed.any(), merged, first)
    if not np.any(needed) or stopped():
        return first
    result = merged() if needed.ndim else second()
    # The second solver starts from nothing, so if it is stopped the first has more to show.
    return first if stopped() and not result.converged else result


def conclude(
    find: Callable[[], Result], mdp: MDP, settings: Settings, throw: bool, progress: bool | None
) -> Result:
    """Run a solve, watched if it is a long one. Raise if it failed, and label its result."""
    watched = worth_watching(mdp) if progress is None else progress
    if watched and not (transforming() or mdp.batch_shape or _batch_shapes(settings)):
        result, interrupted = watch(find)
        if interrupted:
            raise Interrupted(_labelled(result, mdp))
    else:
        result = find()
    if throw and transforming() and is_traced(result.status):
        result = guarded(result, result.status, result.error_bound, _culprit(result))
    elif throw and np.count_nonzero(np.asarray(result.status)):
        fixed = lax.stop_gradient(result)
        raise_on_failure(fixed.status, fixed.error_bound, _culprit(fixed), mdp.states.describe)
    return _labelled(result, mdp)


def _labelled(result: Result, mdp: MDP) -> Result:
    # Nobody else holds the result yet, and a copy would take as long as a small solve.
    vars(result).update(states=mdp.states, actions=mdp.actions)
    return result


def _culprit(result: Result) -> Int[Array, "*batch"]:
    return jnp.isnan(result.values).reshape(*result.status.shape, -1).argmax(-1)


def _batch_shapes(settings: Settings) -> dict[str, tuple[int, ...]]:
    shapes = {
        name: value.shape[:-1] if name == "values" else value.shape
        for name, value in zip(settings._fields, settings, strict=True)
        if value is not None
    }
    return {name: shape for name, shape in shapes.items() if shape}


def _batch(
    kernel: Kernel,
    mdp: MDP,
    settings: Settings,
    plan: Any,
    shared: tuple,
    shapes: dict[str, tuple[int, ...]],
    traced: bool,
) -> Result:
    try:
        shape = np.broadcast_shapes(mdp.batch_shape, *shapes.values())
    except ValueError:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"the batch shapes do not broadcast: model {mdp.batch_shape}, {found}"
        ) from None
    count = math.prod(shape)
    if not count:
        raise ValueError(f"the batch is empty: its shape is {shape}")
    columns = mdp.num_actions * 2 if settings.temperature is not None else 1
    require_memory(
        count * mdp.num_states * (columns + plan.history_length) * 32,
        f"a batch of {count:,} results",
        "use jaxdp.sweep with a function that keeps only what you need",
    )

    def places(own: tuple[int, ...]) -> np.ndarray | None:
        """Where each element of the batch lies among an argument's own."""
        return (
            np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel() if own else None
        )

    own_shapes = (mdp.batch_shape, *(shapes.get(name, ()) for name in settings._fields))
    indices, ranks = tuple(map(places, own_shapes)), tuple(map(len, own_shapes))

    compiled = tuned(_solve_chunk, mdp.transition, 0, 4, 5)

    def solve_chunk(chunk: np.ndarray | slice) -> Result:
        picked = jax.tree.map(lambda index: index[chunk], indices)
        return compiled(kernel, mdp, settings, picked, ranks, plan, shared)

    def shaped(leaf: Any) -> Any:
        return leaf.reshape(shape + leaf.shape[1:])

    if traced:
        return jax.tree.map(shaped, solve_chunk(slice(None)))
    # Enough for matrix products to run at full speed, and few enough to bound the memory.
    footprint = mdp.transition.work if mdp.batch_shape or not on_cpu() else mdp.rewards.size
    if on_cpu():
        largest, order = min(128, 2**24 // footprint), np.arange(count)
    else:
        # In lockstep, solves wait for the hardest among them.
        largest = lanes_that_fit(16 * footprint)
        order = np.argsort(np.broadcast_to(settings.discount, shape), axis=None)
    return jax.device_put(jax.tree.map(shaped, map_chunks(solve_chunk, order, largest)))


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def _solve_chunk(
    kernel: Kernel,
    mdp: MDP,
    settings: Settings,
    indices: tuple,
    ranks: tuple[int, ...],
    plan: Any,
    shared: tuple,
) -> Result:
    def pick(tree: Any, index: Any, rank: int) -> Any:
        if index is None:
            return tree
        return jax.tree.map(lambda leaf: jnp.reshape(leaf, (-1, *leaf.shape[rank:]))[index], tree)

    def one(indices: tuple) -> Result:
        model, *values = map(pick, (mdp, *settings), indices, ranks)
        return kernel(model, Settings(*values), plan, *shared)

    return jax.vmap(one)(indices)
