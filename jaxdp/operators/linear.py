"""A linear system as an operator, so that the one loop does its iterative refinement."""

import dataclasses

import jax.numpy as jnp

from jaxdp._internal.arrays import pytree, unit_roundoff
from jaxdp.linear import System
from jaxdp.operators.base import Backup, Bounds, Operator, Values


@pytree
class Linear(Operator):
    """x = target + system.carry(x). Its bound is in the system's norm, and leaves rounding out."""

    system: System
    target: Values

    @property
    def work(self) -> int:
        return self.system.chain.work

    @property
    def chooses(self) -> bool:
        return False

    def for_many_backups(self) -> Linear:
        return dataclasses.replace(self, system=self.system.for_many_sweeps())

    def backup(self, values: Values) -> Backup:
        return Backup(values, self.target + self.system.carry(values), jnp.zeros(0))

    def from_zero(self) -> Backup:
        system, zeros = self.system, jnp.zeros_like(self.target)
        if system.centred and system.transposed:
            # The total is known, and centred corrections keep it. So it is summed as a tree: in
            # order, many equal terms would all round one way.
            return self.backup(zeros + self.target.sum() / system.size / system.gap)
        return Backup(zeros, self.target, jnp.zeros(0))

    def linearise(self, backup: Backup) -> System:
        return self.system

    def certify(self, backup: Backup) -> Bounds:
        system, change = self.system, backup.best - backup.values
        # The constant that centring left out of the values.
        level = system.centred and not system.transposed
        shift = system.discount * change[0] / system.gap if level else jnp.zeros_like(system.gap)
        vectors = system.centre(change), backup.best + shift, backup.values, self.target
        residual, size, held, given = system.norms(*vectors)
        noise = (system.row_error + 8 * unit_roundoff(size.dtype)) * (held + given)
        error = jnp.where(residual <= noise, 0, residual / system.gap)
        return Bounds(shift, error, size, 0 * size, residual, noise, noise, jnp.bool_(False))
