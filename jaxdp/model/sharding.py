"""One model on many devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdp._internal.arrays import pytree, static, take
from jaxdp._internal.backends import fetch
from jaxdp._internal.devices import assembled, in_a_line
from jaxdp.model.folding import refuse_timing
from jaxdp.model.mdp import MDP
from jaxdp.model.rounding import Rounding
from jaxdp.model.space import Space
from jaxdp.transitions.split import Split


@pytree
class Sharded:
    """A model whose states are split over devices, for the solvers. `shard` makes one."""

    transition: Split
    rewards: Any
    mask: Any
    terminal: Any
    termination: Any
    rounding: Rounding  # of each device's block
    states: Space = static()
    actions: Space = static()

    @property
    def num_states(self) -> int:
        return self.states.size

    @property
    def num_actions(self) -> int:
        return self.actions.size

    def padded(self) -> MDP:
        """An ordinary model, with the spare states that make the blocks equal."""
        can_end = self.terminal is not None or self.termination is not None
        rounding = Rounding(*(x.max() for x in self.rounding))
        tables = self.rewards, self.mask, self.terminal, rounding, can_end, self.termination
        states = Space.of({"state": len(self.rewards)}, "state")
        return MDP(self.transition, *tables, states=states, actions=self.actions)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a sharded model has no {name}, and only the solvers take it; use the whole model here"
        )

    def __repr__(self) -> str:
        sizes = f"{self.num_states:,} states, {self.num_actions:,} actions"
        return f"Sharded({sizes}, on {self.transition.mesh.size} devices)"


def shard(mdp: MDP, mesh: Mesh | None = None) -> Sharded:
    """The same model, with its states split evenly over the devices of a mesh.

    By default that is the mesh of `jax.set_mesh`, or else all devices of all processes.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("cards",))
        >>> jaxdp.shard(envs.forest_management(), mesh).num_states
        3
    """
    if not isinstance(mdp, MDP) or mdp.batch_shape:
        raise TypeError("shard takes one whole MDP; for a batch, use sweep")
    refuse_timing(mdp, "shard")
    if mesh is None:
        unset = jax.sharding.get_abstract_mesh().empty
        mesh = in_a_line(jax.devices()) if unset else jax.sharding.get_mesh()
    whole, size = jax.tree.map(fetch, mdp.stored()), -(-mdp.num_states // mesh.size)
    states = np.arange(mesh.size * size).clip(max=mdp.num_states - 1).reshape(-1, size)

    def block(number: int) -> MDP:
        tables = whole.rewards, whole.mask, whole.terminal, whole.termination
        rewards, mask, terminal, ending = jax.tree.map(lambda x: take(x, states[number]), tables)
        transition = whole.transition.block(states, number)
        return MDP(transition, rewards, mask, terminal, whole.rounding, whole.can_end, ending)

    return of_blocks(block, mesh, mdp.states, mdp.actions)


def of_blocks(block: Callable[[int], MDP], mesh: Mesh, states: Space, actions: Space) -> Sharded:
    def part(number: int) -> tuple:
        own = block(number)
        stacked = jax.tree.map(lambda x: fetch(x)[None], (own.transition, own.rounding))
        return *stacked, own.rewards, own.mask, own.terminal, own.termination

    blocks, rounding, *tables = assembled(part, mesh := in_a_line(mesh.devices))
    return Sharded(Split(blocks, mesh, states.size), *tables, rounding, states, actions)  # type: ignore[call-arg]
