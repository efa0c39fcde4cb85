"""The best average reward within each end component."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp.model import MDP
from jaxdp.operators import Average
from jaxdp.solvers import driver
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.result import Status
from jaxdp.solvers.settings import AS_EXACT_AS_POSSIBLE
from jaxdp.solvers.undiscounted.graph import Actions, Components


class Gains(NamedTuple):
    gain: Float[Any, " S"]
    policy: Actions
    error: Float[Any, ""]
    status: Int[Any, ""]  # CONVERGED, unless the solve was refused or cut short
    iterations: Int[Any, ""]


def component_gains(mdp: MDP, components: Components, limit: Any, plan: Plan) -> Gains:
    """The best that staying in each end component earns a step, as exactly as rounding allows."""
    outside, internal = ~components.members, components.internal
    arrays = xp.where(internal, fetch(mdp.rewards), 0), internal | outside[:, None], outside
    confined = MDP(mdp.transition, *to_device(arrays), mdp.rounding, can_end=True)
    operator = Average(confined, np.float64(1), to_device(components.roots))
    plan = plan.auxiliary()
    first = driver.begin(operator, AS_EXACT_AS_POSSIBLE._replace(max_iterations=limit), plan.method)
    last = driver.iterate(operator, first, plan).unpack()
    values, best, policy = fetch(last.backup)
    status = xp.where(last.status == Status.PRECISION_LIMIT.value, 0, last.status)
    gain = take(best - values, components.roots)
    return Gains(gain, policy, last.bounds.error, status, last.iterations)
