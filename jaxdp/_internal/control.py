"""Control flow that runs in Python on concrete conditions, and stays cheap under `vmap`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxdp._internal import varying
from jaxdp._internal.backends import is_traced, xp
from jaxdp._internal.compilation import transforming
from jaxdp._internal.scalars import Packed, pack


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "*batch"]) -> Bool[Array, ""]:
    """Whether a flag is set in any element of any enclosing `vmap`."""
    return flags.any()


anywhere.def_vmap(lambda _, __, flags: (anywhere(flags), False))


def when[T](condition: Bool[Array, ""] | bool, work: Callable[[], T], otherwise: T) -> T:
    """Like `lax.cond`, which under `vmap` would do the work even if no element needed it.

    Under a concrete condition, work that is not needed is not even traced.
    """
    if not is_traced(condition):
        return work() if condition else otherwise
    needed = anywhere(condition)

    def chosen() -> T:
        # Outside a batch the two flags are one, and XLA drops the selection.
        return jax.tree.map(functools.partial(jnp.where, condition == needed), work(), otherwise)

    return varying.cond(needed, chosen, lambda: otherwise)


def loop[T](unfinished: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`, with all the scalars of its state computed in one kernel."""
    return packed_loop(unfinished, step, pack(first)).unpack()


def packed_loop[T](
    unfinished: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], first: Packed[T]
) -> Packed[T]:
    return varying.while_loop(
        lambda x: unfinished(x.unpack()), lambda x: pack(step(x.unpack())), first
    )


def settle[T](step: Callable[[T], T], first: T) -> T:
    """Apply a step until it leaves the first array of its state as it was."""

    def advance(state: tuple[T, Array]) -> tuple[T, Array]:
        following = step(state[0])
        return following, xp.any(jax.tree.leaves(state[0])[0] != jax.tree.leaves(following)[0])

    return repeat(lambda state: state[1], advance, (first, xp.asarray(True)))[0]


def repeat[T](unfinished: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, or outside any transformation, Python's."""
    if transforming():
        return varying.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state
