"""Check a model's numbers, and clean what solvers must never see."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxdp._internal.arrays import fused_reduce, row_any
from jaxdp._internal.backends import is_traced, numpy_or_jit, stop_gradient, to_device, xp
from jaxdp.model.inputs import Parts, numbers
from jaxdp.model.layouts import axis_hint
from jaxdp.model.rounding import Rounding, mean_reward, sum_error
from jaxdp.model.space import Space, SpaceLike
from jaxdp.model.timing import read_timing
from jaxdp.transitions import Transition
from jaxdp.transitions.base import float_dtype


class Faults(NamedTuple):
    """Where a model breaks each rule."""

    termination: Bool[Array, "S A"]
    probabilities: Bool[Array, "S A"]
    row_sum: Bool[Array, "S A"]
    reward: Bool[Array, "S A"]
    no_action: Bool[Array, "S 1"]


def sum_tolerance(dtype: DTypeLike) -> float:
    """How far probabilities of this dtype may be from summing to 1."""
    return 1e-5 if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 8 else 1e-9


def validated(
    parts: Parts,
    states: SpaceLike | None = None,
    actions: SpaceLike | None = None,
    discounts: Any = None,
    durations: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """The fields of an MDP."""
    num_states, num_actions = shape = parts.transition.shape
    if parts.rewards.shape[:2] != shape:
        raise ValueError(f"rewards must have shape {shape}, not {parts.rewards.shape}")
    state_space = _space(states, "state", parts.state_shape or (num_states,))
    action_space = _space(actions, "action", (num_actions,))
    arrays = {
        name: read_option(name, option, state_space, num_actions)
        for name, option in options.items()
        if option is not None
    }
    start = arrays.pop("start", None)
    transition, rewards = parts[:2]
    fields = _clean(transition, rewards, parts.averaging, parts.merged, parts.row_error, **arrays)
    fields.setdefault("transition", transition)
    row_error = fields["rounding"].rows
    if not is_traced(row_error) and np.isnan(np.asarray(row_error)):
        raise ValueError(_explain(parts, arrays, state_space, action_space))
    if start is not None:
        fields["start"] = distribution("start", start, state_space)
    name = functools.partial(describe_pair, state_space, action_space)
    fields["timing"], mistimed = read_timing(discounts, durations, fields, state_space, name)
    for flag in filter(is_traced, (parts.invalid, mistimed)):
        fields["rounding"] = invalid_if(flag, fields["rounding"])
    fields.setdefault("outcomes", parts.outcomes)
    can_end = "terminal" in arrays or "termination" in arrays
    return to_device(fields) | {"can_end": can_end, "states": state_space, "actions": action_space}


def invalid_if(flag: Bool[Array, ""], rounding: Rounding) -> Rounding:
    """Mark a model whose fault is traced, so that its solve fails."""
    return rounding._replace(rows=jnp.where(flag, np.nan, rounding.rows))


def describe_pair(states: Space, actions: Space, state: Any, action: Any = None) -> str:
    text = f"state {states.describe(int(state))}"
    return text if action is None else f"{text}, action {actions.describe(int(action))}"


def distribution(name: str, weights: Shaped[Array, " S"], states: Space) -> Float[Array, " S"]:
    """A distribution over states. One that is traced and invalid becomes NaN."""
    tolerance = sum_tolerance(weights.dtype)
    if is_traced(weights):
        valid = jnp.all(weights >= 0) & (abs(weights.sum(dtype=float) - 1) <= tolerance)
        return weights * jnp.where(valid, 1, jnp.nan)
    host = np.asarray(weights, float)
    if not np.all(host >= 0):
        state = states.describe(int(np.argmin(host >= 0)))
        raise ValueError(f"{name} gives state {state} a negative or NaN probability")
    if not abs(host.sum() - 1) <= tolerance:
        raise ValueError(f"the probabilities in {name} sum to {host.sum():.10g}, not 1")
    return host / host.sum()  # type: ignore[return-value]


def _space(spec: SpaceLike | None, name: str, shape: tuple[int, ...]) -> Space:
    default = {name if len(shape) == 1 else f"{name}_{i}": size for i, size in enumerate(shape)}
    space = Space.of(default if spec is None else spec, name)
    if space.size != np.prod(shape) or (len(shape) > 1 and space.shape != shape):
        raise ValueError(f"`{name}s` has shape {space.shape}, but the model's have shape {shape}")
    return space


def read_option(name: str, values: Any, states: Space, num_actions: int) -> Array:
    array = numbers(name, values)
    columns = (num_actions,) if name in ("mask", "termination") else ()
    if name in ("mask", "terminal") and array.dtype != bool:
        # A list of indices can have the right shape by accident.
        raise TypeError(f"{name} must be an array of True and False, not of {array.dtype}")
    if array.shape not in ((states.size, *columns), (*states.shape, *columns)):
        raise ValueError(f"{name} must have shape {(states.size, *columns)}, not {array.shape}")
    return array.reshape(states.size, *columns)


@numpy_or_jit
def _audit(
    transition: Transition,
    rewards: Float[Array, "S A *successor"],
    mask: Bool[Array, "S A"] | None = None,
    terminal: Bool[Array, " S"] | None = None,
    termination: Float[Array, "S A"] | None = None,
    sums: Float[Array, "..."] | None = None,
) -> tuple[Faults, Bool[Array, "S A"], Float[Array, " S #A"] | Float[Array, ""]]:
    """A model's faults, the pairs that are in use, and the sums of their rows."""
    tolerance = sum_tolerance(transition.dtype)
    allowed = np.True_ if mask is None else mask
    if rewards.ndim == 3:
        # Only rewards that can be earned count, unless -inf fills the row.
        impossible = (transition.dense() == 0) & ~xp.all(rewards == -jnp.inf, -1, keepdims=True)
        rewards = xp.where(impossible, 0, rewards).sum(-1)
    allowed = allowed & (rewards != -np.inf)
    live = np.True_ if terminal is None else ~terminal[:, None]
    used = allowed & live
    ending = np.float32(0) if termination is None else termination
    if termination is not None:
        tolerance = max(tolerance, sum_tolerance(termination.dtype))
    sums = transition.row_sums() if sums is None else sums
    faults = Faults(
        termination=used & ~((ending >= -tolerance) & (ending <= 1 + tolerance)),
        probabilities=used & xp.isnan(sums),
        row_sum=used & ~(abs(sums + ending - 1) <= tolerance),
        reward=used & ~xp.isfinite(rewards),
        no_action=live & ~row_any(allowed)[:, None],
    )
    return faults, used, sums


@numpy_or_jit
def _clean(
    transition: Transition,
    rewards: Float[Array, "S A *successor"],
    averaging: tuple[Any, Any],
    merged: int,
    row_error: Float[Array, ""] | None,
    **options: Any,
) -> dict[str, Any]:
    dtype = float_dtype((np.float32(0), rewards, transition))
    terminal, termination = options.get("terminal"), options.get("termination")
    mass: Any = np.ones((), dtype)
    if termination is not None:
        termination = xp.where(termination >= 0, xp.minimum(termination, 1), 0).astype(dtype)
        mass = stop_gradient(1 - termination)

    # Rows that were cleaned before are neither read nor copied.
    settled = row_error is not None and transition.dtype == dtype
    fixed = stop_gradient((transition, rewards))
    faults, used, sums = _audit(*fixed, sums=mass if settled else None, **options)
    broken = functools.reduce(xp.logical_or, faults)
    (invalid,) = fused_reduce((jnp.logical_or, broken, False), axes=(0, 1))
    del faults, broken

    fields: dict[str, Any] = {}
    if settled:
        row_error = xp.fmax(row_error, 0)  # an old fault has no place to name
    else:
        if transition.dtype != dtype:
            transition = transition.astype(dtype)
            sums = stop_gradient(transition).row_sums()
        transition, row_error = _rescaled(transition, sums, mass, used, merged)
        fields["transition"] = transition
    del sums

    rewards = rewards.astype(dtype, copy=False)
    if rewards.ndim == 3:
        probabilities = transition.dense()
        rewards = xp.where(used[..., None] & xp.isfinite(rewards), rewards, 0)
        fields["outcomes"] = jax.tree_util.Partial(_look_up, rewards)
        rewards, cancelled = mean_reward(probabilities, rewards)
        averaging = row_error, cancelled
    errors = xp.where(invalid, jnp.nan, row_error), *averaging
    return fields | {
        "rewards": xp.where(used, rewards, 0),
        "mask": used if terminal is None else used | terminal[:, None],
        "terminal": terminal if terminal is None else terminal.copy(),
        "termination": termination,
        "rounding": Rounding(*(xp.asarray(error, dtype) for error in errors)),
    }


def _rescaled(
    transition: Transition,
    sums: Float[Array, "S _"],
    mass: Float[Array, "*pairs"],
    used: Bool[Array, "S A"],
    merged: int,
) -> tuple[Transition, Float[Array, ""]]:
    """Rows that sum to their mass, and the relative error of an expectation."""
    # Rows are cleared by what they hold and not by the mask, so a batch of rewards shares them.
    factors = xp.where((sums > 0) & (abs(sums - mass) < 1e-3), mass / sums, 0)
    if mass.ndim:
        # A row that is rightly empty still has a derivative.
        cleaned = transition.rescale(xp.where((sums == 0) & (mass == 0), 1, factors))
    else:
        cleaned = transition.normalise(factors)
    row_error = sum_error(stop_gradient(cleaned or transition).roundings() + merged, mass.dtype)
    if cleaned is None:
        row_error += xp.max(xp.broadcast_to(abs(sums - mass), used.shape), where=used, initial=0)
    return cleaned or transition.cleared(), row_error


def _look_up(
    table: Float[Array, "S A S"], *place: Int[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    return jnp.where(place[2] < 0, 0, table[place]), jnp.ones(())


def _explain(parts: Parts, options: dict[str, Any], states: Space, actions: Space) -> str:
    transition, rewards = parts[:2]
    faults, _, sums = jax.device_get(_audit(transition, rewards, **options))
    rule, broken = next((rule, at) for rule, at in faults._asdict().items() if at.any())
    state, action = map(int, np.unravel_index(broken.argmax(), broken.shape))
    pair = describe_pair(states, actions, state, action)
    ending = float(options["termination"][state, action]) if "termination" in options else 0.0
    total = np.broadcast_to(sums, parts.transition.shape)[state, action] + ending
    match rule:
        case "termination":
            message = f"{pair} has termination probability {ending:g}, outside [0, 1]"
        case "probabilities":
            with jax.core.eval_context():
                message = f"{pair} {(parts.flaw or jax.device_get(transition).flaw)(state, action)}"
        case "row_sum":
            included = ", termination included," if ending else ""
            message = f"the probabilities of {pair}{included} sum to {total:.10g}, not 1"
        case "reward":
            message = f"{pair} has a reward that is NaN or +inf"
        case _:
            message = f"state {states.describe(state)} has no allowed action and is not terminal"
    others = np.count_nonzero(broken) - 1
    message = f"{message} ({others:,} more like it)" if others else message
    if rule == "row_sum" and (array := transition.as_array()) is not None:
        return message + axis_hint(np.asarray(array))
    return message
