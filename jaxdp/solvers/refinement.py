"""Move a policy off a grid of actions, to the peak of a parabola through their Q-values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.backends import is_traced
from jaxdp._internal.compilation import compiled_for
from jaxdp.model import MDP, Space
from jaxdp.model.folding import refuse_timing
from jaxdp.model.policy import Mixture, policy_in
from jaxdp.model.space import is_continuous
from jaxdp.operators.q_values import q_values_at
from jaxdp.solvers.calls import core
from jaxdp.solvers.course import Course, read_course
from jaxdp.solvers.result import Result
from jaxdp.solvers.schedule import Stages

# Beside an end of the grid or a forbidden action, the three points all lie on one side.
_OFFSETS = np.arange(-2, 3, dtype=np.int32)


def refine_policy(mdp: Stages, result: Result) -> Mixture:
    """A policy that lies between the points of a `Grid` of actions, so that it has derivatives.

    A parabola goes through the Q-values of the best action and its neighbours, and the choice is
    split between the two points around its peak. Of several grids, the longest is refined. With
    taste shocks each option is, and columns 2i and 2i + 1 are option i's. A finite horizon gives
    a policy for each time, and takes the model as `solve_finite` did.

    Examples:
        >>> mdp = jaxdp.MDP.from_function(
        ...     lambda state, action: (state.x, -((action.dose - 0.3) ** 2)),
        ...     states={"x": 1},
        ...     actions={"dose": jaxdp.Grid([0.0, 0.5, 1.0])},
        ... )
        >>> mixture = jaxdp.refine_policy(mdp, jaxdp.solve(mdp, 0.9))
        >>> print(f"{(mixture.weights * 0.5 * mixture.indices).sum():.2f}")  # the mean dose
        0.30
    """
    if not isinstance(result, Result):
        raise TypeError(f"refine_policy needs a Result, not {type(result).__name__}")
    if result.choices is None and result.policy.ndim > result.values.ndim:
        raise ValueError("a policy of probabilities over all actions has no best one to refine")
    if result.horizon is None and not isinstance(mdp, MDP):
        raise TypeError("only a finite horizon has a model for each time; pass one MDP")
    if result.horizon is None:
        first: Any = mdp
        course = Course(core(first), None, policy_in(result), False, 0)
        if result.values.shape != (first.num_states,) or first.batch_shape:
            raise ValueError("refine_policy takes one model, and the result of solving it")
    else:
        first, course = read_course(mdp, result, result.horizon)
    if result.risk:
        raise ValueError("refine_policy does not combine with risk")
    refuse_timing(first, "refine_policy")
    name, points = _longest_grid(first.actions, result)
    stride = first.actions.counts_around(name)[2]
    return _refined(course, result.values, result.discount, points, stride)


def _longest_grid(actions: Space, result: Result) -> tuple[str, Float[np.ndarray, "T N"]]:
    dataclasses.replace(actions, by_time={}).require_labels()
    axes = actions.at_time(0).axes
    grids = [name for name, labels in axes.items() if is_continuous(labels) and len(labels) > 2]
    if not grids:
        raise ValueError("refine_policy needs an action axis that is a Grid of 3 points or more")
    name, counts = max(grids, key=lambda name: len(axes[name])), actions.shape
    count = None if result.choices is None else result.choices.shape[-1]
    if count == len(axes[name]) and (counts.count(count) == 1 or _is_logit(actions, name, result)):
        raise ValueError(f"the choice of {name} is logit, so it has no best point to refine")
    return name, actions.by_time.get(name, np.asarray(axes[name])[None])


def _is_logit(actions: Space, name: str, result: Any) -> bool:
    """Whether each option's action lies at that option's place on an axis."""
    if is_traced(choices := result.choices):
        raise TypeError(f"another action axis is as long as {name}; give {name} more points")
    _, size, stride = actions.counts_around(name)
    return bool(np.all((choices < 0) | (choices // stride % size == np.arange(size))))


@compiled_for("stride")
def _refined(
    course: Course, values: Array, discount: Array, points: Float[Any, "T N"], stride: int
) -> Mixture:
    def at(time: Any) -> Mixture:
        mdp, policy = course.stage(time), course.decision(time)
        if not isinstance(policy, Mixture):
            policy = Mixture(policy[:, None], jnp.ones((len(policy), 1), mdp.dtype))
        later = take(values, time + 1) if course.timed else values
        grid = take(points, jnp.minimum(time, len(points) - 1)).astype(mdp.dtype)
        actions, size = policy.indices.astype(np.int32), len(grid)
        places = (actions // stride % size)[..., None] + _OFFSETS
        inside = (actions[..., None] >= 0) & (places >= 0) & (places < size)
        near = jnp.where(inside, actions[..., None] + stride * _OFFSETS, -1)
        q = q_values_at(mdp, later, discount.astype(mdp.dtype), near.reshape(len(near), -1), True)
        side, share = _towards_peak(take(grid, places.clip(0, size - 1)), q.reshape(near.shape))
        indices = jnp.stack([actions, actions + stride * side], -1)
        weights = policy.weights[..., None] * jnp.stack([1 - share, share], -1)
        return Mixture(*(x.reshape(len(x), -1) for x in (indices, weights)))

    return lax.map(jax.checkpoint(at), np.arange(course.horizon)) if course.timed else at(0)


def _towards_peak(
    x: Float[Array, "... 5"], q: Float[Array, "... 5"]
) -> tuple[Int[Array, "..."], Float[Array, "..."]]:
    """The side of the middle point on which the peak lies, and its share of the way to the next."""
    usable = jnp.isfinite(q)
    below, above = usable[..., 1], usable[..., 3]

    def window(y: Array) -> Array:
        one_sided = jnp.where(below[..., None], y[..., :3], y[..., 2:])
        return jnp.where((below & above)[..., None], y[..., 1:4], one_sided)

    fits = window(usable).all(-1)
    points = jnp.where(fits[..., None], window(x), np.arange(3, dtype=x.dtype))
    slopes = jnp.diff(window(jnp.where(usable, q, 0))) / jnp.diff(points)
    fall = slopes[..., 0] - slopes[..., 1]
    fits &= fall > 0
    # The parabola has these slopes halfway between the points, and a slope that is linear.
    first, second = ((points[..., i] + points[..., i + 1]) / 2 for i in (0, 1))
    shift = first + (second - first) * slopes[..., 0] / jnp.where(fits, fall, 1) - x[..., 2]
    side = (fits & jnp.where(shift > 0, above, below)) * jnp.where(shift > 0, 1, -1)
    step = jnp.where(side == 0, 1, jnp.where(shift > 0, x[..., 3], x[..., 1]) - x[..., 2])
    return side.astype(np.int32), jnp.where(side == 0, 0, jnp.minimum(abs(shift / step), 1))
