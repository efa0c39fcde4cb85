"""Turn a failed status into an error, from compiled code too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxdp._internal import varying
from jaxdp._internal.backends import is_traced, stop_gradient, xp
from jaxdp._internal.callbacks import call_host
from jaxdp._internal.compilation import compiled, under_axis
from jaxdp.solvers.result import UNFINISHED, SolveError, Status

# Under a `vmap` over an axis of this name and no `jit`, the error is raised from Python, whole.
DIAGNOSING_AXIS = "jaxdp_diagnosing"


def raise_on_failure(
    status: Int[Array, "*batch"],
    bound: Any = np.inf,
    culprit: Any = -1,
    describe: Callable[[int], str] = str,
) -> np.bool_:
    """Raise for the first failure in a batch. `culprit` is a state to blame, or -1."""
    codes = np.asarray(status)
    if not np.count_nonzero(codes):
        return np.False_
    if np.any(codes == UNFINISHED):
        raise RuntimeError("a solve needs a part that was left out of this program")
    first = np.unravel_index(np.argmax(codes != 0), codes.shape)
    reached, state = (np.broadcast_to(x, codes.shape)[first] for x in (bound, culprit))
    failure = Status(codes[first])
    message = failure.explanation
    if failure == Status.UNDEFINED_TOTAL and state >= 0:
        message += f" (see state {describe(int(state))})"
    if failure == Status.INFEASIBLE and np.isfinite(reached):
        message += f"; all would have to rise by {reached:.6g}"
    elif np.isfinite(reached):
        message += f" (the error bound reached {reached:.3g})"
    if codes.size > 1:
        place = ", ".join(map(str, first))
        failures = f"{np.count_nonzero(codes):,} of {codes.size:,} solves failed"
        message = f"{failures}, the first at [{place}] with {message}"
    raise SolveError(message, failure)


@jax.custom_batching.custom_vmap
def _raise_if_failed(status: Int[Array, "*batch"], *details: Array) -> Array:
    def ask_host() -> Array:
        arguments: Any = raise_on_failure, jax.ShapeDtypeStruct((), bool), status, *details
        return call_host(*arguments, elsewhere=lambda: jax.pure_callback(*arguments))

    return varying.cond(jnp.any(status != 0), ask_host, lambda: jnp.bool_(False))


@_raise_if_failed.def_vmap
def _raise_for_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    # One test for the whole batch: a batched `cond` would call the host every time.
    pairs = zip(arrays, batched, strict=True)
    whole: Any = [x if has else lax.broadcast(x, (size,)) for x, has in pairs]
    failed = _raise_if_failed(*whole) if is_traced(whole) else jnp.asarray(raise_on_failure(*whole))
    return failed, False


def guarded[T](tree: T, status: Int[Array, "*batch"], *details: Any) -> T:
    """The same arrays, made to raise on a failed status if any one of them is used.

    Their derivatives pass through the same selection, so those raise too.
    """
    if is_traced(status):
        guard = _guard if under_axis(DIAGNOSING_AXIS) else _compiled_guard
        return guard(tree, status, *map(jnp.asarray, lax.stop_gradient(details)))
    raise_on_failure(status, *stop_gradient(details))
    return tree


def _guard[T](tree: T, status: Int[Array, "*batch"], *details: Array) -> T:
    failed = _raise_if_failed(status, *details)
    return jax.tree.map(lambda leaf: jnp.where(failed, jnp.zeros_like(leaf), leaf), tree)


_compiled_guard = compiled(_guard)


def first_that_holds(*cases: tuple[Bool[Any, ""], Any]) -> Int[Array, ""]:
    """The status of the first case whose condition is true, or else CONVERGED."""
    status: Any = np.int32(Status.CONVERGED)
    for condition, code in reversed(cases):
        status = xp.where(condition, xp.asarray(code, np.int32), status)
    return status
