"""Check the jaxtyping annotations of every call into some folders, from outside the functions.

jaxtyping's import hook evaluates annotations as a function is defined, which fails on forward
references, and its wrappers would preempt the errors that public functions give on bad input.
`sys.monitoring` changes no function. A call is judged when it returns, so one that refuses its
input is not at fault.

Only shapes and dtypes count: much code runs on JAX's arrays, NumPy's and Python's numbers alike.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
import re
import sys
import typing
from annotationlib import Format, get_annotations
from collections import abc
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import AbstractArray, AnnotationError, Float, Real, jaxtyped

_EVENTS = sys.monitoring.events
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Found(NamedTuple):
    """All that a check needs of a value, so that it keeps no array alive."""

    shape: tuple[int, ...]
    dtype: Any


class Claim(NamedTuple):
    name: str
    options: tuple[type[AbstractArray], ...]
    found: Found | type


class ShapeCheck:
    """While it is entered, each kind of mismatch adds a line to `faults`."""

    def __init__(self, *folders):
        self.faults = []
        self._folders = tuple(str(Path(folder).resolve()) for folder in folders)
        self._hints, self._calls, self._seen = {}, {}, set()

    def __enter__(self):
        monitoring = sys.monitoring
        self._tool = next(x for x in (3, 4) if monitoring.get_tool(x) is None)
        monitoring.use_tool_id(self._tool, "shapes")
        monitoring.register_callback(self._tool, _EVENTS.PY_START, self._start)
        monitoring.register_callback(self._tool, _EVENTS.PY_RETURN, self._finish)
        monitoring.register_callback(self._tool, _EVENTS.PY_UNWIND, self._abandon)
        monitoring.set_events(self._tool, _EVENTS.PY_START)
        monitoring.restart_events()
        return self

    def __exit__(self, *_):
        sys.monitoring.free_tool_id(self._tool)

    def _start(self, code, _):
        if not code.co_filename.startswith(self._folders) or code.co_flags & _RESUMABLE:
            return sys.monitoring.DISABLE
        frame = sys._getframe(1)
        # Code objects are equal by content, and slow to hash.
        if id(code) not in self._hints:
            self._hints[id(code)] = code, _annotations(code, frame.f_globals)
            ends = _EVENTS.PY_RETURN | _EVENTS.PY_UNWIND if self._hints[id(code)][1] else 0
            sys.monitoring.set_local_events(self._tool, code, ends)
        if not (hints := self._hints[id(code)][1]):
            return sys.monitoring.DISABLE
        given = frame.f_locals
        self._calls[id(frame)] = [
            claim
            for name, hint in hints.items()
            if name != "return"
            for claim in _claims(name, hint, given[name])
        ]
        return None

    def _finish(self, code, _, value):
        if (claims := self._calls.pop(id(sys._getframe(1)), None)) is None:
            return
        hints = self._hints[id(code)][1]
        place = f"{code.co_filename}:{code.co_firstlineno} {code.co_qualname}"
        self._judge(place, (*claims, *_claims("return", hints.get("return"), value)))
        for record in value if type(value) is tuple else [value]:
            kind = type(record)
            # A private function may hold a public record in a form of its own, as with time first.
            if _fields(kind) and (kind.__name__[0] == "_" or not _is_private(code)):
                self._judge(f"{kind.__module__}.{kind.__name__}", _claims_of_fields(record))

    def _abandon(self, *_):
        self._calls.pop(id(sys._getframe(1)), None)

    def _judge(self, place, claims):
        if (place, claims) in self._seen:
            return
        self._seen.add((place, claims))
        with jaxtyped("context"):
            for name, options, found in sorted(claims, key=_needs_other_axes):
                if not any(_fits(found, x) for x in options):
                    wanted = " | ".join(f'{x.dtype.__name__}["{x.dim_str}"]' for x in options)
                    others = ", ".join(f"{x.name} {_show(x.found)}" for x in claims)
                    self.faults.append(f"{place}: {name} is not {wanted}, in {others}")
                    return


def _needs_other_axes(claim):
    """A choice of shapes, or a size such as T+1, comes after those that give axes their sizes."""
    return len(claim.options) > 1 or any(sign in claim.options[0].dim_str for sign in "+-")


def _fits(found, hint):
    try:
        return isinstance(found, hint)
    except AnnotationError:  # nothing has the size T, so T+1 is just a name
        return isinstance(found, hint.dtype[Any, re.sub("[+-]", "_", hint.dim_str)])


def _show(found):
    return f"{found.dtype}{list(found.shape)}" if isinstance(found, Found) else found.__name__


def _claims(name, hint, value):
    """What a hint says of the arrays in a value."""
    arrays, containers, only_arrays = _parts(hint)
    if arrays and isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return [Claim(name, arrays, Found(value.shape, value.dtype))]
    if only_arrays:
        if isinstance(value, int) and not isinstance(value, bool):
            arrays = tuple(_of_any_number(x) for x in arrays)
        number = isinstance(value, int | float)
        return [Claim(name, arrays, Found((), np.asarray(value).dtype) if number else type(value))]
    for origin, parts in containers:
        if not isinstance(value, origin):
            continue
        if origin is tuple and ... not in parts and len(parts) == len(value):
            items = zip(range(len(parts)), parts, value, strict=True)
        elif isinstance(value, abc.Mapping):
            items = ((key, parts[-1], x) for key, x in value.items())
        elif isinstance(value, list | tuple) and (origin is not tuple or ... in parts):
            items = ((i, parts[0], x) for i, x in enumerate(value))
        else:
            continue
        return [claim for key, *item in items for claim in _claims(f"{name}[{key}]", *item)]
    return []


@functools.cache
def _parts(hint):
    """A hint's arrays, its containers with what they hold, and whether it allows only arrays."""
    options = _options(hint)
    arrays = tuple(x.dtype[Any, x.dim_str] for x in options if _is_array(x))
    containers = [
        (origin, typing.get_args(x))
        for x in options
        if isinstance(origin := typing.get_origin(x), type) and _has_shapes(x)
    ]
    return arrays, containers, len(arrays) == len(options)


def _claims_of_fields(record):
    given = record._asdict() if isinstance(record, tuple) else vars(record)
    fields = _fields(type(record)).items()
    return tuple(x for f, hint in fields if f in given for x in _claims(f, hint, given[f]))


def _is_private(code):
    return any(name.startswith(("_", "<")) for name in code.co_qualname.split("."))


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


@functools.cache
def _of_any_number(hint):
    """Python's whole numbers serve as floats."""
    return Real[Any, hint.dim_str] if hint.dtype is Float else hint


def _options(hint):
    if isinstance(hint, typing.TypeAliasType):
        return _options(hint.__value__)
    if isinstance(hint, typing.Union):
        return [x for part in hint.__args__ for x in _options(part)]
    return [hint]


def _has_shapes(hint, depth=3):
    """The depth ends an alias that holds itself."""
    return depth > 0 and any(
        _is_array(x)
        or (
            typing.get_origin(x) not in (abc.Callable, abc.Iterator)
            and any(_has_shapes(part, depth - 1) for part in typing.get_args(x))
        )
        for x in _options(hint)
    )


@functools.cache
def _fields(kind):
    """The annotations with shapes of a dataclass or a named tuple."""
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        return {}
    hints = {}
    for base in reversed(kind.__mro__):
        hints |= get_annotations(base, format=Format.FORWARDREF)
    return {name: hint for name, hint in hints.items() if _has_shapes(hint)}


def _gives_records(hint):
    parts = typing.get_args(hint) if typing.get_origin(hint) is tuple else [hint]
    return any(isinstance(x, type) and _fields(x) for part in parts for x in _options(part))


@functools.cache
def _definitions(path):
    """The functions of a file, by their name and first line."""
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    return {
        (x.name, min(y.lineno for y in (x, *x.decorator_list))): x
        for x in nodes
        if isinstance(x, ast.FunctionDef)
    }


def _annotations(code, namespace):
    """Those that say something of arrays. They come from the source, as a frame has no function."""
    if (node := _definitions(code.co_filename).get((code.co_name, code.co_firstlineno))) is None:
        return {}
    arguments = node.args
    named = *arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs
    texts = {x.arg: ast.unparse(x.annotation) for x in named if x.annotation}
    if arguments.vararg and arguments.vararg.annotation:
        texts[arguments.vararg.arg] = f"tuple[{ast.unparse(arguments.vararg.annotation)}, ...]"
    if node.returns:
        texts["return"] = ast.unparse(node.returns)
    hints = {name: _evaluate(text, namespace) for name, text in texts.items()}
    return {
        name: hint
        for name, hint in hints.items()
        if _has_shapes(hint) or (name == "return" and _gives_records(hint))
    }


def _evaluate(text, namespace):
    """Type parameters, and what is not yet defined or imported, say nothing."""
    try:
        return eval(text, namespace, _Names(namespace))
    except AttributeError, TypeError:  # `Any` can't stand for a ParamSpec
        return Any


class _Names(dict):
    def __init__(self, namespace):
        self._namespace = namespace

    def __missing__(self, name):
        if name in self._namespace or hasattr(builtins, name):
            raise KeyError(name)
        return Any
