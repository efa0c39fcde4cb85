"""Rules for `vmap` that run a batch in the way that suits the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool

from jaxdp._internal import varying
from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.compilation import transforming

# Below this many multiplications in a step, the cost of starting kernels outweighs their work.
_TINY_WORK = 600


def batched_for[T](work: int, function: Callable[..., T]) -> Callable[..., T]:
    """Make `vmap` of a loop with this much work in a step choose the faster way.

    In lockstep every element waits for the slowest, takes both sides of each branch and falls out
    of the cache. Only accelerators and tiny loops gain more than that loses. The function must
    close over no arrays.
    """
    alone = transforming() and on_cpu() and work > _TINY_WORK
    return one_by_one(function) if alone else function


def one_by_one[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make `vmap` of a function a loop."""
    call = jax.custom_batching.custom_vmap(function)

    def batch(batched: list[Any], *arguments: Any) -> T:
        def one(mapped: Any) -> T:
            return call(*jax.tree.map(lambda x, own: x if own is None else own, arguments, mapped))

        return lax.map(
            one, jax.tree.map(lambda has, x: x if has else None, tuple(batched), arguments)
        )

    call.def_vmap(_on_each_device(batch))
    return call


def _on_each_device(batch: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A rule for `vmap`. If the batch is sharded explicitly, each device loops over its part."""

    def rule(_: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        pairs = zip(*map(jax.tree.leaves, (batched, arguments)), strict=True)
        shardings = [jax.typeof(x).sharding for has, x in pairs if has]
        run = functools.partial(batch, batched)
        if sharding := next((x for x in shardings if x.spec[0]), None):
            split = PartitionSpec(sharding.spec[0])
            specs = jax.tree.map(lambda has: split if has else PartitionSpec(), tuple(batched))
            arguments = jax.reshard(
                arguments, jax.tree.map(lambda x: sharding.update(spec=x), specs)
            )
            options: Any = {"mesh": sharding.mesh, "out_specs": split, "check_vma": False}
            run = jax.shard_map(run, in_specs=specs, **options)
        results = run(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return rule


def in_turn[T, U](step: Callable[[U, T], T]) -> Callable[[Bool[Array, ""], U, T], T]:
    """Take a step if it is due. In a batch, those for which it is take turns, and no others."""

    @jax.custom_batching.custom_vmap
    def call(due: Bool[Array, ""], given: U, state: T) -> T:
        return varying.cond(due, functools.partial(step, given), lambda x: x, state)

    def batch(batched: list[Any], due: Array, given: U, state: T) -> T:
        pairs = zip(*map(jax.tree.leaves, (batched, (due, given, state))), strict=True)
        size = next(len(x) for has, x in pairs if has)

        def whole(has: bool, x: Array) -> Array:
            return x if has else lax.broadcast(x, (size,))

        due, state = whole(batched[0], due), jax.tree.map(whole, batched[2], state)

        def one(carry: tuple[Array, T]) -> tuple[Array, T]:
            (waiting, state), lane = carry, carry[0].argmax()
            own = jax.tree.map(lambda has, x: x[lane] if has else x, batched[1], given)
            after = call(waiting[lane], own, jax.tree.map(lambda x: x[lane], state))
            state = jax.tree.map(lambda x, new: x.at[lane].set(new), state, after)
            return waiting.at[lane].set(False), state

        return varying.while_loop(lambda carry: carry[0].any(), one, (due, state))[1]

    call.def_vmap(_on_each_device(batch))
    return call


def together_if_shared[T, U](
    function: Callable[[T], U], shared: Callable[[T], Any]
) -> Callable[[T], U]:
    """On CPU, `vmap` in lockstep only if some part of the argument is the same for all."""
    if not on_cpu():
        return function
    chooser = jax.custom_batching.custom_vmap(function)

    @chooser.def_vmap
    def batch(_: int, batched: list[Any], argument: T) -> tuple[U, Any]:
        apart = any(jax.tree.leaves(shared(batched[0])))
        each = one_by_one(chooser) if apart else function
        axes = jax.tree.map(lambda flag: 0 if flag else None, batched[0])
        results = jax.vmap(each, (axes,))(argument)
        return results, jax.tree.map(lambda _: True, results)

    return chooser
