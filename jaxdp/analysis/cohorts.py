"""Where a cohort is at each time."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import transpose
from jaxdp._internal.compilation import compiled_for
from jaxdp._internal.memory import require_memory
from jaxdp.analysis.visits import LOOSE_TARGET, widest_chain
from jaxdp.model import MDP
from jaxdp.model.policy import PolicyLike, start_distribution
from jaxdp.operators.q_values import zero_terminal
from jaxdp.solvers import SolveError, Status
from jaxdp.solvers.course import Course, naming_faults, natural_horizon, read_course
from jaxdp.solvers.guard import first_that_holds, guarded
from jaxdp.solvers.schedule import Stages


def distribution(
    mdp: Stages,
    policy: PolicyLike,
    start: ArrayLike | Mapping[str, Any] | None = None,
    *,
    horizon: int | None = None,
) -> Float[Array, "T+1 S"]:
    """The chance of being in each state at each time from 0 to T.

    A terminal state holds those who have just reached it, and they count nowhere after that.

    Args:
        mdp: as in `solve_finite`.
        start: as in `simulate`.
        horizon: T, which a list of stages or a policy for each time gives by itself.

    Examples:
        >>> always_wait = [0, 0, 0]
        >>> print(jaxdp.distribution(envs.forest_management(), always_wait, 0, horizon=2).round(2))
        [[1.   0.   0.  ]
         [0.1  0.9  0.  ]
         [0.1  0.09 0.81]]
    """
    known = natural_horizon(mdp, policy)
    if horizon is None and known is None:
        raise TypeError("this policy is the same at every time, so give a horizon")
    first, course = read_course(mdp, policy, horizon if known is None else known)  # type: ignore[arg-type]
    if (steps := course.horizon if horizon is None else horizon) not in range(course.horizon + 1):
        raise ValueError(f"horizon must be from 0 to the {course.horizon} stages, not {horizon}")
    if steps > (most := int(LOOSE_TARGET / jnp.finfo(jnp.result_type(float)).eps)):
        raise SolveError(
            f"rounding could spoil a distribution after {most:,} steps; unset JAX_ENABLE_X64",
            Status.PRECISION_LIMIT,
        )
    require_memory(
        16 * (steps + 1) * first.num_states,
        f"{steps:,} distributions",
        "take fewer steps at once",
        on_device=True,
    )
    with naming_faults(first, course):
        return guarded(*_advance(course, start_distribution(first, start), steps))


@compiled_for("steps")
def _advance(
    course: Course, start: Float[Array, " S"], steps: int
) -> tuple[Float[Array, "T+1 S"], Int[Array, ""]]:
    def chain_at(time: Any) -> MDP:
        return widest_chain(course.stage(time), course.decision(time))

    same = None if course.varies else chain_at(0)
    moves = same and same.transition.for_many_sweeps()

    def step(shares: Float[Array, " S"], time: Int[Array, ""]) -> tuple[Array, tuple[Array, Array]]:
        chain = same or chain_at(time)
        playing = zero_terminal(chain.terminal, shares)[:, None]
        following = transpose((moves or chain.transition).expect, shares)(playing)
        return following, (following, jnp.isnan(chain.rounding.rows))

    start = start.astype(float)
    later, invalid = (
        varying.scan(step, start, jnp.arange(steps))[1] if steps else (start[:0], False)
    )
    shares = jnp.append(start, later).reshape(steps + 1, -1).astype(course.stage(0).dtype)
    invalid = jnp.any(invalid) | jnp.isnan(start).any()
    return shares, first_that_holds((invalid, Status.INVALID_MODEL))
