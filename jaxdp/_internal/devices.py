"""The devices that the caller chose, and arrays that are split over them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdp._internal.backends import is_traced

AXIS = "jaxdp_devices"
SPLIT = PartitionSpec(AXIS)


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def chosen_devices() -> list[Any]:
    """This process's part of the caller's mesh, or the default device if one is set, or all."""
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.get_mesh().local_devices
    unset = jax.config.jax_default_device is None  # type: ignore[attr-defined]
    return jax.local_devices() if unset else [default_device()]


def on_first_of(devices: Sequence[Any]) -> contextlib.AbstractContextManager:
    """Naming the device that is the default anyway would compile everything anew."""
    return (
        contextlib.nullcontext()
        if devices[0] == default_device()
        else jax.default_device(devices[0])
    )


def with_callers_settings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For another thread, which would start with JAX's global settings."""
    config: Any = jax.config
    settings: list[tuple[Any, Any]] = [
        (jax.default_device, config.jax_default_device),
        (jax.enable_x64, config.jax_enable_x64),
        (jax.default_matmul_precision, config.jax_default_matmul_precision),
        (jax.set_mesh, jax.sharding.get_mesh()),
    ]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return call


def in_a_line(devices: Sequence[Any] | np.ndarray) -> Mesh:
    """With one axis, on which the compiler places what is not placed by hand."""
    return Mesh(np.ravel(devices), (AXIS,), (AxisType.Auto,))


def assembled[T](part: Callable[[int], T], mesh: Mesh) -> T:
    """Join each device's part along the first axis. A process makes only its own parts."""
    sharding = NamedSharding(mesh, SPLIT)
    places = [(i, x) for i, x in enumerate(mesh.devices) if x in mesh.local_devices]
    parts = []
    for number, device in places:
        with jax.default_device(device):
            own = part(number)
        if is_traced(own):
            others = [own if i == number else part(i) for i in range(mesh.size)]
            joined = _leaf_by_leaf(lambda *x: jnp.concatenate(x), others)
            return jax.lax.with_sharding_constraint(joined, sharding)
        with jax.core.eval_context():
            parts.append(jax.device_put(own, device))

    def join(*arrays: jax.Array) -> jax.Array:
        shape = mesh.size * len(arrays[0]), *arrays[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    return _leaf_by_leaf(join, parts)


def _leaf_by_leaf[T](join: Callable[..., Any], parts: Sequence[T]) -> T:
    """Two traces of one function do the same, though they need not compare equal."""
    leaves = zip(*map(jax.tree.leaves, parts), strict=True)
    return jax.tree.unflatten(jax.tree.structure(parts[0]), [join(*x) for x in leaves])
