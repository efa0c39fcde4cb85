"""Play many seeded episodes in one compiled call."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
lazy import pandas as pd

from jaxdp._internal import varying
from jaxdp._internal.arrays import on_cpu, pytree, static, take
from jaxdp._internal.compilation import compiled_for
from jaxdp._internal.memory import require_memory
from jaxdp.model import MDP, Space
from jaxdp.model.policy import (
    Mixture,
    Policy,
    PolicyLike,
    as_fields,
    clean_policy,
    start_distribution,
)
from jaxdp.model.space import free_names
from jaxdp.model.stages import Paths
from jaxdp.solvers import Status, settings
from jaxdp.solvers.course import Course, naming_faults, natural_horizon, read_course
from jaxdp.solvers.guard import first_that_holds, guarded
from jaxdp.solvers.schedule import Stages
from jaxdp.transitions.categorical import Categorical, Chance, draw

# Episodes that run in lockstep. A group stops as soon as all of its own have ended.
_LANES = 1024
# On CPU it takes half the time of JAX's default.
_GENERATOR = "philox4x32"


@pytree
class Episodes:
    """N episodes of at most T steps. After its end, a trajectory holds -1, 0 or NaN.

    Examples:
        >>> forest, cut_when_old = envs.forest_management(fire=0), [0, 0, 1]
        >>> played = jaxdp.simulate(forest, cut_when_old, episodes=1, max_steps=4, start=0)
        >>> print(played.actions, played.rewards, played.lengths, played.ended)
        [[0 0 1 0]] [[0. 0. 2. 0.]] [4] [False]
    """

    returns: Float[Array, " N"]
    lengths: Int[Array, " N"]
    ended: Bool[Array, " N"]  # False where `max_steps` cut the episode short
    states: Int[Array, "N T+1"] | None
    actions: Int[Array, "N T"] | None
    rewards: Float[Array, "N T"] | None
    # Where steps have durations: the time that each episode took, and the time at each state.
    elapsed: Float[Array, " N"] | None = None
    times: Float[Array, "N T+1"] | None = None
    state_space: Space = static(default=None)
    action_space: Space = static(default=None)

    def to_pandas(self) -> pd.DataFrame:
        """A panel, with a row for each decision: `episode`, `time`, each axis and `reward`.

        `time` counts decisions. Where steps have durations, `elapsed` is the time before each. An
        axis whose name is taken gets an underscore after it.

        Examples:
            >>> forest, cut_when_old = envs.forest_management(fire=0), [0, 0, 1]
            >>> jaxdp.simulate(forest, cut_when_old, episodes=1, max_steps=4, start=0).to_pandas()
               episode  time  age action  reward
            0        0     0    0   wait     0.0
            1        0     1    1   wait     0.0
            2        0     2    2    cut     2.0
            3        0     3    0   wait     0.0
        """
        if self.states is None or self.actions is None or self.rewards is None:
            raise ValueError("a panel needs the steps of episodes; simulate with trajectories=True")
        if self.lengths.ndim > 1:
            raise ValueError("a panel is of one simulation; pick one from the batch")
        taken = np.nonzero(np.asarray(self.actions) >= 0)
        columns = dict(zip(("episode", "time"), taken, strict=True))
        if self.times is not None:
            columns["elapsed"] = np.asarray(self.times)[taken]
        for space, log in (self.state_space, self.states), (self.action_space, self.actions):
            labels = space.labels_of(np.asarray(log)[taken], taken[1])
            columns |= zip(free_names(labels, {*columns, "reward"}), labels.values(), strict=True)
        return pd.DataFrame(columns | {"reward": np.asarray(self.rewards)[taken]})


class _Carry(NamedTuple):
    time: Int[Array, ""]
    states: Int[Array, " N"]
    so_far: Episodes  # with time on the first axis
    sound: Bool[Array, ""]
    weights: Any  # [N], the discounts so far, if steps have their own


class Step(NamedTuple):
    successor: Int[Array, ""]  # -1 if a termination probability ended the episode
    reward: Float[Array, ""]
    ended: Bool[Array, ""]


def simulate(
    mdp: Stages,
    policy: PolicyLike,
    discount: ArrayLike = 1.0,
    *,
    episodes: int = 1000,
    max_steps: int | None = None,
    seed: int | PRNGKeyArray = 0,
    start: ArrayLike | Mapping[str, Any] | None = None,
    trajectories: bool = True,
) -> Episodes:
    """Follow a policy until each episode ends, or through the stages of a finite horizon.

    Args:
        mdp: as in `solve_finite`.
        discount: applied to `returns`, which count no terminal values.
        max_steps: 1,000 by default. A list of stages or a policy for each time ends sooner.
        seed: an integer or a JAX key. An episode does not depend on how many others there are.
        start: a state's index, its value on each axis by name, or a distribution [S]. By default
            `mdp.start`, or else any state that is not terminal, uniformly.
        trajectories: keep every step. Without them, memory does not grow with `max_steps`.

    Examples:
        >>> forest, cut_when_old = envs.forest_management(fire=0), [0, 0, 1]
        >>> played = jaxdp.simulate(forest, cut_when_old, episodes=1, max_steps=4, start=0)
        >>> print(played.states[0], played.returns[0])
        [0 1 2 0 1] 2.0
    """
    known, discount = natural_horizon(mdp, policy), settings.discount(discount)
    if max_steps is None:
        max_steps = 1000 if known is None else known
    if discount.ndim:
        raise ValueError("simulate takes one discount; use jax.vmap for several")
    episodes, max_steps = operator.index(episodes), operator.index(max_steps)
    settings.count("episodes", episodes)
    settings.count("max_steps", max_steps := min(max_steps, known or max_steps))
    first, course = read_course(mdp, policy, known or max_steps, realised=True, compact=False)
    require_memory(
        episodes * (48 + (32 if first.timing is None else 48) * max_steps * trajectories),
        f"{episodes:,} episodes of {max_steps:,} steps",
        "simulate fewer, or pass trajectories=False",
        on_device=True,
    )
    key = seed if isinstance(seed, jax.Array | np.ndarray) else np.int64(operator.index(seed))
    arguments = discount, start_distribution(first, start), key, episodes, max_steps, trajectories
    with naming_faults(first, course):
        played = guarded(*_play(course, *arguments))
    return dataclasses.replace(played, state_space=first.states, action_space=first.actions)


def _key(seed: Any) -> PRNGKeyArray:
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    return jax.random.wrap_key_data(seed) if jnp.ndim(seed) else jax.random.key(seed)


def complete_step(
    mdp: MDP,
    state: Int[Array, ""],
    action: Int[Array, ""],
    successor: Int[Array, ""],
    ending: Chance,
    paying: Chance,
) -> Step:
    """Draw whether a step ends the episode before it reaches its successor, and what it pays."""
    stopped = jnp.bool_(False)
    if mdp.termination is not None:
        stopped = ending < mdp.termination[state, action]
    if isinstance(mdp.outcomes, Paths):
        successor, earned = mdp.outcomes.play(paying, state, action)
    successor = jnp.where(stopped, -1, successor).astype(jnp.int32)
    if mdp.outcomes is None:
        reward = mdp.rewards[state, action]
    elif isinstance(mdp.outcomes, Paths):
        reward = jnp.where(stopped, 0, earned).astype(mdp.dtype)
    else:
        rewards, weights = map(jnp.ravel, mdp.outcomes(state, action, successor))
        reward = rewards[draw(paying, weights)].astype(mdp.dtype)
    return Step(successor, reward, stopped | _is_terminal(mdp, successor))


def _is_terminal(mdp: MDP, state: Int[Array, ""]) -> Bool[Array, ""]:
    return jnp.bool_(False) if mdp.terminal is None else mdp.terminal[state]


class _Player:
    """Draws the steps of one stage."""

    def __init__(self, mdp: MDP, policy: Policy) -> None:
        self.mdp, (self._policy, valid) = mdp, clean_policy(mdp, policy)
        self.is_sound = valid & ~jnp.isnan(mdp.rounding.rows)
        chances = as_fields(self._policy)["policy"]
        self._mixtures = Categorical.of(chances) if chances.ndim == 2 else None
        self.moves = mdp.transition if self._mixtures else mdp.transition.restrict(chances)
        self._sampler = self.moves.sampler()

    def act(self, state: Int[Array, ""], choosing: Chance, *chances: Chance) -> tuple[Array, Step]:
        policy: Any = self._policy
        action = self._mixtures.draw(choosing, state) if self._mixtures else take(policy, state)
        if isinstance(policy, Mixture):
            action = policy.indices[state, action]
        successor = self._sampler(chances[2:], state, action if self._mixtures else jnp.int32(0))
        return action, complete_step(self.mdp, state, action, successor, *chances[:2])


def _player(course: Course, time: Any) -> _Player:
    player = _Player(course.stage(time), course.decision(time))
    # An episode ends in a state that is terminal when it gets there.
    following = course.stage(jnp.minimum(time + 1, course.horizon - 1))
    player.mdp = dataclasses.replace(player.mdp, terminal=following.terminal)
    return player


@compiled_for("episodes", "max_steps", "trajectories")
def _play(
    course: Course,
    discount: Float[Array, ""],
    start: Float[Array, " S"],
    seed: Any,
    episodes: int,
    max_steps: int,
    trajectories: bool,
) -> tuple[Episodes, Int[Array, ""]]:
    course, discount, start = lax.stop_gradient((course, discount, start))
    key = jax.random.wrap_key_data(jax.random.bits(_key(seed), (2,), jnp.uint32), impl=_GENERATOR)
    starts, lanes = Categorical.of(start), min(episodes, _LANES)
    opening = _Player(mdp := course.stage(0), course.decision(0))
    count = 4 + opening.moves.num_chances

    def play_group(group: Int[Array, ""]) -> tuple[Episodes, Bool[Array, ""]]:
        first_key, *keys = jax.random.split(jax.random.fold_in(key, group), count)

        def uniform(key: PRNGKeyArray, time: Int[Array, ""]) -> Float[Array, " N"]:
            return jax.random.uniform(jax.random.fold_in(key, time), (lanes,))

        def advance(carry: _Carry) -> _Carry:
            time, states, so_far, sound, weights = carry
            player, ended = _player(course, time) if course.varies else opening, so_far.ended
            # XLA drops those that the model has no use for.
            actions, step = jax.vmap(player.act)(states, *(uniform(k, time) for k in keys))
            rewards, worth, elapsed = jnp.where(ended, 0, step.reward), discount**time, None
            if (timing := player.mdp.timing) is not None:
                moves = states, actions, step.successor, uniform(first_key, time)
                timed = jax.vmap(timing.realised, (0, 0, 0, 0, None))(*moves, discount)
                rewards *= timed.scale.astype(mdp.dtype)
                worth, weights = weights * timed.spread, weights * timed.discount
                weights = jnp.where(ended | step.ended, 0, weights)  # or they might overflow
                if so_far.elapsed is not None:
                    elapsed = so_far.elapsed + jnp.where(ended, 0, timed.duration)

            def logged(log: Array | None, later: int, row: Any, blank: float) -> Array | None:
                return (
                    None if log is None else log.at[time + later].set(jnp.where(ended, blank, row))
                )

            so_far = Episodes(
                so_far.returns + worth.astype(mdp.dtype) * rewards,
                so_far.lengths + ~ended,
                ended | step.ended,
                logged(so_far.states, 1, step.successor, -1),
                logged(so_far.actions, 0, actions, -1),
                logged(so_far.rewards, 0, rewards, 0),
                elapsed,
                logged(so_far.times, 1, elapsed, np.nan),
            )
            states = jnp.where(so_far.ended, states, step.successor)
            return _Carry(time + 1, states, so_far, sound & player.is_sound, weights)

        def unfinished(carry: _Carry) -> Bool[Array, ""]:
            # Groups that keep one time share each stage.
            return (carry.time < max_steps) & (course.varies or ~carry.so_far.ended.all())

        states = jax.vmap(starts.draw)(jax.random.uniform(first_key, (lanes,)))
        first = _unplayed(mdp, states, max_steps if trajectories else None)
        weights = None if mdp.timing is None else jnp.ones(lanes)
        carry = _Carry(jnp.int32(0), states, first, opening.is_sound, weights)
        last = varying.while_loop(unfinished, advance, carry)
        return jax.tree.map(jnp.transpose, last.so_far), last.sound

    groups, in_turn = jnp.arange(-(-episodes // lanes)), on_cpu() and not course.varies
    played, sound = lax.map(play_group, groups) if in_turn else jax.vmap(play_group)(groups)
    played = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:episodes], played)
    status = first_that_holds(
        (~sound.all() | jnp.isnan(starts.totals[0, -1]), Status.INVALID_MODEL),
        (~((discount >= 0) & (discount <= 1)), Status.INVALID_SETTING),
    )
    return played, status


def _unplayed(mdp: MDP, states: Int[Array, " N"], steps: int | None) -> Episodes:
    """With room for so many steps, on a first axis."""
    count, logs, times = len(states), [None] * 3, None
    elapsed = None if mdp.timing is None or mdp.timing.durations is None else jnp.zeros(count)
    if steps is not None:
        blank = jnp.full((steps, count), -1, jnp.int32)
        logs = [jnp.vstack([states, blank]), blank, jnp.zeros(blank.shape, mdp.dtype)]  # type: ignore[list-item]
        times = None if elapsed is None else jnp.vstack([elapsed, blank + np.nan])
    ended = jax.vmap(functools.partial(_is_terminal, mdp))(states)
    totals = jnp.zeros(count, mdp.dtype), jnp.zeros(count, jnp.int32), ended
    return Episodes(*totals, logs[0], logs[1], logs[2], elapsed, times)
