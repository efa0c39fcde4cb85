"""`jax.jit` for a library: quick to compile, and with a limit on what it keeps compiled."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

# JAX ignores these inside a caller's `jit`, and only XLA's compiler for CPUs reads them.
OPTIONS = frozendict(
    xla_backend_optimization_level=0 if jax.config.read("jax_disable_most_optimizations") else 1,
    xla_cpu_parallel_codegen_split_count=4,
)
# With its products written out and no threads to wake, XLA runs a whole loop as one kernel.
SMALL_OPTIONS = OPTIONS | frozendict(
    xla_cpu_multi_thread_eigen=False,
    xla_cpu_experimental_ynn_fusion_type="",
    xla_cpu_copy_insertion_use_region_analysis=True,
)

# JAX frees no program while its function lives, and each holds megabytes and memory maps.
MAX_TRACES = 512

with jax.core.eval_context():
    _AT_REST = get_opaque_trace_state()


def transforming() -> bool:
    """Whether a `jit`, `vmap` or `grad` is at work, whatever the inputs are."""
    return get_opaque_trace_state() != _AT_REST


def under_axis(name: str) -> bool:
    """Whether an enclosing transformation has bound an axis of this name."""
    try:
        return jax.lax.axis_size(name) > 0
    except NameError:
        return False


class _Cache:
    """The jitted functions that hold programs. It starts afresh when it is full."""

    def __init__(self) -> None:
        self.traced: list[jax.stages.Wrapped] = []
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            functions, self.traced = set(self.traced), []
        for function in functions:
            function.clear_cache()  # type: ignore[attr-defined]


_cache = _Cache()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sharing:
    """A result that holds tables of the arguments, such as a model's, which `jit` would copy."""

    own: list[Any]
    places: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def if_any(cls, result: Any, arguments: Any) -> Any:
        given = enumerate(jax.tree.leaves(arguments))
        tables = {id(x): place for place, x in given if getattr(x, "ndim", 0) > 1}
        leaves, structure = jax.tree.flatten(result)
        own = [x for x in leaves if id(x) not in tables]
        places = tuple(tables.get(id(x)) for x in leaves)
        return result if len(own) == len(leaves) else cls(own, places, structure)

    def whole(self, arguments: Any) -> Any:
        given, own = jax.tree.leaves(arguments), iter(self.own)
        leaves = (next(own) if place is None else given[place] for place in self.places)
        # NumPy's arrays may change later.
        return self.structure.unflatten(
            jnp.array(x) if isinstance(x, np.ndarray) else x for x in leaves
        )


def compiled[**P, T](
    function: Callable[P, T], *static: str, options: Mapping[str, Any] = OPTIONS
) -> Callable[P, T]:
    """Jit a function, with the arguments named in `static` compiled in."""

    @functools.wraps(function)
    def trace(*args: P.args, **kwargs: P.kwargs) -> T:
        _cache.traced.append(jitted)
        return _Sharing.if_any(function(*args, **kwargs), (args, kwargs))

    jitted = jax.jit(trace, static_argnames=static, compiler_options=dict(options))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if len(_cache.traced) > MAX_TRACES and not transforming():
            _cache.clear()
        result = jitted(*args, **kwargs)
        return result.whole((args, kwargs)) if isinstance(result, _Sharing) else result

    return call


def compiled_for[**P, T](*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`compiled`, once for each value of some arguments."""
    return lambda function: compiled(function, *static)
