"""The log-sum-exp operator of logit choice (Rust 1987), whose linearisation is Newton's method."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdp._internal.arrays import pytree, unit_roundoff
from jaxdp.operators.base import Backup, Values
from jaxdp.operators.discounted import Discounted, Scalar
from jaxdp.operators.q_values import soft_maximise, zero_terminal
from jaxdp.transitions.base import follow


@pytree
class Soft(Discounted):
    temperature: Float[Any, "*#batch"]

    numbers: ClassVar[tuple[str, ...]] = "discount", "temperature"
    of_q_values: ClassVar[bool] = True

    def backup(self, values: Values) -> Backup:
        best, log_policy = self._maximise(values)
        return Backup(values, best, jnp.exp(log_policy))

    def decision(self, backup: Backup) -> dict[str, Array]:
        return self.decision_at(backup.values, None)

    def decision_at(self, values: Values, choices: Array | None) -> dict[str, Array]:
        """The decision at some values, given any choices that a result holds."""
        log_policy = self._maximise(values)[1]
        return {"policy": jnp.exp(log_policy), "log_policy": log_policy}

    def earnings(self, backup: Backup) -> Values:
        """With 1 - p in place of -log p, which would take as long as the backup."""
        paid = self.mdp.rewards + self._noise * (1 - backup.policy)
        return zero_terminal(self.mdp.terminal, follow(paid, backup.policy)[:, 0])

    @property
    def num_options(self) -> int:
        return self.mdp.num_actions

    @property
    def decision_size(self) -> int:
        return 2 * self.mdp.num_actions

    def flaws(self) -> tuple[Any, Any]:
        model, discount = super().flaws()
        return model, discount | ~((self.temperature > 0) & (self.temperature < jnp.inf))

    def slack(self, before: Scalar, after: Scalar) -> Scalar:
        actions = self.num_options
        entropy = self._noise * (1 + math.log(actions))
        summing = (actions + 4) * unit_roundoff(self.mdp.dtype) * self._noise
        return super().slack(before, after + entropy) + summing

    def scale(self, size: Scalar) -> Scalar:
        return jnp.maximum(super().scale(size), self._noise)

    @property
    def _noise(self) -> Scalar:
        """The temperature, which does nothing where there is no choice."""
        return jnp.asarray(self.temperature * self.chooses, self.mdp.dtype)

    def _maximise(self, values: Values) -> tuple[Values, Float[Array, "S A"]]:
        temperature = jnp.asarray(self.temperature, self.mdp.dtype)
        return soft_maximise(self.mdp, values, self.factor, temperature)
