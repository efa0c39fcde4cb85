"""Strategy iteration (Hoffman and Karp 1966): improve the policy, and let nature reply in full.

Newton's method on both choices at once can cycle. Here each reply is a solve of its own, only as
accurate as the policy deserves (Ho, Petrik and Wiesemann 2021).
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdp._internal.scalars import pack
from jaxdp.operators import Backup, Operator
from jaxdp.solvers import driver, iteration
from jaxdp.solvers.inexact import InexactPolicyIteration, forcing
from jaxdp.solvers.iteration import Method, State, Step, Stopping

# For one policy. The next iteration goes on from what they found.
_MAX_ROUNDS = 1000


class Memory(NamedTuple):
    policy: Array
    residual: Float[Array, ""]
    caution: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class StrategyIteration(Method):
    def start(self, operator: Operator) -> Backup:
        return operator.head_start()

    def init(self, operator: Operator, backup: Backup) -> Memory:
        residual, caution = (jnp.array(x, backup.best.dtype) for x in (jnp.inf, 1))
        return Memory(jnp.full_like(backup.policy, -1), residual, caution)

    def step(self, operator: Any, state: State) -> Step:
        (previous, before, caution), backup = state.memory, state.backup
        size, zero = state.bounds.residual, jnp.zeros_like(caution)
        changes = jnp.minimum(abs(backup.policy - previous), 1).astype(size.dtype).sum()
        # Inexact replies can cycle, and at discount 1 they can lead to a policy that never ends.
        caution = jnp.where(size > 0.99 * before, caution / 4, caution) * ~state.bounds.undiscounted
        reduction = jnp.maximum(caution * forcing(changes, len(backup.best)), 0.3 * state.reduction)

        reply, method = operator.following(backup), InexactPolicyIteration(self.ladder)
        limit, refusal = jnp.int32(_MAX_ROUNDS), jnp.int32(0)
        stopping = Stopping(zero, zero, size * jnp.minimum(reduction, 0.5), limit, refusal)
        first = Backup(backup.values, backup.best, jnp.zeros(len(backup.best), jnp.int32))
        begun = pack(iteration.begin(reply, first, stopping, method))
        last = driver.iterate(reply, begun, driver.Plan(method)).unpack()
        return Step(last.backup.best, Memory(backup.policy, size, caution), last.work)
