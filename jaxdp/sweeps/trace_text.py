"""Describe a trace in text that is the same in every process, and leaves out nothing that counts.

JAX's own printout abridges constants, and shows functions by their addresses.
"""

import enum
import functools
import hashlib
import inspect
import sys
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdp.model import Space

# What can't change the numbers: a sweep takes no derivative of the finished trace, `reduce` has
# its computation as a jaxpr too, and printing returns nothing.
_IDLE_PARAMETERS = frozendict(
    custom_jvp_call={"jvp_jaxpr_fun"},
    custom_vjp_call={"fwd_jaxpr_thunk", "bwd", "out_trees"},
    remat2={"policy"},
    reduce={"computation"},
    debug_callback={"callback", "effect"},
)
_PLAIN = bool, int, float, complex, str, bytes, type(None), enum.Enum, np.dtype, np.generic
_LAYOUTS = jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.NamedSharding

# Callbacks and batching rules that do only what the trace and the environment imply.
_KNOWN_FUNCTIONS = "jaxdp."

_JAX_NUMPY = "jax._src.numpy."


class Opaque(Exception):
    """The trace does not show all that the function does."""


class Describer:
    """Call it on any part of a trace. A part of an unknown type is `Opaque`."""

    def __init__(self) -> None:
        # JAX caches inner traces, so the groups of a sweep share their solver's.
        self._jaxprs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._known_primitives: set[core.Primitive] = set()

    def __call__(self, part: Any) -> str:
        match part:
            case _ if isinstance(part, _PLAIN):
                return repr(part)
            case core.Jaxpr():
                if part not in self._jaxprs:
                    self._jaxprs[part] = self._jaxpr(part)
                return self._jaxprs[part]
            case _ if _is_a(part, "PRNGImpl") and _full_name(part.random_bits).startswith("jax."):
                return _full_name(part.random_bits)
            case tuple() | list():
                return f"({','.join(map(self, part))})"
            case frozenset() | set():
                return self(sorted(map(self, part)))
            case np.ndarray() | jax.Array():
                return self._array(part)
            case Space():
                return self([(name, np.asarray(labels)) for name, labels in part.axes.items()])
            case jax.core.ShapedArray() | jax.sharding.PartitionSpec() | slice():
                return repr(part)
            case _ if isinstance(part, _LAYOUTS) or _is_a(part, "UnspecifiedValue"):
                return "layout"
            case _ if _is_a(part, "FlatTree"):  # how a loop's operands are grouped
                return repr(part)
            case _ if _is_a(part, "HiPrim") and _full_name(type(part)).startswith(_JAX_NUMPY):
                return self([_full_name(type(part)), sorted(part.params.items())])
            case jax.tree_util.PyTreeDef():
                return "tree"  # only callbacks and custom rules read one
            case _ if _full_name(part).startswith(_KNOWN_FUNCTIONS):
                return _full_name(part)
        raise Opaque(type(part))

    def _jaxpr(self, jaxpr: Any) -> str:
        digest, names = hashlib.sha256(), dict[Any, str]()

        def name(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return f"{_text(atom.aval)}={self._array(np.asarray(atom.val))}"
            return (
                names.get(atom) or f"{names.setdefault(atom, str(len(names)))}:{_text(atom.aval)}"
            )

        def add(*words: str) -> None:
            digest.update(f"{' '.join(words)}\n".encode())

        add(*map(name, [*jaxpr.constvars, *jaxpr.invars]), self(jaxpr.consts))
        for equation in jaxpr.eqns:
            primitive = self._primitive(equation.primitive)
            idle = _IDLE_PARAMETERS.get(primitive, ())
            parameters = [f"{k}={self(v)}" for k, v in equation.params.items() if k not in idle]
            add(primitive, *map(name, [*equation.invars, *equation.outvars]), *sorted(parameters))
        add(*map(name, jaxpr.outvars))
        return digest.hexdigest()

    def _array(self, array: Any) -> str:
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        array = np.asarray(array)
        if array.dtype.hasobject:
            return self(array.tolist())
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return f"{array.dtype.str}{array.shape}{hashlib.sha256(content).hexdigest()}"

    def _primitive(self, primitive: core.Primitive) -> str:
        """The name of one of JAX's or our own. Any other can do anything under its name."""
        if primitive not in self._known_primitives:
            self._known_primitives = {
                value
                for name, module in sys.modules.copy().items()
                if name.partition(".")[0] in ("jax", "jaxdp")
                for value in vars(module).copy().values()
                if issubclass(type(value), core.Primitive)
            }
        if primitive not in self._known_primitives or primitive.name == "ffi_call":
            raise Opaque(primitive)
        return primitive.name


@functools.lru_cache(1024)
def _text(aval: Any) -> str:
    return repr(aval)


def _is_a(part: Any, name: str) -> bool:
    """For the classes in a trace that JAX does not export."""
    return any(base.__name__ == name for base in type(part).__mro__)


def _full_name(part: Any) -> str:
    """The full name of a class or a plain function, which may be a callback or a batching rule."""
    part = getattr(part, "callback_func", None) or getattr(part, "rule", part)
    is_named = inspect.isfunction(part) or inspect.isclass(part)
    return f"{part.__module__}.{part.__qualname__}" if is_named else ""
