"""The Bellman operators, as pure functions of one model. Batch them with `jax.vmap`.

With r the rewards and P the transitions, Q(s, a) = r(s, a) + discount · Σ P(s, a, s') v(s').
Forbidden actions have Q = -inf, and terminal states have Q = 0 and count as 0 whatever v holds.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import fused_reduce, row_max
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import anywhere, when
from jaxdp.model import MDP
from jaxdp.model.folding import folded
from jaxdp.model.policy import Policy, PolicyLike, checked_policy, restrict
from jaxdp.operators.q_values import finite_q_values, score, soft_maximise, zero_terminal

__all__ = ["backup", "greedy", "in_place_sweep", "policy_backup", "q_values", "soft_backup"]

MAX_IN_PLACE_ENTRIES = 2**27


def _number(mdp: MDP, name: str, number: ArrayLike) -> Float[Array, ""]:
    number = jnp.asarray(number, mdp.dtype)
    if number.ndim:
        raise ValueError(f"operators take one {name}; use jax.vmap for several")
    return number


def _folded(mdp: MDP, discount: ArrayLike) -> tuple[MDP, Float[Array, ""]]:
    number = _number(mdp, "discount", discount)
    if mdp.timing is None or mdp.batch_shape:
        return mdp, number
    mdp, one = folded(mdp, discount)
    return mdp, one.astype(mdp.dtype)


def _values(mdp: MDP, values: ArrayLike) -> Float[Array, " S"]:
    values = jnp.asarray(values, mdp.dtype)
    if mdp.batch_shape:
        raise ValueError("operators take one model; use jax.vmap over a batch of models")
    if values.shape != (mdp.num_states,):
        raise ValueError(f"values must have shape {(mdp.num_states,)}, not {values.shape}")
    return zero_terminal(mdp.terminal, values)


@compiled
def q_values(mdp: MDP, values: ArrayLike, discount: ArrayLike) -> Float[Array, "S A"]:
    """The value of taking each action once, and then receiving `values`, which may hold ±inf.

    Examples:
        >>> print(jaxdp.q_values(envs.forest_management(), [0.0, 1.0, 4.0], 0.9).round(2))
        [[0.81 0.  ]
         [3.24 1.  ]
         [7.24 2.  ]]
    """
    values, (mdp, discount) = _values(mdp, values), _folded(mdp, discount)

    def plain(values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return _nan_if_invalid(mdp, finite_q_values(mdp, values, discount))

    # Left to `expect`, an infinity would meet a probability of 0 and give NaN.
    def careful(values: Float[Array, " S"]) -> Float[Array, "S A"]:
        expect = lax.stop_gradient(mdp.transition).expect
        signed = (
            jnp.where(expect((values == x).astype(mdp.dtype)) > 0, x, 0)
            for x in (jnp.inf, -jnp.inf)
        )
        infinities = jnp.where(mdp.mask & (discount != 0), sum(signed), 0).astype(mdp.dtype)
        finite = plain(jnp.where(jnp.isinf(values), 0, values))
        return finite + zero_terminal(mdp.terminal, infinities)

    (infinite,) = fused_reduce((jnp.logical_or, jnp.isinf(lax.stop_gradient(values)), False))
    return varying.cond(anywhere(infinite), careful, plain, values)


def safe_actions(
    mdp: MDP, values: Float[Array, " S"], discount: ArrayLike
) -> tuple[Bool[Array, "S A"], Bool[Array, " S"]]:
    """The mask without the actions that may lead to a value of -inf, and the states with no other.

    Those states are worth -inf themselves, and keep their actions.
    """
    doomed = (values == -jnp.inf) & (discount != 0)

    def reaches() -> Bool[Array, "S A"]:
        return lax.stop_gradient(mdp.transition).expect(doomed.astype(mdp.dtype)) > 0

    safe = mdp.mask & ~when(doomed.any(), reaches, jnp.zeros_like(mdp.mask))
    lost = ~safe.any(1)
    return jnp.where(lost[:, None], mdp.mask, safe), lost


@compiled
def backup(mdp: MDP, values: ArrayLike, discount: ArrayLike) -> Float[Array, " S"]:
    """Each state's highest Q-value: one step of value iteration.

    Examples:
        >>> print(jaxdp.bellman.backup(envs.forest_management(), [0.0, 1.0, 4.0], 0.9).round(2))
        [0.81 3.24 7.24]
    """
    return q_values(mdp, values, discount).max(1)


@compiled
def greedy(mdp: MDP, values: ArrayLike, discount: ArrayLike) -> Int[Array, " S"]:
    """Each state's first action with the highest Q-value.

    Examples:
        >>> print(jaxdp.bellman.greedy(envs.forest_management(), np.zeros(3), 0.9))
        [0 1 0]
    """
    # An allowed action worth -inf still beats a forbidden one.
    q = jnp.maximum(q_values(mdp, values, discount), jnp.finfo(mdp.dtype).min)
    return row_max(jnp.where(mdp.mask, q, -jnp.inf))[1]


def policy_backup(
    mdp: MDP, policy: PolicyLike, values: ArrayLike, discount: ArrayLike
) -> Float[Array, " S"]:
    """Each state's Q-value under a policy: one step of its evaluation.

    Examples:
        >>> forest, always_cut = envs.forest_management(), [1, 1, 1]
        >>> print(jaxdp.bellman.policy_backup(forest, always_cut, np.ones(3), 0.9).round(2))
        [0.9 1.9 2.9]
    """
    checked, (mdp, discount) = checked_policy(mdp, policy), _folded(mdp, discount)
    return q_values(restrict(mdp, checked), values, discount)[:, 0]


@compiled
def soft_backup(
    mdp: MDP, values: ArrayLike, discount: ArrayLike, temperature: ArrayLike
) -> Float[Array, " S"]:
    """temperature · log Σ exp(Q / temperature) over each state's allowed actions.

    Examples:
        >>> forest = envs.forest_management()
        >>> print(jaxdp.bellman.soft_backup(forest, np.zeros(3), 0.9, temperature=1.0).round(2))
        [0.69 1.31 4.13]
    """
    values, (mdp, discount) = _values(mdp, values), _folded(mdp.stored(), discount)
    numbers = discount, _number(mdp, "temperature", temperature)
    mask, lost = safe_actions(mdp, values, numbers[0])
    finite = jnp.where(values == -jnp.inf, 0, values)
    best = soft_maximise(dataclasses.replace(mdp, mask=mask), finite, *numbers)[0]
    return _nan_if_invalid(mdp, zero_terminal(mdp.terminal, jnp.where(lost, -jnp.inf, best)))


def in_place_sweep(
    mdp: MDP, values: ArrayLike, discount: ArrayLike, policy: PolicyLike | None = None
) -> Float[Array, " S"]:
    """One Gauss-Seidel sweep: back up the states in order, each seeing the updates before it.

    With a policy the sweep evaluates it. This is for teaching: it builds the dense form.

    Examples:
        >>> forest = envs.forest_management()
        >>> print(jaxdp.bellman.in_place_sweep(forest, [0.0, 1.0, 4.0], 0.9).round(2))
        [0.81 3.31 7.31]
    """
    entries = mdp.num_states**2 * (mdp.num_actions if policy is None else 1)
    if entries > MAX_IN_PLACE_ENTRIES:
        raise MemoryError(
            f"an in-place sweep needs the dense form, whose {entries:,} entries exceed the limit "
            f"of {MAX_IN_PLACE_ENTRIES:,}; use backup or policy_backup"
        )
    checked: Policy | None = None if policy is None else checked_policy(mdp, policy)
    mdp, discount = _folded(mdp, discount)
    return _in_place_sweep(mdp if checked is None else restrict(mdp, checked), values, discount)


@compiled
def _in_place_sweep(mdp: MDP, values: ArrayLike, discount: ArrayLike) -> Float[Array, " S"]:
    rows, discount = mdp.transition.dense(), _number(mdp, "discount", discount)

    def update(state: Int[Array, ""], values: Float[Array, " S"]) -> Float[Array, " S"]:
        # An infinity must not meet a probability, or a discount, of 0.
        reached = jnp.where(jnp.isinf(values) & (discount * rows[state] == 0), 0, values)
        q = score(mdp, discount, (rows[state] * reached).sum(1), lambda table: table[state])
        return zero_terminal(mdp.terminal, values.at[state].set(q.max()))

    return _nan_if_invalid(mdp, varying.fori_loop(0, mdp.num_states, update, _values(mdp, values)))


def _nan_if_invalid(mdp: MDP, values: Float[Array, "S ..."]) -> Float[Array, "S ..."]:
    return values * jnp.where(jnp.isnan(mdp.rounding.rows), jnp.nan, 1).astype(values.dtype)
