"""Steps that have discounts or durations of their own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import fetch, is_traced, xp
from jaxdp.model.entries import Entries
from jaxdp.model.inputs import floats
from jaxdp.model.space import Space
from jaxdp.transitions import Transition


class Realised(NamedTuple):
    duration: Float[Array, ""]
    discount: Float[Array, ""]
    scale: Float[Array, ""]  # the reward, over its mean
    spread: Float[Array, ""]  # the mean discount of the reward, from the step's start


@pytree
class Timing:
    """A step's discount is `discounts` times the discount to the power of its duration.

    Pairs that are not in use have the discount 0 and the duration 1.
    """

    discounts: Float[Array, "S A"] | None = None
    durations: Float[Array, "S A"] | None = None  # their means
    by_successor: Entries | None = None
    # Whether durations are exponential, with the reward paid evenly over them.
    exponential: bool = static(default=False)

    def factors(self, discount: Any) -> Float[Array, "S A"]:
        """Each step's expected discount, but for durations that depend on the successor."""
        factors = 1.0 if self.discounts is None else self.discounts
        if self.durations is None:
            return factors * discount
        if self.by_successor is not None:
            return factors * jnp.ones_like(self.durations)
        return factors * self.decay(discount, self.durations)

    def means(self, mean: Callable[[Array], Array]) -> Timing:
        """Of a policy's chain. They serve the long run, and a discount must be folded in before."""
        return Timing(*jax.tree.map(mean, (self.discounts, self.durations)))

    def realised(
        self, state: Array, action: Array, successor: Array, chance: Array, discount: Array
    ) -> Realised:
        """One step, given a uniform number from [0, 1)."""
        one = jnp.ones((), chance.dtype)
        mean = duration = one if self.durations is None else self.durations[state, action]
        if self.by_successor is not None and self.durations is not None:
            own = self.by_successor.at(state * self.durations.shape[1] + action, successor)
            duration = jnp.where(own > 0, own, mean)
        own = one if self.discounts is None else self.discounts[state, action]
        if not self.exponential:
            return Realised(duration, own * discount**duration, one, one)
        duration = -mean * jnp.log1p(-chance)
        exponent = duration * jnp.log(discount)
        spread = jnp.where(exponent < 0, jnp.expm1(exponent) / exponent, 1)
        return Realised(duration, own * discount**duration, duration / mean, spread)

    def decay(self, discount: Any, durations: Array) -> Array:
        positive = discount > 0
        exponent = durations * jnp.log(jnp.where(positive, discount, 1))
        return positive * (1 / (1 - exponent) if self.exponential else jnp.exp(exponent))


def read_timing(
    discounts: Any, durations: Any, fields: dict[str, Any], states: Space, name: Callable[..., str]
) -> tuple[Timing | None, Bool[Any, ""]]:
    """For a model's cleaned fields. Also whether traced numbers break a rule."""
    if discounts is None and durations is None:
        return None, np.False_
    mask, terminal = fetch((fields["mask"], fields["terminal"]))
    used, dtype = mask if terminal is None else mask & ~terminal[:, None], fields["rewards"].dtype
    faults, by_successor, exponential = [], None, False
    if isinstance(durations, Timing):
        by_successor, exponential = durations.by_successor, durations.exponential
        durations = durations.durations
    elif durations is not None and np.shape(durations) == (*used.shape, len(used)):
        durations, by_successor = _by_successor(
            floats("durations", durations), fields["transition"]
        )

    def read(option: str, given: Any, rule: str, lowest: float, spare: float) -> Any:
        if given is None:
            return None
        table = fetch(floats(option, given, fields["rewards"])).astype(dtype)
        if option == "discounts" and table.shape in ((states.size,), states.shape):
            table = table.reshape(-1, 1)
        elif table.shape in (used.shape, (*states.shape, used.shape[1])):
            table = table.reshape(used.shape)
        else:
            other = (states.size,) if option == "discounts" else (*used.shape, len(used))
            raise ValueError(f"{option} must have shape {used.shape} or {other}, not {table.shape}")
        faults.append(broken := used & ~((table >= lowest) & (table < np.inf)))
        if not is_traced(broken) and broken.any():
            pair = np.unravel_index(broken.argmax(), broken.shape)
            raise ValueError(f"{option} must be finite and {rule}, unlike that of {name(*pair)}")
        return xp.where(used & ~broken, table, spare).astype(dtype)

    discounts = read("discounts", discounts, "at least 0", 0, 0)
    durations = read("durations", durations, "positive", float(np.finfo(dtype).tiny), 1)
    if not faults:
        return None, np.False_
    invalid = xp.any(xp.stack(faults))
    return Timing(discounts, durations, by_successor, exponential), invalid


def _by_successor(table: Float[Any, "S A S"], transition: Transition) -> tuple[Any, Entries]:
    """The means, with NaN for a pair that has a bad duration."""
    if (probabilities := transition.as_array()) is None:
        raise ValueError("durations [S, A, S'] need MDP.from_dense; give their means as [S, A]")
    probabilities, table = fetch(probabilities), table.astype(probabilities.dtype)
    sound, mass = (table > 0) & (table < np.inf), probabilities.sum(-1)
    table = xp.where(sound, table, 1)
    mass_or_one = xp.where(mass > 0, mass, 1)
    means = xp.where(mass > 0, (probabilities * table).sum(-1) / mass_or_one, 1)
    broken = xp.any(~sound & (probabilities > 0), -1)
    return xp.where(broken, np.nan, means), Entries(table.reshape(-1, len(table)))
