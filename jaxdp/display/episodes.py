"""An episode as frames of text."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdp.analysis import Episodes
from jaxdp.display import content
from jaxdp.display.text import aligned, named, printable
from jaxdp.model import MDP

_WINDOW = 17, 37


class Scene(NamedTuple):
    """A move of an episode, or its end. The state is -1 if a termination probability ended it."""

    title: str
    state: int
    caption: str


def scenes(mdp: MDP, episodes: Episodes, episode: int) -> Iterator[Scene]:
    content.require_one(mdp)
    if episodes.states is None or episodes.actions is None or episodes.rewards is None:
        raise ValueError("frames need the steps of an episode; simulate with trajectories=True")
    if not 0 <= episode < len(episodes.states):
        raise ValueError(f"episode must be from 0 to {len(episodes.states) - 1}, not {episode}")
    logs = episodes.states, episodes.actions, episodes.rewards, episodes.lengths, episodes.ended
    states, actions, rewards, length, ended = (np.asarray(log)[episode] for log in logs)
    for time in range(length):
        caption = f"action {printable(mdp.actions.label(actions[time]))}, reward {rewards[time]:zg}"
        yield Scene(f"move {time + 1}", states[time], caption)
    title = f"{'ended' if ended else 'stopped'} after {length} move{'s' * int(length != 1)}"
    yield Scene(title, states[length], f"total reward {rewards.sum():zg}")


def state_caption(mdp: MDP, state: int) -> str:
    label = mdp.states.label(state)
    return named(mdp.states.axes, label if len(mdp.state_shape) > 1 else [label])


def frames(mdp: MDP, episodes: Episodes, episode: int = 0) -> Iterator[str]:
    """A frame for each move of one episode from `simulate`, and one for its end.

    Each is a line that gives the move's number, state, action and reward. On a grid the board
    follows, or the part of it around the player `@`.

    Examples:
        >>> forest, cut_when_old = envs.forest_management(fire=0), [0, 0, 1]
        >>> played = jaxdp.simulate(forest, cut_when_old, episodes=1, max_steps=4, start=0)
        >>> print(next(display.frames(forest, played)))
        move 1: age=0, action wait, reward 0
    """
    marks = content.marks_of(mdp).reshape(mdp.state_shape) if content.directions(mdp) else None
    for title, state, caption in scenes(mdp, episodes, episode):
        if state < 0:
            yield f"{title}: {caption}"
        elif marks is None:
            yield f"{title}: {state_caption(mdp, state)}, {caption}"
        else:
            place = np.unravel_index(state, mdp.state_shape)
            board = marks[place[:-2]]
            where = f"cell {state % board.size} ({state_caption(mdp, state)})"
            yield f"{title}: {where}, {caption}\n{_view(board, place[-2:])}"


def _view(marks: np.ndarray, player: tuple[np.intp, ...]) -> str:
    rows, columns = map(_around, map(int, player), marks.shape, _WINDOW)
    cells = [
        ["@" if (i, j) == player else printable(marks[i, j]) or "." for j in columns] for i in rows
    ]
    return aligned(cells, gap=1)


def _around(centre: int, size: int, most: int) -> range:
    first = max(0, min(centre - most // 2, size - most))
    return range(first, min(size, first + most))
