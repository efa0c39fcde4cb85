"""Whether a function does the same at every call, as tracing it once assumes."""

import functools
import gc
import pickle
import random
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdp._internal.backends import is_traced

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_LIBRARIES = "jax", "jaxdp", "jaxlib", "numpy", "pandas", "scipy", "xarray"
_MAX_OBJECTS, _MAX_ITEMS = 2000, 64


def same_trace(first: Any, second: Any) -> bool:
    """Whether two traces have the same operations and numbers."""
    if first is second:
        return True
    if len(first.eqns) != len(second.eqns) or len(first.consts) != len(second.consts):
        return False
    if not all(map(_same_array, first.consts, second.consts)):
        return False
    twins = dict(zip(first.all_invars, second.all_invars, strict=False))

    def same_atom(a: Any, b: Any) -> bool:
        if isinstance(a, core.Literal):
            return isinstance(b, core.Literal) and _same_array(a.val, b.val)
        return twins.get(a) is b

    for a, b in zip(first.eqns, second.eqns, strict=True):
        inner = (core.jaxprs_in_params(x.params) for x in (a, b))
        if not (
            (a.primitive, _settings(a)) == (b.primitive, _settings(b))
            and all(map(same_atom, a.invars, b.invars))
            and all(map(same_trace, *inner))
        ):
            return False
        twins.update(zip(a.outvars, b.outvars, strict=False))
    return all(map(same_atom, first.outvars, second.outvars))


def _settings(equation: Any) -> list[Any]:
    """Parameters such as a slice's ends. Others, such as functions, are new in each trace."""

    def plain(x: Any) -> bool:
        return isinstance(x, int) or (isinstance(x, tuple) and all(map(plain, x)))

    return list(filter(plain, equation.params.values()))


def _same_array(a: Any, b: Any) -> bool:
    if a is b or is_traced(a, b):
        return True
    if jax.dtypes.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            a, b = jax.random.key_data(a), jax.random.key_data(b)
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)


def random_states(function: Any) -> list[Any]:
    """The states of the global generators, and of those that a function can reach.

    Two traces may agree by chance, as when a coin is tossed, but a draw always moves its generator.
    """
    states, seen, waiting = [pickle.dumps(np.random.get_state()), random.getstate()], {}, [function]
    for item in waiting:
        if id(item) in seen or isinstance(item, random.SystemRandom):
            continue
        seen[id(item)] = item
        if isinstance(item, _GENERATORS):
            states.append(pickle.dumps(item))
        elif len(waiting) < _MAX_OBJECTS:
            waiting.extend(_referents(item))
    return states


def _referents(item: Any) -> Iterator[Any]:
    match item:
        case FunctionType():
            for cell in item.__closure__ or ():
                yield from gc.get_referents(cell)  # nothing if the cell is empty
            if (item.__module__ or "").partition(".")[0] not in _LIBRARIES:
                names = set(_names(item.__code__))
                used = [item.__globals__[name] for name in names if name in item.__globals__]
                modules = [vars(x) for x in used if isinstance(x, ModuleType)]
                yield from (*used, item.__defaults__, item.__kwdefaults__)
                yield from (module[name] for module in modules for name in names & module.keys())
        case functools.partial():
            yield from (item.func, item.args, item.keywords)
        case MethodType():
            yield from (item.__func__, item.__self__)
        case dict() | list() | tuple():
            if len(item) <= _MAX_ITEMS:
                yield from item.values() if isinstance(item, dict) else item
        case ModuleType() | type():
            pass
        case _ if type(item).__module__.partition(".")[0] not in _LIBRARIES:
            yield getattr(item, "__dict__", None)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
