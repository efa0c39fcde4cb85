"""Turn a function from the named state to the named action into a policy."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, to_device, xp
from jaxdp.model.axes import Grid, Location, locate
from jaxdp.model.named import by_name, in_every_state
from jaxdp.model.space import Labels, Space, is_continuous

_locate = numpy_or_jit(locate)


def choices_of(
    rule: Callable[[Any], Any], states: Space, actions: Space, live: Bool[Any, " S"] | Bool[Any, ""]
) -> tuple[Any, Any]:
    """Actions [S, K] and their weights. One between the points of a grid is split among them."""
    actions.require_labels()
    names = list(actions.axes)
    columns, spoiled = in_every_state(
        "the policy", lambda x: [*by_name(rule(x), names, "the action").values()], states, live
    )
    indices: Any = np.zeros((states.size, 1), np.int32)
    weights: Any = np.ones((states.size, 1))
    for (name, labels), values in zip(actions.axes.items(), columns, strict=True):
        place, inside, share = _place(labels, values)
        if not is_traced(outside := live & ~inside) and (outside := np.asarray(outside)).any():
            state = int(outside.argmax())
            raise ValueError(
                f"in state {states.describe(state)} the policy takes {name}="
                f"{np.asarray(values)[state : state + 1].tolist()[0]!r}, which is not on that axis"
            )
        indices, spoiled = indices * len(labels) + place[:, None], spoiled | ~inside
        if share is not None and not is_traced(share) and np.isin(share[inside], [0, 1]).all():
            indices = indices + (share[:, None] == 1)
        elif share is not None:
            indices = xp.concatenate((indices, indices + 1), 1)
            weights = xp.concatenate((weights * (1 - share[:, None]), weights * share[:, None]), 1)
    return xp.where(spoiled[:, None], -1, indices).astype(np.int32), weights


def _place(labels: Labels, values: Any) -> Location:
    if is_continuous(labels) and values.dtype.kind in "biuf":
        return fetch(_locate(*to_device((Grid(np.unique(labels)), values.astype(float)))))
    if isinstance(labels, range) and values.dtype.kind in "biuf":
        whole = xp.nan_to_num(jax.lax.stop_gradient(values) if is_traced(values) else values)
        place, inside, _ = locate(labels, whole := whole.astype(int))
        return Location(place, inside & (whole == values))
    if is_traced(values):
        raise TypeError("a policy that is traced needs actions on ranges or rising floats")
    known = {label: place for place, label in enumerate(np.asarray(labels).tolist())}
    places: Any = np.array([known.get(value, -1) for value in values.tolist()])
    return Location(places, places >= 0)
