"""Back up the likeliest actions alone, and rule the others out unseen.

One product at reference values u bounds every later one: P v ≤ P u + max(v - u). Where the chain
mixes fast, v - u is nearly constant and few actions survive that test, which is a form of action
elimination (MacQueen 1967).
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import extremes, first_true, pytree, row_max, take
from jaxdp._internal.batching import together_if_shared
from jaxdp._internal.control import loop, when
from jaxdp.model import MDP
from jaxdp.operators.base import RELATIVE_TARGET, Backup, Values
from jaxdp.operators.discounted import Discounted
from jaxdp.operators.q_values import score
from jaxdp.transitions import Transition

# Gaps looked at to find the one that admits enough rivals.
_SAMPLE = 2048


def pays(mdp: MDP) -> bool:
    """Whether reading the transitions costs far more than choosing among their rows."""
    width = mdp.transition.row_work() or 0
    wide = width >= max(16, mdp.num_actions) and width * mdp.rewards.size >= 10**6
    enough = (wide and mdp.num_actions >= 4) or (width >= 256 and mdp.num_actions >= 2)
    return enough and not mdp.can_end


@pytree
class Shortlist:
    """Each state's leading action, and then the closest rivals in any state."""

    states: Int[Array, " N"]
    actions: Int[Array, " N"]
    rows: Transition
    rewards: Float[Array, " N"]  # -inf if forbidden
    factor: Float[Array, ""]
    cutoff: Float[Array, ""]  # about how far the others trail
    at_reference: Backup
    ceilings: Values  # there, the highest Q-value that is not listed

    @classmethod
    def of(cls, mdp: MDP, reference: Values, factor: ArrayLike, ranking: ArrayLike) -> Shortlist:
        """For the discount `factor`, with the actions ranked at the discount `ranking`."""
        num_states, num_actions = mdp.transition.shape
        expected = mdp.transition.expect(reference)
        q = score(mdp, ranking, expected)
        top, leaders = row_max(q)
        leading = jnp.arange(num_actions) == leaders[:, None]
        gaps = jnp.where(leading, jnp.inf, top[:, None] - q).ravel()
        # Expectations over few successors move far, and many actions lie close together.
        share = np.clip(num_actions / 3 / (mdp.transition.row_work() or 1) ** 0.5, 1 / 4, 1)
        cutoff = _quantile(gaps, 0.85 * share / num_actions)
        rivals, _ = first_true((gaps <= cutoff) & (gaps < jnp.inf), int(share * num_states))
        rival_states, rival_actions = jnp.divmod(rivals, num_actions)
        states = jnp.concatenate([jnp.arange(num_states, dtype=jnp.int32), rival_states])
        actions = jnp.concatenate([leaders, rival_actions])

        q = score(mdp, factor, expected)
        listed = leading.at[rival_states, rival_actions].set(True)
        return cls(
            states,
            actions,
            mdp.transition.select_rows(actions, states),
            jnp.where(mdp.mask, mdp.rewards, -jnp.inf)[states, actions],
            jnp.asarray(factor),
            cutoff,
            Backup(reference, *row_max(q)),
            row_max(jnp.where(listed, -jnp.inf, q))[0],
        )

    def backup(self, values: Values) -> Backup:
        size = len(values)
        q, rivals = self.rewards + self.factor * self.rows.expect(values)[:, 0], self.states[size:]
        best = q[:size].at[rivals].max(q[size:])
        candidates = jnp.where(q == take(best, self.states), self.actions, np.iinfo(np.int32).max)
        return Backup(values, best, candidates[:size].at[rivals].min(candidates[size:]))

    def near(self, values: Values, cutoffs: float) -> Bool[Array, ""]:
        """Whether values have kept the shape of the reference, to within so many cutoffs."""
        low, high = extremes(values - self.at_reference.values)
        return high - low <= cutoffs * self.cutoff

    def covers(self, mdp: MDP, backup: Backup) -> Bool[Array, ""]:
        """Whether one of its backups is sure to be that of all actions."""
        reference = self.at_reference.values
        _, rise, *ends = extremes(backup.values - reference, reference, backup.values, backup.best)
        before, now, after = (jnp.maximum(-ends[i], ends[i + 1]) for i in (0, 2, 4))
        margin = self.factor * rise + 2 * mdp.rounding.slack(before + now, after)
        return jnp.all(self.ceilings + margin < backup.best)


def head_start(operator: Discounted) -> Backup:
    """Iterate on a shortlist while that is fast, and read the rest only if it may matter."""
    return together_if_shared(_iterate, lambda operator: operator.mdp)(operator)


def _iterate(operator: Discounted) -> Backup:
    # Ranked without regard to the discount, the rows serve a whole batch in one product.
    reference = operator.centre(operator.from_zero().best)
    listed = Shortlist.of(operator.mdp, reference, operator.factor, 1)

    def step(state: tuple) -> tuple:
        earlier, residual, _ = state
        latest = listed.backup(operator.centre(earlier.best))
        bounds = operator.certify(latest)
        promising = (1.5 * bounds.residual < residual) & listed.near(latest.values, 16)
        return latest, bounds.residual, promising & (bounds.error > RELATIVE_TARGET * bounds.size)

    first = listed.at_reference, jnp.array(jnp.inf, reference.dtype), jnp.bool_(True)
    last = loop(lambda state: state[2], step, first)[0]
    unproven = ~listed.covers(operator.mdp, last)
    return when(unproven, lambda: operator.backup(operator.centre(last.best)), last)


def for_many_backups(operator: Discounted, values: Values) -> Callable[[Values], Backup]:
    """A quicker `operator.backup`, for a long run of them that starts from some values."""
    mdp, factor = operator.mdp, operator.factor
    # Values take their shape sooner, the more successors each backup averages over.
    warm_up = 1 if (mdp.transition.row_work() or 0) >= 256 else 4
    reference = varying.fori_loop(0, warm_up, lambda _, x: operator.backup(x).best, values)
    listed = Shortlist.of(mdp, reference, factor, factor)

    def quick(values: Values) -> Backup:
        near = listed.near(values, 4)
        found = when(near, lambda: listed.backup(values), listed.at_reference)
        return when(~(near & listed.covers(mdp, found)), lambda: operator.backup(values), found)

    return quick


def _quantile(gaps: Float[Array, " N"], share: float) -> Float[Array, ""]:
    """A gap that about this share of all do not exceed."""
    sample = gaps[np.random.default_rng(0).integers(len(gaps), size=_SAMPLE, dtype=np.int32)]
    # Only float32 has a fast top-k. The choice needs no precision, and logarithms keep the range.
    _, closest = lax.top_k(-jnp.log(sample).astype(jnp.float32), max(1, int(share * _SAMPLE)))
    return sample[closest].max()
