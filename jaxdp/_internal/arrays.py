"""Array primitives that every layer shares, in the forms that XLA runs fastest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real, Shaped

from jaxdp._internal.backends import either, is_traced, on_host
from jaxdp._internal.varying import varying

_FUSED_WIDTH = 32
_BLOCKS = range(16, _FUSED_WIDTH + 1)


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` as part of its structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can trace."""
    decorate = dataclasses.dataclass(frozen=True, eq=False, repr="__repr__" not in vars(cls))
    return jax.tree_util.register_dataclass(decorate(cls))


def on_cpu() -> bool:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(chosen, "platform", chosen) or jax.default_backend()) == "cpu"


def unit_roundoff(dtype: DTypeLike) -> float:
    return float(np.finfo(dtype).eps) / 2


def matmul(a: Float[Any, "..."], b: Float[Any, "..."]) -> Float[Array, "..."]:
    """At full precision. By default GPUs round products to TF32, which voids the error bound."""
    if on_host(a, b):
        return a @ b
    # XLA can't compile a named algorithm once it has dropped the axes of length 1.
    if b.ndim > 1 or min(a.shape) == 1 or not on_cpu():
        return jnp.matmul(a, b, precision="highest")
    # "highest" also fixes the order of the sums, which makes this product up to eight times slower.
    in_full = {"float32": "F32_F32_F32", "float64": "F64_F64_F64"}
    return jnp.matmul(a, b, precision=in_full.get(jnp.result_type(a, b).name, "highest"))


def take(array: Shaped[Any, "N ..."], index: Int[Any, "..."]) -> Shaped[Array, "..."]:
    """Gather along the first axis, with indices already known to be in range."""
    if on_host(array, index):
        return array[index]
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def reshaped(array: Shaped[Any, "..."], *shape: int) -> Shaped[Array, "..."]:
    """Outside a trace JAX would copy the array, where on CPU NumPy can share its memory."""
    if on_host(array) or is_traced(array) or [x.platform for x in array.devices()] != ["cpu"]:
        return array.reshape(shape)
    return jax.device_put(
        np.asarray(array).reshape(shape), array.device if array.committed else None
    )


def take_actions(
    table: Shaped[Array, "S A ..."], actions: Int[Array, " N"], states: Int[Array, " N"]
) -> Shaped[Array, "N 1 ..."]:
    """Gather the entries of some state-action pairs, as a table with one action."""
    num_states, num_actions, *rest = table.shape
    pairs = table.reshape(num_states * num_actions, *rest)
    return take(pairs, states * num_actions + actions)[:, None]


def take_columns(table: Shaped[Any, "S A"], columns: Int[Any, "S K"]) -> Shaped[Array, "S K"]:
    """Gather within each row, which needs no exchange if the rows are split over devices."""
    if on_host(table, columns):
        return np.take_along_axis(table, columns, 1)  # type: ignore[return-value]
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jnp.take_along_axis(table, columns, 1, **options)


def fused_reduce(
    *terms: tuple[Callable[[Array, Array], Array], Array, Any], axes: Sequence[int] = (0,)
) -> tuple[Array, ...]:
    """Run several reductions, each given as (operation, operand, identity), in one pass.

    On CPU, XLA writes out the operand of `jnp.max` or `jnp.sum`, and reduces it in three kernels.
    A variadic reduction is one kernel, fused with whatever produces its operands.
    """
    operations, operands, identities = zip(*terms, strict=True)
    if on_host(operands):
        pairs = zip(operations, operands, strict=True)
        return tuple(getattr(np, f.__name__).reduce(x, tuple(axes)) for f, x in pairs)
    if len(terms) == 1 and on_cpu():
        # XLA would drop a second result that nothing reads.
        return (lax.max(*fused_reduce(*terms, *terms, axes=axes)),)
    return lax.reduce(
        operands,
        tuple(np.array(x, y.dtype) for x, y in zip(identities, operands, strict=True)),
        lambda xs, ys: tuple(f(x, y) for f, x, y in zip(operations, xs, ys, strict=True)),
        tuple(axes),
    )


def total(vector: Float[Array, " N"]) -> Float[Array, ""]:
    """Unlike `row_sum`, it can sum over devices."""
    return fused_reduce((jnp.add, vector, 0))[0]


def extremes(*vectors: Float[Array, " N"]) -> tuple[Float[Array, ""], ...]:
    """The minimum and maximum of each vector in turn. NaN propagates."""
    ends = ((jnp.minimum, np.inf), (jnp.maximum, -np.inf))
    return fused_reduce(*((f, x, identity) for x in vectors for f, identity in ends))


def largest(vector: Float[Array, " N"]) -> Float[Array, ""]:
    """The largest magnitude. NaN propagates."""
    low, high = extremes(vector)
    return jnp.maximum(-low, high)


@jax.custom_jvp
def row_max(table: Float[Array, "S A"]) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """Each row's maximum and the first column that attains it."""

    def better(x: tuple[Array, Array], y: tuple[Array, Array]) -> tuple[Array, Array]:
        # Accelerators combine in any order, so ties need the explicit rule there.
        swap = y[0] > x[0] if on_cpu() else (y[0] > x[0]) | ((y[0] == x[0]) & (y[1] < x[1]))
        return lax.select(swap, y[0], x[0]), lax.select(swap, y[1], x[1])

    columns = lax.broadcasted_iota(np.int32, table.shape, 1)
    return lax.reduce((table, columns), (np.array(-np.inf, table.dtype), np.int32(0)), better, (1,))


@row_max.defjvp
def _row_max_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    best, columns = row_max(*primals)
    tangent = take_columns(tangents[0], columns[:, None])[:, 0]
    return (best, columns), (tangent, np.zeros(columns.shape, jax.dtypes.float0))


def in_whole_blocks(width: int) -> int:
    """The least width from this one on that `row_sum` need not slice, which makes XLA copy."""
    return min(-(-width // size) * size for size in _BLOCKS) if width > _FUSED_WIDTH else width


@jax.custom_jvp
def _row_sum(table: Float[Array, "... K"]) -> Float[Array, "..."]:
    """Sum the last axis, fused with the gather that feeds it: five times faster on CPU."""
    *rows, width = table.shape
    if not on_cpu():
        return table.sum(-1)
    # XLA writes out the operand of any longer sum.
    if width > _FUSED_WIDTH:
        block = max(_BLOCKS, key=lambda size: (width % size == 0, size))
        whole = width - width % block
        blocks = _row_sum(table[..., :whole].reshape(*rows, -1, block))
        total = _row_sum(lax.optimization_barrier(blocks))
        return total + _row_sum(table[..., whole:]) if whole < width else total
    # It would also recognise a plain addition, and hand that to its library.
    return lax.reduce(table, np.zeros((), table.dtype), lambda x, y: x - (-y), (len(rows),))


_row_sum.defjvps(lambda tangent, _, __: tangent.sum(-1))
row_sum = either(lambda table: np.einsum("...k->...", table), _row_sum)


def row_any(flags: Bool[Array, "... K"]) -> Bool[Array, "..."]:
    # NumPy's own reduction is slow along a short last axis.
    return row_sum(flags) if on_host(flags) else flags.any(-1)


def sum_by(values: Real[Any, " N"], places: Int[Any, " N"], size: int) -> Real[Any, " M"]:
    """Add each value into its place among `size` zeros."""
    if on_host(values, places):
        return np.bincount(places, values, size).astype(values.dtype, copy=False)
    return jax.ops.segment_sum(values, places, size)


def min_by(values: Shaped[Any, " N"], places: Int[Any, " N"], size: int) -> Shaped[Any, " M"]:
    """The least value that goes to each of `size` places, where any does."""
    if not on_host(values, places):
        return jax.ops.segment_min(values, places, size)
    least = np.full(size, values.max())
    np.minimum.at(least, places, values)
    return least


def first_true(flags: Bool[Array, " N"], size: int) -> tuple[Int[Array, " M"], Int[Array, ""]]:
    """The first `size` places that are True, padded with the last place, and how many are."""
    ranks, places = jnp.cumsum(flags, dtype=jnp.int32), jnp.full(size, len(flags) - 1, jnp.int32)
    found = places.at[jnp.where(flags, ranks - 1, size)]
    return found.set(lax.iota(np.int32, len(flags)), mode="drop"), ranks[-1]


def jitter(like: Float[Array, " N"]) -> Float[Array, " N"]:
    """Fixed numbers in [-0.5, 0.5) that follow no pattern of a model's."""
    hashed = lax.iota(np.uint32, len(like)) ** 2 * np.uint32(2654435761) >> 16
    return hashed.astype(like.dtype) / 2**16 - 0.5


def dots(*pairs: tuple[Float[Array, " N"], Float[Array, " N"]]) -> tuple[Float[Array, ""], ...]:
    """Inner products, in one kernel."""
    return fused_reduce(*((jnp.add, x * y, 0) for x, y in pairs))


def transpose(
    linear: Callable[[Array], Array], like: Float[Array, " S"]
) -> Callable[[Array], Float[Array, " S"]]:
    """The transpose of a linear function, which may contain `row_sum`."""

    def transposed(cotangent: Array) -> Float[Array, " S"]:
        _, pull_back = jax.vjp(lambda x: varying(linear(x)), varying(jnp.zeros_like(like)))
        return pull_back(varying(cotangent))[0]

    return transposed
