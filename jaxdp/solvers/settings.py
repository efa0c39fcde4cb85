"""Read the numbers that users pass to a solver. Traced ones are checked inside the solve."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal.backends import is_traced, xp
from jaxdp.model import MDP
from jaxdp.model.inputs import numbers

MAX_ITERATIONS = 1_000_000


class Settings(NamedTuple):
    """Where to start and when to stop. They may differ within a batch."""

    tolerance: Float[Any, "*#batch"] | None = None
    max_iterations: Float[Any, "*#batch"] | None = None
    values: Float[Array, "*#batch S"] | None = None

    def at_most(self, iterations: Any) -> Settings:
        limit = MAX_ITERATIONS if self.max_iterations is None else self.max_iterations
        return self._replace(max_iterations=xp.asarray(xp.minimum(limit, iterations), float))

    def flawed(self) -> Bool[Any, ""]:
        """Whether traced settings break a rule."""
        sound = [x > 0 for x in jax.tree.leaves((self.tolerance, self.max_iterations))]
        sound += [xp.isfinite(x).all() for x in jax.tree.leaves((self.tolerance, self.values))]
        return ~functools.reduce(xp.logical_and, sound, np.True_)


AS_EXACT_AS_POSSIBLE = Settings(tolerance=np.float64(np.finfo(np.float32).tiny))


def read_settings(
    mdp: MDP, tolerance: Any = None, max_iterations: Any = None, values: Any = None
) -> Settings:
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; see MDP.from_dense")
    return Settings(
        positive("tolerance", tolerance),
        count("max_iterations", max_iterations),
        _state_values("initial_values", mdp, values, np.isfinite, "be finite"),
    )


def _read(name: str, value: Any, allowed: Callable[[Any], Any], rule: str) -> Any:
    if type(value) is float and allowed(value):
        return np.float64(value)
    array = numbers(name, value)
    if not is_traced(array):
        array = np.asarray(array)
        if not np.all(valid := allowed(array)):
            index = np.unravel_index(np.argmin(valid), array.shape)
            place = f"[{', '.join(map(str, index))}]" if index else ""
            raise ValueError(f"{name}{place} must {rule}, not {array[index]}")
    return array if array.dtype.kind == "f" else array.astype(float)


def discount(value: Any) -> Any:
    return _read("discount", value, lambda x: (x >= 0) & (x <= 1), "lie in [0, 1]")


def positive(name: str, value: Any) -> Any:
    if value is None:
        return None
    return _read(name, value, lambda x: (x > 0) & (x < np.inf), "be positive and finite")


def count(name: str, value: Any) -> Any:
    if value is None:
        return None
    return _read(name, value, lambda x: (x >= 1) & (x == np.floor(x)), "be a whole number from 1")


def terminal_values(mdp: MDP, value: Any) -> Any:
    return _state_values("terminal_values", mdp, value, lambda x: x < np.inf, "be finite or -inf")


def _state_values(name: str, mdp: MDP, value: Any, *rule: Any) -> Any:
    if value is None:
        return None
    values = _read(name, value, *rule)
    if values.shape[-1:] != (mdp.num_states,):
        raise ValueError(f"{name} must have shape {(mdp.num_states,)}, not {values.shape}")
    return values
