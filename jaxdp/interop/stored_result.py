"""A result as the arrays that docs/saving.md describes."""

from typing import Any

import numpy as np

from jaxdp._internal.backends import is_traced, to_device
from jaxdp.interop.container import Contents
from jaxdp.model import Space
from jaxdp.solvers import Constrained
from jaxdp.solvers.result import History, Result, Status

_FIELDS = "values", "policy", "error_bound", "iterations", "discount", "log_policy", "gain"
_HISTORY = "values", "policy", "error_bound"
_TOTALS, _BY_BUDGET = ("value", "error_bound", "shortfall"), ("costs", "multipliers")


def _arrays(result: Result | Constrained, *names: str) -> dict[str, Any]:
    if is_traced(result):
        raise TypeError("can't save a traced result; do so outside jit, vmap and grad")
    status = np.asarray(result.status, np.int32)
    return {name: getattr(result, name) for name in names} | {"status": status}


def _status(contents: Contents, batch: tuple[int, ...]) -> np.ndarray:
    return contents.indices("status", batch, range(len(Status))).astype(np.int32)


def constrained_arrays(result: Constrained) -> dict[str, Any]:
    arrays = _arrays(result, *_TOTALS, *_BY_BUDGET, "policy", "iterations")
    if isinstance(result.costs, dict):
        arrays["names"] = list(result.costs)
        arrays |= {x: np.stack([arrays[x][name] for name in result.costs], -1) for x in _BY_BUDGET}
    return arrays


def read_constrained(
    contents: Contents, batch: tuple[int, ...], states: Space, actions: Space
) -> Constrained:
    shape = contents.array("costs", "f", (*batch, None)).shape
    fields = {name: contents.array(name, "f", shape) for name in _BY_BUDGET}
    if (names := contents.optional("names", "U", shape[-1:])) is not None:
        fields = {
            field: dict(zip(names.tolist(), np.moveaxis(x, -1, 0), strict=True))
            for field, x in fields.items()
        }
    fields |= {name: contents.array(name, "f", batch) for name in _TOTALS}
    fields["policy"] = contents.array("policy", "f", (*batch, states.size, actions.size))
    fields["iterations"] = contents.array("iterations", "i", batch)
    fields["status"] = _status(contents, batch)
    return Constrained(**to_device(fields), states=states, actions=actions)


def result_arrays(result: Result) -> dict[str, Any]:
    arrays = _arrays(result, *_FIELDS, "choices")
    if result.history is not None:
        arrays |= {f"history/{name}": getattr(result.history, name) for name in _HISTORY}
    return arrays


def read_result(
    contents: Contents, batch: tuple[int, ...], states: Space, actions: Space
) -> Result:
    horizon, values = contents.header["horizon"], contents.array("values", "f")
    if horizon is not None and (type(horizon) is not int or horizon < 0):
        raise ValueError(f"its horizon is {horizon!r}")
    valued = decided = (*batch, states.size)
    if horizon is not None and values.ndim > len(valued):
        valued, decided = ((*batch, length, states.size) for length in (horizon + 1, horizon))
    if values.shape != valued:
        raise ValueError(f"the array values has shape {values.shape}, not {valued}")

    choices, width = None, actions.size
    if "choices" in contents:
        choices = contents.indices("choices", (*decided, None), range(-1, actions.size))
        width = choices.shape[-1]

    def policy(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if contents.array(name, "iuf").dtype.kind == "f":
            return contents.array(name, "f", (*shape, width))
        return contents.indices(name, shape, range(-1, actions.size))

    history: Any = None
    if "history/values" in contents:
        past = contents.array("history/values", "f", (*batch, None, states.size))
        bounds = contents.array("history/error_bound", "f", past.shape[:-1])
        history = History(past, policy("history/policy", past.shape), bounds)  # type: ignore[arg-type]
    fields: dict[str, Any] = {
        "values": values,
        "policy": policy("policy", decided),
        "error_bound": contents.array("error_bound", "f", batch),
        "status": _status(contents, batch),
        "iterations": contents.array("iterations", "i", batch),
        "discount": contents.array("discount", "f", batch),
        "history": history,
        "log_policy": contents.optional("log_policy", "f", (*decided, width)),
        "choices": choices,
        "gain": contents.optional("gain", "f", valued),
    }
    if not isinstance(risk := contents.header.get("risk"), str | None):
        raise ValueError(f"its risk is {risk!r}")
    facts: Any = {"horizon": horizon, "assumed": contents.header.get("assumed") is True}
    return Result(**to_device(fields), **facts, risk=risk, states=states, actions=actions)
