"""Gridworlds from text maps, and four from the textbooks."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp import MDP
from jaxdp._internal.arrays import matmul, take
from jaxdp._internal.backends import is_traced, numpy_or_jit, xp
from jaxdp._internal.memory import require_memory
from jaxdp.model import Space
from jaxdp.model.inputs import MAX_PAIRS

from ._common import real, whole
from ._grid_map import COMPASS, GOLD, WALL, Ending, count_layers, lay_out, neighbours, read_map

# For each action: the direction intended, and those to its right and left.
_TURNS = (np.arange(4)[:, None] + [0, 1, -1]) % 4


def gridworld(
    text_map: str,
    *,
    step_reward: float = -1,
    terminal_reward: float = 0,
    gold_reward: float = 10,
    bomb_reward: float = -10,
    stay: float = 0,
    sideways: float = 0,
) -> MDP:
    r"""Walk north, east, south or west on a map of walls, exits, bombs and gold.

    A cell is `.` free, `#` a wall, `S` a start, `T` terminal, `B` a bomb or `G` gold. A move into
    a wall or off the map stays put. The game ends on `T`, on `B` and when all gold is collected.
    With no `S`, episodes start in any free cell. States are (row, column), or with gold
    (collected, row, column), where bit i of `collected` is set once piece i is gone.

    Args:
        text_map: the map, with a line for each row.
        step_reward: paid for every action.
        terminal_reward: paid as well on arriving at T.
        gold_reward: paid as well on arriving at a piece of gold from another cell, once.
        bomb_reward: paid as well on arriving at B.
        stay: probability that a move fails and stays put.
        sideways: probability that a move veers off, half to each side.

    Examples:
        >>> maze = envs.gridworld("S.\nBT", terminal_reward=5)
        >>> print(maze.rewards[maze.states.index(0, 1)])  # north, east, south, west
        [-1. -1.  4. -1.]
    """
    cells = read_map(text_map)
    step = real("step_reward", step_reward)
    bonuses = (
        real("terminal_reward", terminal_reward),
        real("bomb_reward", bomb_reward),
        real("gold_reward", gold_reward),
    )
    chances = _chances(real("stay", stay, 0, 1), real("sideways", sideways, 0, 1))
    # Outcomes that can't happen take no memory. Which those are is unknown if they are traced.
    possible = np.flatnonzero([is_traced(x) or x != 0 for x in (1, sideways, sideways, stay)])
    pieces = int(np.count_nonzero(cells == GOLD))
    _require_room(count_layers(cells) * cells.size, len(possible), pieces)

    marks, successors, endings, start = lay_out(cells)
    prices = step, xp.stack([0.0, *bonuses]), endings, np.int32(cells.size)
    axes = {"row": range(cells.shape[0]), "column": range(cells.shape[1])}
    if pieces:
        axes = {"collected": range(len(marks))} | axes
    mdp = MDP.from_sparse(
        _entries(successors, chances, possible),
        _mean_rewards(successors, chances, *prices),
        terminal=(endings > 0) | (marks.ravel() == WALL),
        start=start / start.sum(),
        states=Space(axes, marks if pieces else marks[0]),
        actions=COMPASS,
    )
    return mdp.with_outcomes(_outcomes, *prices)


def corner_grid(size: int = 4, *, stay: float = 0, sideways: float = 0) -> MDP:
    """Reach either of two opposite corners, at a cost of 1 a move.

    Sutton and Barto, Reinforcement Learning, Example 4.1, which is undiscounted.

    Args:
        size: cells along each side.
        stay: probability that a move fails and stays put.
        sideways: probability that a move veers off, half to each side.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> print(jaxdp.solve(grid, 0.9).values.reshape(grid.state_shape).round(2))
        [[ 0. -1.]
         [-1.  0.]]
    """
    size = whole("size", size, 2)
    _require_room(size**2)
    rows = ["T".ljust(size, "."), *["." * size] * (size - 2), "T".rjust(size, ".")]
    return gridworld("\n".join(rows), stay=stay, sideways=sideways)


def gold_and_bomb(
    stay: float = 0,
    second_gold: bool = False,
    *,
    step_reward: float = -1,
    gold_reward: float = 10,
    bomb_reward: float = -10,
) -> MDP:
    """Collect the gold behind a bomb on a 5×5 grid, starting in the top row.

    Its three tasks are undiscounted: the defaults, `stay=0.2`, and that with `second_gold=True`.

    Args:
        stay: probability that a move fails and stays put.
        second_gold: put another piece of gold in the centre.
        step_reward: paid for every action.
        gold_reward: paid as well for each piece of gold.
        bomb_reward: paid as well on arriving at the bomb.

    Examples:
        >>> grid = envs.gold_and_bomb(stay=0.2, second_gold=True)
        >>> list(grid.states.axes), grid.state_shape
        (['collected', 'row', 'column'], (3, 5, 5))
    """
    rows = "SSSSS", ".....", "..G.." if second_gold else ".....", "...B.", "...G."
    return gridworld(
        "\n".join(rows),
        step_reward=step_reward,
        gold_reward=gold_reward,
        bomb_reward=bomb_reward,
        stay=stay,
    )


def four_by_three(step_reward: float = -0.04, sideways: float = 0.2) -> MDP:
    """Reach the exit worth +1 and miss the one worth -1, on a slippery floor.

    Russell and Norvig, Artificial Intelligence, chapter 17, which is undiscounted. An exit pays
    on arrival, so its own value is 0.

    Args:
        step_reward: paid for every action.
        sideways: probability that a move veers off, half to each side.

    Examples:
        >>> grid = envs.four_by_three()
        >>> print(grid.rewards[grid.states.index(0, 2)].round(2))  # beside the exit worth +1
        [ 0.06  0.76  0.06 -0.04]
    """
    return gridworld(
        "...T\n.#.B\nS...",
        step_reward=step_reward,
        terminal_reward=1,
        bomb_reward=-1,
        sideways=sideways,
    )


def jump_grid(reward_a: float = 10, reward_b: float = 5, edge_reward: float = -1) -> MDP:
    """An endless 5×5 grid in which any move from A jumps to a, and any from B to b.

    Sutton and Barto, Reinforcement Learning, Figures 3.2 and 3.5. The book's discount is 0.9.

    Args:
        reward_a: paid for the jump from A.
        reward_b: paid for the jump from B.
        edge_reward: paid for a move off the grid, which stays put.

    Examples:
        >>> grid = envs.jump_grid()
        >>> print(grid.rewards[grid.states.index(0, 1)])  # every move from A
        [10. 10. 10. 10.]
    """
    successors, marks = neighbours(np.zeros((5, 5), bool)), np.full(25, "")
    kinds = np.where(successors == np.arange(25)[:, None], 1, 0)
    for kind, (name, source, target) in enumerate([("A", 1, 21), ("B", 3, 13)], 2):
        successors[source], kinds[source] = target, kind
        marks[[source, target]] = name, name.lower()
    prices = (
        real("edge_reward", edge_reward),
        real("reward_a", reward_a),
        real("reward_b", reward_b),
    )
    return MDP.from_sparse(
        (np.ones(successors.size), (np.arange(successors.size), successors.ravel())),
        xp.stack([0.0, *prices])[kinds],
        states=Space({"row": range(5), "column": range(5)}, marks.reshape(5, 5)),
        actions=COMPASS,
    )


def _require_room(num_states: int, num_outcomes: int = 1, pieces: int = 0) -> None:
    what, advice = "this map", "use a smaller one"
    if pieces > 1:
        what, advice = f"a map with {pieces:,} pieces of gold", "each piece doubles the states"
    if 4 * num_states > MAX_PAIRS:
        raise MemoryError(f"{what} has more than {MAX_PAIRS // 4:,} states; {advice}")
    require_memory(num_states * (440 + 170 * num_outcomes), what, advice)


def _chances(stay: Float[Array, ""], sideways: Float[Array, ""]) -> Float[Array, "4"]:
    """The probabilities of going ahead, right, left and nowhere."""
    ahead = 1 - (stay + sideways)
    if not is_traced(ahead) and ahead < 0:
        raise ValueError(f"stay and sideways must sum to at most 1, not {stay + sideways:g}")
    return xp.stack([ahead, sideways / 2, sideways / 2, stay])


def _entries(
    successors: Int[np.ndarray, "S 4"], chances: Float[Array, "4"], possible: Int[np.ndarray, " K"]
) -> tuple[Float[Array, " N"], tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]]:
    states = np.arange(len(successors), dtype=np.int32)
    directions = np.column_stack([_TURNS, np.full(4, 4)])[:, possible]
    columns = np.column_stack([successors, states]).take(directions.ravel(), 1).ravel()
    rows = np.arange(successors.size, dtype=np.int32).repeat(len(possible))
    return xp.tile(chances[possible], successors.size), (rows, columns)


def _bonus(
    bonuses: Float[Array, "4"],
    endings: Int[Array, " S"],
    num_cells: Int[Array, ""],
    state: Int[Array | np.ndarray, "..."],
    successor: Int[Array, "..."],
) -> Float[Array, "..."]:
    """What a move pays besides the step. Gold that does not end the game changes the layer."""
    collects = successor // num_cells != state // num_cells
    return take(bonuses, xp.where(collects, Ending.GOLD.value, take(endings, successor)))


@numpy_or_jit
def _mean_rewards(
    successors: Int[Array, "S 4"],
    chances: Float[Array, "4"],
    step: Float[Array, ""],
    bonuses: Float[Array, "4"],
    endings: Int[Array, " S"],
    num_cells: Int[Array, ""],
) -> Float[Array, "S 4"]:
    states = np.arange(len(successors), dtype=np.int32)[:, None]
    direction_given_action = matmul(1.0 * (np.arange(4)[:, None, None] == _TURNS), chances[:3])
    paid = _bonus(bonuses, endings, num_cells, states, successors)
    return step + matmul(paid, direction_given_action)


def _outcomes(
    step: Float[Array, ""],
    bonuses: Float[Array, "4"],
    endings: Int[Array, " S"],
    num_cells: Int[Array, ""],
    state: Int[Array, ""],
    action: Int[Array, ""],
    successor: Int[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    return step + _bonus(bonuses, endings, num_cells, state, successor), jnp.ones(())
