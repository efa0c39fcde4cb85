"""The default method: policy iteration that evaluates only as accurately as a policy deserves.

Policy iteration is Newton's method (Puterman and Brumelle 1979), and this is its inexact form
(Dembo, Eisenstat and Steihaug 1982).
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import fused_reduce, jitter, row_sum, unit_roundoff
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import when
from jaxdp._internal.scalars import Packed
from jaxdp.linear import System
from jaxdp.linear.ladder import Effort
from jaxdp.linear.sweeps import sweep
from jaxdp.operators import Backup, Operator
from jaxdp.operators.base import Values
from jaxdp.solvers.iteration import Method, State, Step

# With no more states, no path is long enough for extra backups to repay their compilation.
_SHORT = 1000
# Above this 1 - discount, so many sweeps do as well as a tridiagonal solve, in less time.
_FEW_SWEEPS, _LOW_DISCOUNT_GAP = 16, 0.1


class Memory(NamedTuple):
    policy: Array
    residual: Float[Array, ""]
    caution: Float[Array, ""]  # a factor on the forcing term, once it is below 1
    stalls: Int[Array, ""]  # changes of policy after which the residual did not halve
    effort: Effort | None  # None if every step is a direct solve


@dataclasses.dataclass(frozen=True)
class InexactPolicyIteration(Method):
    def start(self, operator: Operator) -> Backup:
        return operator.head_start()

    def init(self, operator: Operator, backup: Backup) -> Memory:
        system, zero = operator.linearise(backup).for_many_sweeps(), jnp.int32(0)
        effort = None if self.ladder.starts_direct(system) else self.ladder.begin(system)
        unknown = jnp.full_like(backup.policy, -1)
        residual, caution = (jnp.array(x, backup.best.dtype) for x in (jnp.inf, 4))
        return Memory(unknown, residual, caution, zero, effort)

    def step(self, operator: Operator, state: State) -> Step:
        backup, size = state.backup, state.bounds.residual
        previous, before, caution, stalls, effort = state.memory
        system = operator.linearise(backup).for_many_sweeps()
        target = _residual(operator, system, backup) / size
        # Probabilities count by how far they move.
        moved = jnp.minimum(abs(backup.policy - previous), 1).astype(size.dtype)
        moved = row_sum(moved.reshape(system.size, -1)) if operator.chooses else 0 * target
        changes, initial = fused_reduce((jnp.add, moved, 0), (jnp.add, target**2, 0))
        settled, slow = changes < 0.5, 2 * size > before
        # Inexact steps can cycle, so solve more exactly whenever the residual fails to fall.
        caution = jnp.where(size > 0.99 * before, caution / 4, caution)
        stalls += slow & ~settled

        if effort is None:
            values, work = self._exact_step(operator, state, system, target)
        else:
            share = forcing(changes, system.size) * jnp.minimum(caution, 1)
            reduction = jnp.maximum(share, 0.3 * state.reduction)
            sweeps = jnp.where(settled, 64, 8 * min(4, -(-operator.work // system.chain.work)))
            # A long run that left the residual much as it was has only shown that the policy is
            # the bottleneck, and a few sweeps between backups improve that sooner.
            wasted = (effort.last_run > 16.0 * system.work) & (4 * size > before) & ~settled
            effort = effort._replace(wait=jnp.where(wasted, 8 * effort.last_run, effort.wait))
            correction, work, effort = self.ladder.iterate(
                system, target, initial, reduction, sweeps, settled, effort
            )
            values = backup.values + size * correction

        if operator.chooses:
            # Where values are still flat, exact ties would send every state the same way, and a
            # reward the other way would be felt only one state further with each iteration.
            values += 16 * unit_roundoff(values.dtype) * size * jitter(values)
        most = 128 * system.chain.work // operator.work
        if operator.chooses and system.size > _SHORT and most > 4:
            # The value of a distant goal crosses an open grid one cell a backup, however well the
            # policies in between are evaluated. So add ever more while the residual stalls.
            count = jnp.clip(2 * (stalls - 6), 0, most) * (slow & ~settled)
            values = varying.fori_loop(0, count, lambda _, x: operator.backup(x).best, values)
            work += count * float(operator.work)
        if effort is not None:
            effort = effort.after(work + float(operator.work), size, system)
        return Step(values, Memory(backup.policy, size, caution, stalls, effort), work)

    def _exact_step(
        self, operator: Operator, state: State, system: System, target: Values
    ) -> tuple[Values, Array]:
        def exact() -> tuple[Values, Array]:
            of_policy, values, residual, best = _policy_system(operator, state)
            correction, work = self.ladder.factorise(of_policy, residual, jnp.array(jnp.inf))
            return _corrected(values, correction, best), work

        if not (operator.chooses and system.size > _SHORT):
            return exact()
        # At a low discount, a few sweeps are all that a policy deserves.
        count = _FEW_SWEEPS * (system.gap > _LOW_DISCOUNT_GAP)
        swept = state.backup.values + state.bounds.residual * sweep(system, target, target, count)
        return when(count == 0, exact, (swept, jnp.array(float(_FEW_SWEEPS * system.work))))

    def direct_is_due(self, state: State) -> Bool[Array, ""] | np.bool_:
        if (effort := state.memory.effort) is None:
            return np.False_
        return effort.direct_is_due(state.bounds.residual, state.reduction)

    def direct_step(self, operator: Operator, packed: Packed[State]) -> Step:
        state = packed.unpack()
        system, values, residual, best = _compiled_policy_system(operator, packed)
        correction, effort, work = self.ladder.climb(system, residual, state.memory.effort)
        memory = state.memory._replace(
            policy=state.backup.policy, residual=state.bounds.residual, effort=effort
        )
        return Step(_corrected(fetch(values), correction, fetch(best)), memory, work)


def _corrected(values: Values, correction: Values, best: Values) -> Values:
    """If a direct solve declines or fails, the plain backup stands in for it."""
    return xp.where(xp.isfinite(correction[0]), values + correction, best)


def _residual(operator: Operator, system: System, backup: Backup) -> Values:
    return system.centre(operator.centre(backup.best - backup.values))


def _policy_system(operator: Operator, state: State) -> tuple[System, Values, Values, Values]:
    backup = operator.for_direct_solve(state.backup, state.bounds, state.memory.policy)
    system = operator.linearise(backup).for_many_sweeps()
    return system, backup.values, _residual(operator, system, backup), state.backup.best


@compiled
def _compiled_policy_system(
    operator: Operator, packed: Packed[State]
) -> tuple[System, Values, Values, Values]:
    return _policy_system(operator, packed.unpack())


def forcing(changes: Float[Array, ""], size: int) -> Float[Array, ""]:
    """By what factor the evaluation should shrink the residual, where 0 means all the way.

    A change in a share f of the states tends to leave a residual about f times as large, and to
    be followed by a change in a share f². Until that is less than one state, more accuracy than
    f would be wasted.
    """
    return jnp.where(changes**2 < size, 0, jnp.minimum(0.1, changes * (0.5 / size)))
