"""A model with so many actions that it computes its rewards where they are needed."""

import dataclasses
import math
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import numpy_or_jit
from jaxdp._internal.derivatives import with_derivative
from jaxdp._internal.memory import require_memory
from jaxdp.model.mdp import MDP
from jaxdp.transitions.base import every_state
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.program import Program
from jaxdp.transitions.staged import Staged

# Where there are too many pairs to check all, a spread of states with this many is checked.
_SPREAD_PAIRS = 2**22


class Search(NamedTuple):
    """The best place along an axis of the actions may never fall along one of the states."""

    states: tuple[int, int, int]  # how many lie before that axis, along it and after it
    actions: tuple[int, int, int]
    # Whether a bound may rest on that. If not, bisection only gives a solve its start.
    trusted: bool
    # How a backup goes: through all actions, by bisection, or so and then through all if a spread
    # of states shows a better action.
    mode: Literal["full", "bisect", "checked"] = "full"

    @property
    def pairs(self) -> int:
        return math.prod(self.states + self.actions)

    def spread(self) -> Int[np.ndarray, " N"]:
        """States in no pattern of a model's, with the first and the last."""
        size, count = math.prod(self.states), max(16, _SPREAD_PAIRS // math.prod(self.actions))
        drawn = np.random.default_rng(0).choice(size, min(size, count), replace=False)
        return np.union1d(drawn, [0, size - 1]).astype(np.int32)


@pytree
class Computed(MDP):
    """`rewards` and `mask` are made anew at each use."""

    rewards: ClassVar[Any]  # type: ignore[misc]
    mask: ClassVar[Any]  # type: ignore[misc]

    transition: Staged
    # Maps a state and an action to the mean reward: -inf if forbidden, and NaN if unsound.
    payoff: Program = None  # type: ignore[assignment]
    search: Search = static(default=None)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        if name not in ("rewards", "mask"):
            raise AttributeError(name)
        return getattr(self.stored(), name)

    def __repr__(self) -> str:
        return super().__repr__()

    def bare(self) -> Computed:
        dropped: Any = dict.fromkeys(("start", "outcomes", "states", "actions"))
        return dataclasses.replace(self, **dropped)

    def with_search(self, **changes: Any) -> Computed:
        return dataclasses.replace(self, search=self.search._replace(**changes))

    def stored(self) -> MDP:
        require_memory(
            24 * self.search.pairs * math.prod(self.batch_shape),
            f"a table of {self.num_states:,} states and {self.num_actions:,} actions",
            "use fewer points, or a call that needs none, as solve does below discount 1",
            on_device=True,
        )
        rewards, mask, sound = _table(self.bare())
        fields: Any = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["payoff"], fields["search"]
        rounding = self.rounding._replace(rows=jnp.where(sound, self.rounding.rows, np.nan))
        return MDP(**fields | {"rewards": rewards, "mask": mask, "rounding": rounding})

    def paid(
        self, actions: Int[Array, "S ..."]
    ) -> tuple[Float[Array, "S ..."], Bool[Array, "S ..."]]:
        return _paid(self.payoff, self.terminal, actions)


@numpy_or_jit
def _paid(
    payoff: Program, terminal: Bool[Array, " S"] | None, actions: Int[Array, "S ..."]
) -> tuple[Array, Array]:
    states = every_state(actions)
    if terminal is not None:
        # Even a NaN that is discarded would spoil a gradient, so a live state stands in.
        states = jnp.where(terminal, jnp.argmin(terminal).astype(np.int32), states)
    payoffs = jnp.vectorize(payoff)(states, jnp.asarray(actions)[states].T)
    rewards, allowed = _cleaned(payoffs, terminal)
    return rewards.T, allowed.T


@numpy_or_jit
def _table(mdp: Computed) -> tuple[Float[Array, "*batch S A"], Array, Bool[Array, "*batch"]]:
    if mdp.batch_shape:
        return jax.vmap(_table)(mdp)
    actions = lax.iota(np.int32, mdp.num_actions)

    def table(payoff: Program, pick: Any) -> Float[Array, "S A"]:
        def row(state: Int[Array, ""]) -> Float[Array, " A"]:
            return jax.vmap(payoff)(*pick(state))

        return map_blocks(row, lax.iota(np.int32, mdp.num_states), mdp.num_actions)

    fixed = table(lax.stop_gradient(mdp.payoff), lambda s: (s + 0 * actions, actions))
    rewards, mask = _cleaned(fixed, None if mdp.terminal is None else mdp.terminal[:, None])
    # As in `paid`. Without a derivative, XLA drops this second pass.
    used = jnp.isfinite(fixed) & (True if mdp.terminal is None else ~mdp.terminal[:, None])
    spare = jnp.divmod(jnp.argmax(used).astype(np.int32), mdp.num_actions)
    moving = table(
        mdp.payoff,
        lambda s: [jnp.where(used[s], *x) for x in zip((s, actions), spare, strict=True)],
    )
    rewards = with_derivative(rewards, jnp.where(used, moving, 0))
    return rewards, mask, jnp.isfinite(rewards).all() & mask.any(1).all()


def _cleaned(payoffs: Array, terminal: Bool[Array, "..."] | None) -> tuple[Array, Array]:
    """Rewards and a mask, as a stored model holds them."""
    allowed, ended = payoffs != -np.inf, np.False_ if terminal is None else terminal
    return jnp.where(allowed & ~ended, payoffs, 0), allowed | ended
