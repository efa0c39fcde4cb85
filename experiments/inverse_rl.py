"""Maximum-entropy inverse reinforcement learning: fit a network's reward to demonstrations.

    python experiments/inverse_rl.py

An expert crosses a gridworld and dislikes a marsh that the map does not show. A small network
turns each cell's position into a reward, and is trained on the likelihood of the expert's actions
under the soft optimal policy (Ziebart, Bagnell and Dey, 2010), through the solve.
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from matplotlib.figure import Figure

import jaxdp
from jaxdp import envs

DISCOUNT, TEMPERATURE = 0.95, 0.3
MAP = """
S........
S........
S..#.....
...#.....
.........
.........
.....##..
.........
........T
"""
Layers = list[tuple[Float[Array, "inputs outputs"], Float[Array, " outputs"]]]


class Behaviour(NamedTuple):
    rewards: Float[Array, " S"]
    occupancy: Float[Array, "S A"]

    def distance(self, other: "Behaviour") -> float:
        """The share of the discounted visits that the two spend differently."""
        shares = [np.asarray(x) / np.sum(x) for x in (self.occupancy, other.occupancy)]
        return float(np.abs(shares[0] - shares[1]).sum() / 2)


def positions(world: jaxdp.MDP) -> Float[np.ndarray, "S 2"]:
    """Each cell's row and column, scaled to [-1, 1]."""
    cells = np.indices(world.state_shape).reshape(2, -1).T
    return 2 * cells / cells.max(0) - 1


def hidden_rewards(world: jaxdp.MDP) -> Float[np.ndarray, " S"]:
    return -1 - 3 * np.exp(-np.sum((positions(world) - [0.2, -0.1]) ** 2, axis=1) / 0.25)


def plan(world: jaxdp.MDP, rewards: Float[Array, " S"]) -> jaxdp.Result:
    mdp = world.replace(rewards=jnp.broadcast_to(rewards[:, None], world.rewards.shape))
    return jaxdp.solve_soft(mdp, DISCOUNT, TEMPERATURE)


def behave(world: jaxdp.MDP, rewards: Float[Array, " S"]) -> Behaviour:
    return Behaviour(rewards, jaxdp.occupancy(world, plan(world, rewards).policy, DISCOUNT))


def demonstrate(world: jaxdp.MDP, episodes: int, seed: int) -> Float[np.ndarray, "S A"]:
    """How often the expert takes each action in each state, as a share of all its steps."""
    policy = plan(world, hidden_rewards(world)).policy
    played = jaxdp.simulate(world, policy, episodes=episodes, max_steps=100, seed=seed)
    states, actions = np.asarray(played.states)[:, :-1], np.asarray(played.actions)
    counts = np.zeros(policy.shape)
    np.add.at(counts, (states[actions >= 0], actions[actions >= 0]), 1)
    return counts / counts.sum()


def network(layers: Layers, inputs: Float[Array, "S 2"]) -> Float[Array, " S"]:
    for weights, biases in layers[:-1]:
        inputs = jnp.tanh(inputs @ weights + biases)
    weights, biases = layers[-1]
    return -jax.nn.softplus(inputs @ weights + biases)[:, 0]


def learn(world: jaxdp.MDP, shown: Float[Array, "S A"], seed: int, steps: int = 300) -> Array:
    """The reward of each cell after training."""
    rng, inputs = np.random.default_rng(seed), positions(world)
    shapes = pairwise((2, 16, 16, 1))
    layers = [(rng.normal(0, rows**-0.5, (rows, width)), np.zeros(width)) for rows, width in shapes]
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    def loss(layers: Layers) -> Array:
        log_policy = plan(world, network(layers, inputs)).log_policy
        return -jnp.sum(shown * jnp.where(shown > 0, log_policy, 0))

    def step(carry: tuple, _: None) -> tuple:
        layers, state = carry
        updates, state = optimiser.update(jax.grad(loss)(layers), state)
        return (optax.apply_updates(layers, updates), state), None

    @jax.jit
    def train(layers: Layers) -> Array:
        (layers, _), _ = jax.lax.scan(step, (layers, optimiser.init(layers)), length=steps)
        return network(layers, inputs)

    return train(layers)


def draw(world: jaxdp.MDP, behaviours: dict[str, Behaviour]) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    tables = {
        "reward": np.array([one.rewards for one in behaviours.values()]),
        "discounted visits": np.array([one.occupancy for one in behaviours.values()]).sum(-1),
    }
    for row, (quantity, table) in zip(figure.subplots(2, 3), tables.items(), strict=True):
        table = np.where(world.terminal, np.nan, table)
        for axes, name, cells in zip(row, behaviours, table, strict=True):
            board = cells.reshape(world.state_shape)
            image = axes.imshow(board, vmin=np.nanmin(table), vmax=np.nanmax(table))
            axes.set(title=name, xticks=[], yticks=[])
        figure.colorbar(image, ax=row, label=quantity)
    figure.supxlabel("Episodes start at the top left. Walls and the exit are white.")
    return figure


def main(picture: Path = Path("out/inverse_rl.png"), seed: int = 0) -> dict[str, Behaviour]:
    world = envs.gridworld(MAP, sideways=0.1)
    rewards = {
        "the map alone": -np.ones(world.num_states),
        "expert": hidden_rewards(world),
        "learned": learn(world, demonstrate(world, 1000, seed), seed),
    }
    behaviours = {name: behave(world, table) for name, table in rewards.items()}
    for name in "the map alone", "learned":
        distance = behaviours[name].distance(behaviours["expert"])
        print(f"{name}: {distance:.1%} of the visits differ from the expert's")
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw(world, behaviours).savefig(picture)
    print(f"wrote {picture}")
    return behaviours


if __name__ == "__main__":
    main()
