"""The axes that `MDP.from_function` takes: integers, grids of real numbers, and Markov chains."""

import collections
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.backends import is_traced, on_host, stop_gradient, xp
from jaxdp._internal.derivatives import with_derivative
from jaxdp.model.inputs import floats, owned
from jaxdp.model.space import Labels, Space
from jaxdp.model.validation import sum_tolerance

type Index = Int[Array, ""]
type Indices = Int[Any, "*shape"]
type Axis = range | Grid | Markov
type Axes = Mapping[str, int | Axis]

# A value that misses a point of a grid by this many roundings lies on it.
_ROUNDINGS = 64


class _RealAxis:
    """A pytree, checked when it is made and not when JAX rebuilds it."""

    points: Float[Any, " N"]

    def __len__(self) -> int:
        return len(self.points)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.points, dtype)

    def tree_flatten(self) -> tuple[list[Any], tuple]:
        fields = vars(self)
        arrays = tuple(name for name in fields if name != "outside")
        return [fields[name] for name in arrays], (arrays, fields.get("outside"))

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: list[Any]) -> Self:
        axis = object.__new__(cls)
        vars(axis).update(zip(static[0], arrays, strict=True), outside=static[1])
        return axis

    def _ends(self) -> str:
        if is_traced(self.points):
            return "traced"
        return f"from {float(self.points[0]):.6g} to {float(self.points[-1]):.6g}"


@jax.tree_util.register_pytree_node_class
class Grid(_RealAxis):
    """A continuous axis, given by rising points, which may be traced.

    A next state between two points goes to both, with the weights of linear interpolation. One
    beyond the ends is an error or, with `outside="clip"`, goes to the nearer end.

    Examples:
        >>> mdp = jaxdp.MDP.from_function(
        ...     lambda state, action: (0.5 * state.level, 0.0),
        ...     states={"level": jaxdp.Grid([0.0, 1.0, 2.0])},
        ...     actions={"wait": 1},
        ... )
        >>> print(jaxdp.q_values(mdp, [0.0, 10.0, 12.0], 1.0)[:, 0])  # read at 0, 0.5 and 1
        [ 0.  5. 10.]
    """

    def __init__(self, points: ArrayLike, *, outside: Literal["error", "clip"] = "error") -> None:
        if outside not in ("error", "clip"):
            raise ValueError(f"outside must be 'error' or 'clip', not {outside!r}")
        self.points, self.outside = _vector("a grid's points", points, 2), outside
        if not is_traced(self.points) and not (rises := np.diff(self.points) > 0).all():
            at = int(np.argmin(rises))
            raise ValueError(
                f"a grid's points must rise, but point {at} is {self.points[at]} and point "
                f"{at + 1} is {self.points[at + 1]}"
            )

    def __repr__(self) -> str:
        return f"Grid({len(self):,} points, {self._ends()})"

    def _is_sound(self) -> Bool[Any, ""]:
        # Among stages, a shorter grid repeats its last point.
        points = self.points
        rises = (xp.diff(points) > 0) | (points[:-1] == points[-1]) & (points[1:] == points[-1])
        return xp.all(rises) & (points[0] < points[1]) & xp.all(xp.isfinite(points))


@jax.tree_util.register_pytree_node_class
class Markov(_RealAxis):
    """An axis that chance moves on its own: from `values[i]` to `values[j]` by `matrix[i, j]`.

    Among the states, it moves after the step, which returns no entry for it. Among the events, it
    is the next value of the state axis that is the same object, or else a draw from rows that are
    all the same.

    Examples:
        >>> price = jaxdp.Markov([1.0, 3.0], [[0.9, 0.1], [0.5, 0.5]])
        >>> mdp = jaxdp.MDP.from_function(
        ...     lambda state, action: ({}, state.price * action.sell),
        ...     states={"price": price},
        ...     actions={"sell": 2},
        ... )
        >>> print(mdp.rewards)
        [[0. 1.]
         [0. 3.]]
    """

    def __init__(self, values: ArrayLike, matrix: ArrayLike) -> None:
        self.points = _vector("a Markov axis's values", values, 1)
        self.matrix = owned(floats("matrix", matrix))
        if self.matrix.shape != (shape := (len(self),) * 2):
            raise ValueError(
                f"{len(self)} values need a matrix of shape {shape}, not {self.matrix.shape}"
            )
        if not is_traced(self.matrix) and not (sound := self._sound_rows()).all():
            row = np.asarray(self.matrix)[at := int(np.argmin(sound))]
            flaw = f"sums to {row.sum():.10g}, not 1" if row.min() >= 0 else "is negative or NaN"
            raise ValueError(f"row {at} of a Markov axis's matrix {flaw}")

    @property
    def values(self) -> Float[Any, " N"]:
        return self.points

    def __repr__(self) -> str:
        return f"Markov({len(self):,} values, {self._ends()})"

    def _is_sound(self) -> Bool[Any, ""]:
        return xp.all(self._sound_rows()) & xp.all(xp.isfinite(self.points))

    def _sound_rows(self) -> Bool[Any, " N"]:
        matrix = stop_gradient(self.matrix)
        misses = abs(matrix.sum(1, dtype=float) - 1)
        return xp.all(matrix >= 0, 1) & (misses <= sum_tolerance(matrix.dtype))


def _vector(name: str, values: ArrayLike, least: int) -> Float[Any, " N"]:
    vector = floats(name, values)
    if vector.ndim != 1 or len(vector) < least:
        raise ValueError(f"{name} must be a flat list of {least} or more, not shape {vector.shape}")
    if is_traced(vector):
        return vector
    if not np.isfinite(vector := np.array(vector)).all():
        raise ValueError(f"{name} must be finite, not {vector[np.argmin(np.isfinite(vector))]}")
    return vector


class Location(NamedTuple):
    """Where values lie on an axis: at `place`, or a `share` of the way from it to the next."""

    place: Int[Array, "..."]
    inside: Bool[Array, "..."] | bool = True
    share: Float[Array, "..."] | None = None


def locate(axis: Axis, values: Array) -> Location:
    if isinstance(axis, range):
        offsets = values - axis.start
        place, remainder = (offsets, 0) if axis.step == 1 else xp.divmod(offsets, axis.step)
        return Location(place, (place >= 0) & (place < len(axis)) & (remainder == 0))
    assert isinstance(axis, Grid)
    points = jnp.asarray(axis.points)
    fixed, first, last = lax.stop_gradient((values, points[0], points[-1]))
    epsilon = jnp.finfo(points.dtype).eps
    margin = _ROUNDINGS * epsilon * jnp.maximum(abs(first), abs(last))
    inside = (fixed >= first - margin) & (fixed <= last + margin)
    if axis.outside == "clip":
        inside = ~jnp.isnan(fixed)
    inner = lax.stop_gradient(points[1:-1])
    place = jnp.searchsorted(inner, fixed, "right", method="scan_unrolled")
    place = jnp.minimum(place, jnp.count_nonzero(inner < last).astype(place.dtype))
    low, high = take(points, place), take(points, place + 1)
    between = (fixed >= first) & (fixed <= last)
    share = (jnp.where(between, values, low) - low) / (high - low)
    share = jnp.where(fixed > last, 1, share)
    # A weight that only rounding gave would open a way to a state that may be forbidden.
    nearer = jnp.round(share)
    lands = abs(share - nearer) <= jnp.minimum(margin / (high - low), np.sqrt(epsilon))
    return Location(place, inside, with_derivative(jnp.where(lands, nearer, share), share))


def same_points(first: Axis, second: Axis) -> bool:
    if isinstance(first, range) or isinstance(second, range):
        return first == second
    if first.points is second.points:
        return True
    return not is_traced(first.points, second.points) and np.array_equal(first, second)


@dataclass(frozen=True)
class Product:
    """States, actions or events, as a product of axes of which the last runs fastest."""

    kind: str
    axes: Mapping[str, Axis]

    @classmethod
    def of(cls, axes: Any, kind: str) -> Product:
        def read(name: str, axis: Any) -> Axis:
            if isinstance(axis, Markov) and kind == "action":
                raise TypeError(f"chance moves a Markov axis, so make the action {name} a Grid")
            if isinstance(axis, Grid | Markov):
                return axis
            if isinstance(labels := Space.of({name: axis}, kind).axes[name], range):
                return labels
            raise TypeError(
                f"`{kind}s` must map names to sizes or ranges, as in {{'stock': 10}}; for real "
                f"numbers, make {name} a jaxdp.Grid"
            )

        axes = axes.axes if isinstance(axes, Space) else axes
        if not isinstance(axes, Mapping) or not axes:
            raise TypeError(f"`{kind}s` must map names to sizes or ranges, as in {{'stock': 10}}")
        return cls(kind, {name: read(name, axis) for name, axis in axes.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def space(self) -> Space:
        """Points that are traced, or that repeat, are labelled by their indices."""

        def labels(axis: Axis) -> Labels:
            if isinstance(axis, range):
                return axis
            known = not is_traced(axis.points) and len(np.unique(axis)) == len(axis)
            return np.array(axis) if known else range(len(axis))

        traced = tuple(name for name, x in self.real_axes.items() if is_traced(x.points))
        grids = tuple(name for name, x in self.axes.items() if isinstance(x, Grid))
        axes = {name: labels(axis) for name, axis in self.axes.items()}
        return Space(axes, traced=traced, grids=grids if self.kind == "state" else ())

    @property
    def real_axes(self) -> dict[str, Grid | Markov]:
        return {name: axis for name, axis in self.axes.items() if not isinstance(axis, range)}

    @property
    def shocks(self) -> dict[str, Markov]:
        return {name: axis for name, axis in self.axes.items() if isinstance(axis, Markov)}

    def is_sound(self) -> Bool[Any, ""]:
        """Whether traced points and chains keep their rules."""
        checks = [axis._is_sound() for axis in self.real_axes.values() if is_traced(axis)]
        return functools.reduce(jnp.logical_and, checks) if checks else np.True_

    def only(self, names: Collection[str]) -> Product:
        return Product(self.kind, {name: x for name, x in self.axes.items() if name in names})

    def places(self, index: Any) -> dict[str, Any]:
        """The index along each axis."""
        places = {}
        for name, axis in reversed(list(self.axes.items())[1:]):
            index, places[name] = divide(index, len(axis))
        return {name: places.get(name, index) for name in self.axes}

    def index(self, places: Mapping[str, Any]) -> Any:
        """The flat index, with 0 along the axes that `places` lacks."""
        flat = 0
        for name, axis in self.axes.items():
            flat = flat * len(axis) + places.get(name, 0)
        return flat

    def named(self, places: Mapping[str, Any]) -> tuple[Array, ...]:
        """What a user's function sees."""

        def value(axis: Axis, place: Any) -> Array:
            if not isinstance(axis, range):
                return take(axis.points, place)
            # In a user's function, JAX would divide narrow integers in float32.
            return axis.start + axis.step * place.astype(jnp.result_type(int))

        named = record(self.kind.title(), tuple(self.axes))
        return named(*(value(axis, places[name]) for name, axis in self.axes.items()))


@functools.cache
def record(kind: str, names: tuple[str, ...]) -> Any:
    return collections.namedtuple(kind, names)


def divide(index: Indices, size: int) -> tuple[Indices, Indices]:
    return divmod(index, size) if on_host(index) else _divide_by_constant(index, size)


@functools.partial(jax.jit, static_argnums=1)
def _divide_by_constant(index: Indices, size: int) -> tuple[Indices, Indices]:
    """Inside a `jit` the size stays in the program, where XLA turns it into a multiplication."""
    quotient = lax.div(index, np.array(size, index.dtype))
    return quotient, index - size * quotient
