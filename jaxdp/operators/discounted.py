"""What the operators of a discounted model share: their linear system and their bound."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxdp._internal.arrays import extremes, pytree, unit_roundoff
from jaxdp._internal.backends import fetch, xp
from jaxdp.linear import System
from jaxdp.model import MDP
from jaxdp.operators.base import Backup, Bounds, Operator, Values
from jaxdp.operators.q_values import finite_q_values, zero_terminal
from jaxdp.transitions import Transition
from jaxdp.transitions.base import follow
lazy from jaxdp.operators import hard, search

type Scalar = Float[Any, ""]


@pytree
class Discounted(Operator):
    """A subclass gives `backup`, with actions [S] or their probabilities [S, A] as the policy.

    The bound holds for any backup that is monotone, and that turns a constant c added to the
    values into discount · c.
    """

    mdp: MDP
    discount: Float[Any, "*#batch"]  # as precise as the caller gave it

    numbers: ClassVar[tuple[str, ...]] = ("discount",)
    # Whether the backup depends on the values only through the Q-values, as `with_bonus` needs.
    of_q_values: ClassVar[bool] = False

    @property
    def factor(self) -> Scalar:
        """The discount in the model's dtype."""
        return xp.asarray(self.discount, self.mdp.dtype)

    @property
    def gap(self) -> Scalar:
        return xp.asarray(1 - self.discount, self.mdp.dtype)

    @property
    def discount_error(self) -> Scalar:
        """How far the caller's own rounding to float32 may have moved the discount."""
        dtype = jnp.result_type(self.discount)
        error = 0.0 if dtype == np.float64 else unit_roundoff(dtype) / 2
        return jnp.where(self.discount < 1, error, 0).astype(self.mdp.dtype)

    @property
    def work(self) -> int:
        return search.work(self.mdp.search) if self.mdp.search else self.mdp.transition.work

    @property
    def chooses(self) -> bool:
        return self.mdp.num_actions > 1

    @property
    def can_end(self) -> bool:
        return self.mdp.can_end

    @property
    def decision_size(self) -> int:
        """How many numbers a result holds about what to do in one state."""
        return 1

    def flaws(self) -> tuple[Any, Any]:
        return xp.isnan(fetch(self.mdp.rounding.rows)), ~(
            (self.discount >= 0) & (self.discount <= 1)
        )

    def with_model(self, **changes: Any) -> Self:
        return dataclasses.replace(self, mdp=dataclasses.replace(self.mdp, **changes))

    def for_many_backups(self) -> Self:
        return self.with_model(transition=self.mdp.transition.for_many_sweeps())

    def from_zero(self) -> Backup:
        return self.backup(jnp.zeros(self.mdp.num_states, self.mdp.dtype))

    def start_from(self, values: Values) -> Backup:
        # Where rewards are computed, a look at them all would take as long as the backup.
        return self.backup(self.centre(values)) if self.mdp.search else super().start_from(values)

    def centre(self, values: Values) -> Values:
        return zero_terminal(self.mdp.terminal, values) if self.can_end else values - values[0]

    def chain_of(self, backup: Backup) -> Transition:
        chain, policy = self.mdp.transition, backup.policy
        if self.mdp.num_actions == 1:
            return chain
        return chain.restrict(policy) if policy.ndim == 1 else chain.mix(policy)

    def linearise(self, backup: Backup) -> System:
        return self.system_of(self.chain_of(backup).at(backup.values))

    def following(self, backup: Backup) -> Discounted:
        """The operator that holds a backup's choice fixed, and leaves nature its own."""
        mdp, chain = self.mdp, self.chain_of(backup)
        expected = chain.expect(zero_terminal(mdp.terminal, backup.values))
        paid = zero_terminal(mdp.terminal, backup.best[:, None] - self.factor * expected)
        everywhere = jnp.ones(paid.shape, bool)
        return self.without_choice(
            MDP(chain, paid, everywhere, mdp.terminal, mdp.rounding, mdp.can_end)
        )

    def without_choice(self, mdp: MDP) -> Discounted:
        return hard.Hard(mdp, self.discount)

    def carried(self, error: Scalar, values: Values, before: Scalar, after: Scalar) -> Scalar:
        """A backup's error, from that of its values and the largest |value| before and after."""
        return error * self.factor + self.slack(before, after) + self.discount_error * before

    def system_of(self, chain: Transition) -> System:
        numbers = self.factor, self.gap, self.mdp.rounding.rows
        return System(chain, *numbers, self.mdp.terminal, centred=not self.can_end)

    def slack(self, before: Scalar, after: Scalar) -> Scalar:
        """The most that rounding adds to a backup, given the largest |value| before and after."""
        return self.mdp.rounding.slack(before, after)

    def scale(self, size: Scalar) -> Scalar:
        """The largest |value|, or the size of terms that cancelled to give it, if that is more."""
        return jnp.maximum(size, self.mdp.rounding.cancelled)

    def certify(self, backup: Backup) -> Bounds:
        """With d = Tv - v, v* - Tv lies in γ / (1 - γ) · [min d, max d] (MacQueen 1966).

        That needs rows that sum to 1, so ending counts as a move to a state whose d is 0.
        """
        factor, gap, unit = self.factor, self.gap, unit_roundoff(self.mdp.dtype)
        horizon = 1 / gap
        changes = backup.best - backup.values
        own = backup.best if self.can_end else backup.best + factor * horizon * changes
        low, high, worst, best, least, _ = extremes(changes, backup.best, self.scales(backup, own))
        change, after = jnp.maximum(-low, high), jnp.maximum(-worst, best)
        if self.can_end:
            residual, shift = change, jnp.zeros_like(change)
        else:
            residual, shift = (high - low) / 2, factor * horizon * (low + high) / 2
        slack = self.slack(after + change, after)

        size = jnp.maximum(abs(worst + shift), abs(best + shift))
        error = (factor * residual + slack) * horizon + 8 * unit * (abs(shift) + after)
        if jnp.result_type(self.discount) != np.float64:
            error += self.discount_error / (gap - self.discount_error) * (size + error)
        # Without a discount one backup proves nothing, and if play can't end nothing ever will.
        error = jnp.where((gap > 0) & ~jnp.isnan(error), error * (1 + 8 * unit), jnp.inf)
        noise = jnp.where((gap > 0) | self.can_end, jnp.minimum(4 * unit * after, slack), jnp.inf)
        return Bounds(shift, error, size, self.scale(size), residual, slack, noise, gap == 0, least)

    def scales(self, backup: Backup, values: Values) -> Values:
        """For each state that earns something, a size that its value or a successor's attains."""
        if self.mdp.search and self.mdp.search.mode == "bisect":
            return abs(values) + jnp.inf  # a bisection only gives the next solve its start
        earned = abs(self.earnings(backup))
        return jnp.where(earned > 0, jnp.fmax(abs(values), earned / 2), jnp.inf)

    def earnings(self, backup: Backup) -> Values:
        if backup.policy.ndim == 1:
            return self.mdp.paid(backup.policy)[0]
        return follow(self.mdp.rewards, backup.policy)[:, 0]

    def with_bonus(self, values: Values, bonus: Scalar) -> Self:
        """The same operator with rewards Q - v + bonus, whose fixed point bounds v* - v."""
        mdp = self.mdp
        advantages = finite_q_values(mdp, values, self.factor) - values[:, None]
        # The rounding of a large penalty is relative to its own size.
        advantages *= 1 - 2 * (mdp.rounding.rewards + jnp.finfo(mdp.dtype).eps)
        rewards = zero_terminal(mdp.terminal, jnp.where(mdp.mask, advantages + bonus, 0))
        zero = jnp.zeros_like(bonus)
        exact = mdp.rounding._replace(rewards=zero, cancelled=zero)
        return self.with_model(rewards=rewards, rounding=exact)
