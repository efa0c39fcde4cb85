"""Policies and starts: checking them, and fixing a model to a policy."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import pytree, row_sum, sum_by
from jaxdp._internal.backends import fetch, is_traced, xp
from jaxdp._internal.compilation import compiled
from jaxdp.model.inputs import numbers
from jaxdp.model.mdp import MDP
from jaxdp.model.rounding import Rounding, mean_reward, sum_error
from jaxdp.model.validation import distribution, sum_tolerance
from jaxdp.transitions.base import follow
lazy from jaxdp.model import policy_rules

# A policy of probabilities is quicker as a `Mixture` if no state uses more of the actions.
_FEW_USED = 1 / 8


@pytree
class Mixture:
    """A policy that takes action `indices[s, k]` with probability `weights[s, k]`.

    With a first axis of time, it is one for a finite horizon.

    Examples:
        >>> coin_flip = jaxdp.Mixture(np.array([[0, 1]] * 3), np.full((3, 2), 0.5))
        >>> print(jaxdp.distribution(envs.forest_management(), coin_flip, 0, horizon=1)[1].round(2))
        [0.55 0.45 0.  ]
    """

    indices: Int[Array, "*time S K"]
    weights: Float[Array, "*time S K"]


@runtime_checkable
class Solution(Protocol):
    """What this layer needs of a `Result`."""

    policy: Array
    choices: Array | None
    status: Array
    horizon: int | None


type Policy = Int[Array, " S"] | Float[Array, "S A"] | Mixture
type TimedPolicy = Int[Array, "*time S"] | Float[Array, "*time S A"] | Mixture
type PolicyLike = ArrayLike | Mixture | Solution | Callable[[Any], Any]


def has_stages(solution: Any) -> bool:
    return solution.horizon is not None and solution.values.ndim > solution.status.ndim + 1


def policy_in(solution: Any) -> Any:
    if solution.status.ndim:
        raise ValueError("a policy comes from one result; use jax.vmap over a batch of results")
    choices = solution.choices
    return solution.policy if choices is None else Mixture(choices, solution.policy)


def as_fields(policy: TimedPolicy) -> dict[str, Array]:
    """The fields of a result that hold a policy."""
    if isinstance(policy, Mixture):
        return {"policy": policy.weights, "choices": policy.indices}
    return {"policy": policy}


def checked_policy(mdp: MDP, policy: PolicyLike, compact: bool = False) -> Policy:
    """Read a policy in any form, and refuse it if it is concrete and bad.

    With `compact`, probabilities that are mostly 0 become a `Mixture`.
    """
    read = read_policy(mdp, policy)
    read = _compact(read) if compact else read
    if not is_traced(read) and not is_traced(allowed := _allowed(mdp, read), mdp.terminal):
        allowed, terminal, given = jax.device_get((allowed, mdp.terminal, read))
        for fault, states in _faults(allowed, terminal, given, mdp.num_actions).items():
            if states.any():
                state = int(states.argmax())
                entries = " on the actions ".join(str(x[state]) for x in as_fields(given).values())
                raise ValueError(
                    f"in state {mdp.states.describe(state)} the policy {fault}: {entries}"
                )
    return read


def read_policy(mdp: MDP, policy: Any, times: tuple[int, ...] = ()) -> TimedPolicy:
    """Check only its form. `times` is the shape of an axis of time in front."""
    if mdp.batch_shape:
        raise ValueError("a policy belongs to one model; use jax.vmap over a batch of models")
    if isinstance(policy, Solution):
        if has_stages(policy):
            raise ValueError(
                "this result has a policy for each time, which evaluate_finite, distribution and "
                "simulate follow; here, pass one stage, as result.stage(0)"
            )
        policy = policy_in(policy)
    if callable(policy):
        live = np.True_ if mdp.terminal is None else ~fetch(mdp.terminal)
        indices, weights = policy_rules.choices_of(policy, mdp.states, mdp.actions, live)
        policy = indices[:, 0] if indices.shape[1] == 1 else Mixture(indices, weights)
    shape = *times, mdp.num_states, mdp.num_actions
    if isinstance(policy, Mixture):
        indices, weights = numbers("indices", policy.indices), numbers("weights", policy.weights)
        if not (indices.shape == weights.shape and indices.shape[:-1] == shape[:-1]):
            raise ValueError(
                f"a mixture's indices and weights must have one shape, {shape[:-1]} and a last "
                f"axis, not {indices.shape} and {weights.shape}"
            )
        if indices.dtype.kind not in "iu":
            raise TypeError(f"a mixture's indices must be integers, not {indices.dtype}")
        return Mixture(indices, weights if weights.dtype.kind == "f" else weights.astype(float))
    policy = numbers("policy", policy)
    if policy.shape not in (shape, shape[:-1]):
        raise ValueError(
            f"policy must hold actions of shape {shape[:-1]} or probabilities of shape {shape}, "
            f"not {policy.shape}"
        )
    if policy.shape != shape and policy.dtype.kind == "f":
        raise TypeError(f"a policy of actions must hold integers, not {policy.dtype}")
    return (
        policy.astype(mdp.dtype) if policy.shape == shape and policy.dtype.kind != "f" else policy
    )


def _compact(policy: Policy) -> Policy:
    if isinstance(policy, Mixture) or policy.ndim == 1 or is_traced(policy):
        return policy
    table = np.asarray(policy)
    states, actions = np.divmod(np.flatnonzero(table != 0), table.shape[1])
    counts = np.bincount(states, minlength=len(table))
    # Widths that are powers of two share their compilations.
    if (width := 1 << (int(counts.max()) - 1).bit_length()) > _FEW_USED * table.shape[1]:
        return policy
    places = states, np.arange(len(states)) - (np.cumsum(counts) - counts)[states]
    shape = len(table), width
    few: Any = np.zeros(shape, np.int32), np.zeros(shape, table.dtype)
    few[0][places], few[1][places] = actions, table[states, actions]
    return Mixture(*few)


def start_distribution(mdp: MDP, start: Any) -> Float[Array, " S"]:
    """Read a first state, by index or by name, or its distribution. None is the model's own."""
    if start is None:
        return mdp.start_distribution()
    if isinstance(start, Mapping):
        indices, weights = mdp.states.at_time(0).around(start)
        if indices.ndim > 1:
            raise ValueError("start must name one state, with one value for each axis")
        return sum_by(weights, indices, mdp.num_states)
    start = numbers("start", start)
    if not start.ndim and start.dtype.kind in "iu":
        if not is_traced(start) and not 0 <= start < mdp.num_states:
            raise ValueError(f"start must be a state from 0 to {mdp.num_states - 1}, not {start}")
        start = (start == np.arange(mdp.num_states)).astype(float)
    if start.shape != (mdp.num_states,):
        raise ValueError(
            f"start must be a state or have shape {(mdp.num_states,)}, not {start.shape}"
        )
    return distribution("start", start, mdp.states)


def may_take(mdp: MDP, actions: Int[Any, "S K"]) -> Bool[Any, "S K"]:
    """Which of some actions are in range and allowed."""
    inside = _in_range(actions, mdp.num_actions)
    if mdp.search:
        return (inside == actions) & fetch(mdp.paid(inside)[1])
    return (inside == actions) & xp.take_along_axis(fetch(mdp.mask), inside, 1)


def _allowed(mdp: MDP, policy: Policy) -> Bool[Any, "S ..."]:
    """The entries of the mask that a policy may use."""
    if isinstance(policy, Mixture):
        return may_take(mdp, fetch(policy.indices))
    if policy.ndim == 2:
        return mdp.mask
    actions = _in_range(policy, mdp.num_actions)
    return mdp.paid(actions)[1] if mdp.search else follow(fetch(mdp.mask), actions)[:, 0]


def _faults(
    mask: Bool[Array, "S ..."], terminal: Bool[Array, " S"] | None, policy: Policy, count: int
) -> dict[str, Bool[Array, " S"]]:
    policy = policy.weights if isinstance(policy, Mixture) else policy
    if policy.ndim == 1:
        faults = {
            f"is not an action from 0 to {count - 1}": (policy < 0) | (policy >= count),
            "takes a forbidden action": ~mask,
        }
    else:
        misses = abs(policy.sum(1, dtype=float) - 1)
        faults = {
            "has a negative or NaN probability": ~xp.all(policy >= 0, 1),
            "has probabilities that do not sum to 1": misses > sum_tolerance(policy.dtype),
            "takes a forbidden action": xp.any((policy > 0) & ~mask, 1),
        }
    return faults if terminal is None else {fault: at & ~terminal for fault, at in faults.items()}


def _in_range(actions: Int[Array, "..."], count: int) -> Int[Array, "..."]:
    return xp.clip(actions, 0, count - 1).astype(np.int32)


def standing_in(actions: Int[Array, "S K"], usable: Bool[Array, "S K"]) -> Int[Array, "S K"]:
    """Replace the others by a usable action: even a discarded NaN would spoil a gradient."""
    spare = jnp.take_along_axis(actions, usable.argmax(1, keepdims=True), 1)
    return jnp.where(usable, actions, spare)


def clean_policy(mdp: MDP, policy: Policy) -> tuple[Policy, Bool[Array, ""]]:
    """A policy that is safe to follow even in terminal states, and whether it was valid."""
    allowed = _allowed(mdp, fixed := lax.stop_gradient(policy))
    faults = _faults(allowed, mdp.terminal, fixed, mdp.num_actions)
    valid = ~jnp.any(jnp.stack(list(faults.values())))

    def shares(weights: Float[Array, "S _"]) -> Float[Array, "S _"]:
        weights = weights.astype(mdp.dtype)
        if mdp.terminal is not None:
            weights = jnp.where(mdp.terminal[:, None], 1, weights)
        return weights / lax.stop_gradient(row_sum(weights))[:, None]

    if isinstance(policy, Mixture):
        indices = _in_range(standing_in(policy.indices, allowed), mdp.num_actions)
        return Mixture(indices, shares(policy.weights)), valid
    return _in_range(policy, mdp.num_actions) if policy.ndim == 1 else shares(policy), valid


def entries_at(table: Float[Array, "S A"], policy: Policy) -> Float[Array, "S 1"]:
    """Each state's entry, or mean entry, under a policy."""
    if isinstance(policy, Mixture):
        return follow(jnp.take_along_axis(table, policy.indices, 1), policy.weights)
    return follow(table, policy)


@compiled
def restrict(mdp: MDP, policy: Policy) -> MDP:
    """The model whose one action follows a policy. It is invalid if the policy is."""
    policy, valid = clean_policy(mdp, policy)
    rows, reward_error, cancelled = mdp.rounding
    weights = None
    if isinstance(policy, Mixture):
        transition = mdp.transition.blend(policy.indices, weights := policy.weights)
        rewards = mdp.paid(policy.indices)[0]
    elif policy.ndim == 2:
        transition, rewards = mdp.transition.mix(weights := policy), mdp.rewards
    else:
        transition, rewards = mdp.transition.restrict(policy), mdp.paid(policy)[0][:, None]
    # A model with many actions may not have been checked at these pairs.
    valid &= not mdp.search or jnp.isfinite(rewards).all()
    if weights is not None:
        rewards, among_actions = mean_reward(weights[:, None], rewards[:, None])
        mixing = sum_error(weights.shape[1], mdp.dtype)
        # A mixed row can have the successors of every action.
        rows += mixing + sum_error(lax.stop_gradient(transition).roundings(), mdp.dtype)
        reward_error, cancelled = reward_error + mixing, cancelled + among_actions
    return MDP(
        transition,
        rewards,
        jnp.ones(rewards.shape, bool),
        mdp.terminal,
        Rounding(jnp.where(valid, rows, jnp.nan), reward_error, cancelled),
        mdp.can_end,
        None if mdp.termination is None else entries_at(mdp.termination, policy),
        timing=mdp.timing and mdp.timing.means(lambda table: entries_at(table, policy)),
    )
