"""An episode as a moving picture."""

import itertools
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from matplotlib.animation import FuncAnimation
lazy from matplotlib.axes import Axes

from jaxdp.analysis import Episodes
from jaxdp.display.canvas import axes_or_new, label_axis, literal
from jaxdp.display.episodes import scenes, state_caption
from jaxdp.display.view import draw_board, view_of
from jaxdp.model import MDP
lazy from jaxdp.display.movie import Movie

_MILLISECONDS = 400
_TRAIL: Any = {"color": "C0", "alpha": 0.5, "marker": "."}
_PLAYER: Any = {"color": "C3", "marker": "o", "markersize": 12, "clip_on": False, "zorder": 4}


def animate(
    mdp: MDP,
    episodes: Episodes,
    episode: int = 0,
    ax: Axes | None = None,
    *,
    max_frames: int = 100,
) -> FuncAnimation:
    """One episode from `simulate`, with a frame for each move and one for its end.

    The result plays in a notebook or under `pyplot.show()`, and `save("episode.gif")` writes it.
    One state axis is drawn against time, and otherwise the player walks on the last two.

    Examples:
        >>> forest, cut_when_old = envs.forest_management(fire=0), [0, 0, 1]
        >>> played = jaxdp.simulate(forest, cut_when_old, episodes=1, max_steps=4, start=0)
        >>> display.animate(forest, played).save("episode.gif", dpi=50)
    """
    if max_frames < 1:
        raise ValueError(f"max_frames must be at least 1, not {max_frames}")
    shown = list(itertools.islice(scenes(mdp, episodes, episode), max_frames))
    # An episode that a termination probability ends has no last state.
    states = np.array([scene.state for scene in shown if scene.state >= 0])
    ax = axes_or_new(ax)
    place = (_timeline if len(mdp.state_shape) == 1 else _walk)(ax, mdp, states)
    length = int(episodes.lengths[episode])

    def draw(frame: int) -> list[Any]:
        title, state, caption = shown[frame]
        place(min(frame, len(states) - 1))
        where = state_caption(mdp, state) if state >= 0 else ""
        lines = f"{title} of {length:,}" if frame < length else title, where, caption
        short = (literal(textwrap.shorten(line, 60, placeholder="…")) for line in lines)
        ax.set_title("\n".join(short), size="medium")
        return []

    draw(0)
    figure: Any = ax.figure.figure  # the whole figure, if ax is in a subfigure
    return Movie(figure, draw, len(shown), interval=_MILLISECONDS)


def _timeline(ax: Axes, mdp: MDP, states: np.ndarray) -> Callable[[int], None]:
    (trail,), (player,) = ax.plot([], [], **_TRAIL), ax.plot([], [], **_PLAYER)
    label_axis(ax.yaxis, *next(iter(mdp.states.axes.items())))
    ax.set(xlabel="moves made", xlim=(-0.5, len(states) - 0.5), ylim=(-0.5, mdp.num_states - 0.5))
    ax.locator_params("x", integer=True, min_n_ticks=1)

    def place(time: int) -> None:
        trail.set_data(np.arange(time + 1), states[: time + 1])
        player.set_data([time], [states[time]])

    return place


def _walk(ax: Axes, mdp: MDP, states: np.ndarray) -> Callable[[int], None]:
    *_, rows, columns = np.unravel_index(states, mdp.state_shape)
    (trail,), (player,) = ax.plot([], [], **_TRAIL), ax.plot([], [], **_PLAYER)
    board: list[Any] = []

    def place(time: int) -> None:
        # The board follows the leading axes, so that gold disappears once it is taken.
        for artist in board:
            artist.remove()
        others = {*ax.images, *ax.texts}
        leading = zip(list(mdp.states.axes)[:-2], mdp.states.label(states[time]), strict=False)
        draw_board(ax, mdp, view_of(mdp, dict(leading)))
        board[:] = {*ax.images, *ax.texts} - others
        trail.set_data(columns[: time + 1], rows[: time + 1])
        player.set_data([columns[time]], [rows[time]])

    view_of(mdp).label(ax)
    return place
