"""The one or two state axes that fit in a picture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
lazy from matplotlib.axes import Axes

from jaxdp.display import content
from jaxdp.display.canvas import label_axis, literal
from jaxdp.display.text import printable
from jaxdp.model import MDP, Space
from jaxdp.model.mdp import terminal_of

# The longest side of a grid on which arrows and marks can still be read.
SIDE_FOR_ARROWS = 50


class View(NamedTuple):
    """The states that a picture shows, their axes, and the labels at which the others are held."""

    states: Int[np.ndarray, " N"] | Int[np.ndarray, "H W"]
    axes: dict[str, Any]
    held: dict[str, Any]
    is_grid: bool

    @property
    def style(self) -> dict[str, Any]:
        return {} if self.is_grid else {"origin": "lower", "aspect": "auto"}

    @property
    def is_small(self) -> bool:
        return max(self.states.shape) <= SIDE_FOR_ARROWS

    def label(self, ax: Axes) -> None:
        pairs = zip((ax.xaxis, ax.yaxis), reversed(self.axes.items()), strict=False)
        for axis, (name, labels) in pairs:
            label_axis(axis, name, labels)


def view_of(mdp: MDP, at: Mapping[str, Any] | None = None) -> View:
    """Hold the axes in `at`, and all but the last two of the others at their first label."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}")
    axes, at = mdp.states.axes, at or {}
    if not at.keys() < axes.keys():
        names = ", ".join(map(printable, axes))
        raise ValueError(f"at must name some of the state axes, but not all: {names}")
    shown = [name for name in axes if name not in at][-2:]
    places = {name: 0 for name in axes if name not in shown}
    places |= {name: Space({name: axes[name]}).index(label) for name, label in at.items()}
    states = np.arange(mdp.num_states).reshape(mdp.state_shape)
    return View(
        states[tuple(places.get(name, slice(None)) for name in axes)],
        {name: axes[name] for name in shown},
        {name: axes[name][place] for name, place in places.items() if len(axes[name]) > 1},
        bool(content.directions(mdp)) and shown == list(axes)[-2:],
    )


def draw_grid(ax: Axes, mdp: MDP, view: View) -> None:
    """Walls, marks and the lines between cells."""
    marks = content.marks_of(mdp)[view.states]
    walls = np.ma.masked_equal(np.int8(marks == content.WALL), 0)
    ax.imshow(walls, cmap="Greys", vmin=0, vmax=1.3, interpolation="nearest")
    if not view.is_small:
        return
    size = min(12, 110 / max(marks.shape))
    for i, j in np.argwhere((marks != "") & (marks != content.WALL)):
        ax.text(j - 0.45, i - 0.45, literal(marks[i, j]), va="top", size=size, weight="bold")
    for axis, length in zip((ax.yaxis, ax.xaxis), marks.shape, strict=True):
        axis.set_ticks(np.arange(1, length) - 0.5, minor=True)
    ax.tick_params(which="minor", length=0)
    ax.grid(which="minor", color="lightgrey", linewidth=0.5)


def draw_board(ax: Axes, mdp: MDP, view: View) -> None:
    """An empty map, with its terminal states shaded."""
    ax.imshow(terminal_of(mdp)[view.states], cmap="Greys", vmin=0, vmax=5, **view.style)
    if view.is_grid:
        draw_grid(ax, mdp, view)
