"""Pictures of one result's values and policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from jaxdp.display import content
from jaxdp.display.canvas import (
    axes_or_new,
    draw_actions,
    draw_curve,
    draw_map,
    is_numeric,
    label_axis,
    literal,
    set_title,
    short_but_distinct,
)
from jaxdp.display.content import Shown
from jaxdp.display.curves import curves_of, draw_curves
from jaxdp.display.text import numerals
from jaxdp.display.view import View, draw_board, draw_grid, view_of
from jaxdp.model import MDP
from jaxdp.model.mdp import terminal_of
from jaxdp.solvers import Result, Status

# The longest side of a grid on which numbers can still be read.
_SIDE_FOR_NUMBERS = 12
_MOST_CURVES = 10


def plot_values(
    mdp: MDP, values: Shown, ax: Axes | None = None, *, at: Mapping[str, Any] | None = None
) -> Axes:
    """A result's values, or any array [S], as a curve or a map. A grid's result gets arrows.

    `at` holds state axes at the labels given. Of the other axes the last two are shown, and the
    rest are held at their first label. A continuous axis runs across, with a curve for each of up
    to seven labels of the last other axis.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> display.plot_values(grid, jaxdp.solve(grid, 0.9)).figure.savefig("values.png")
    """
    view = view_of(mdp, at)
    walls = content.marks_of(mdp) == content.WALL
    numbers = np.where(walls, np.nan, content.values_of(mdp, values))
    name = title = "value"
    if isinstance(values, Result) and values.gain is not None:
        gains = dict.fromkeys(numerals(np.sort(values.gain)[[0, -1]], 4))
        name, title = "bias", f"bias, for a gain of {' to '.join(gains)}"
    ax = axes_or_new(ax)
    if curves := curves_of(mdp, at):
        draw_curves(ax, mdp, curves, numbers, name)
        return _titled(ax, curves, title, values)
    numbers = numbers[view.states]
    if numbers.ndim == 1:
        joined = is_numeric(*view.axes.values())
        # A line down to a terminal state's 0 would read as a trend.
        ended = terminal_of(mdp)[view.states] & (numbers == 0) & joined
        draw_curve(ax, np.arange(len(numbers)), np.where(ended, np.nan, numbers), joined)
        ax.set_ylabel(name)
    else:
        draw_map(ax, numbers, name, pale=view.is_grid, **view.style)
    if view.is_grid:
        draw_grid(ax, mdp, view)
        if max(numbers.shape) <= _SIDE_FOR_NUMBERS:
            texts = np.reshape(numerals(numbers, 4), numbers.shape)
            size = min(9, 65 / max(numbers.shape))
            for i, j in np.argwhere(~walls[view.states]):
                ax.text(j + 0.47, i + 0.47, texts[i, j], ha="right", va="bottom", size=size)
        if isinstance(values, Result) and view.is_small:
            _draw_arrows(ax, mdp, content.choices_of(mdp, values).tied[view.states])
    return _finish(ax, view, title, values)


def plot_policy(
    mdp: MDP, policy: Shown, ax: Axes | None = None, *, at: Mapping[str, Any] | None = None
) -> Axes:
    """A result's best actions, or a policy's likeliest, as curves, dots, a map or arrows.

    On one state axis, the probabilities of a few actions are drawn as curves. `at` is as in
    `plot_values`.

    Examples:
        >>> forest = envs.forest_management()
        >>> display.plot_policy(forest, jaxdp.solve(forest, 0.9)).get_xlabel()
        'age'
    """
    view, choices = view_of(mdp, at), content.choices_of(mdp, policy)
    action, tied = (x[view.states] for x in choices)
    given = content.policy_of(mdp, policy)[view.states]
    name, labels = ", ".join(mdp.actions.axes), list(map(mdp.actions.label, range(mdp.num_actions)))
    ax, is_soft = axes_or_new(ax), given.ndim > action.ndim
    title = "likeliest action" if is_soft else "policy"
    has_few = action.ndim == 1 and is_soft and len(labels) <= _MOST_CURVES
    if not has_few and (over := curves_of(mdp, at)):
        _draw_action_curves(ax, mdp, over, choices.action)
        return _titled(ax, over, title, policy)
    if has_few:
        places, joined = np.arange(len(action)), is_numeric(*view.axes.values())
        curves = [draw_curve(ax, places, np.where(action < 0, np.nan, p), joined) for p in given.T]
        ax.legend(curves, short_but_distinct(labels), title=literal(name))
        ax.set_ylabel("probability")
        title = "policy"
    elif action.ndim == 1:
        live, dot = np.flatnonzero(action >= 0), "o" if len(action) <= 30 else "."
        if tied.sum() > len(live):
            ax.plot(*np.nonzero(tied), dot, color="silver")
            title += " (ties in grey)"
        ax.plot(live, action[live], dot, color="C0")
        label_axis(ax.yaxis, name, labels)
        ax.update_datalim([(0, -0.3), (0, len(labels) - 0.7)])
        ax.autoscale_view()
    elif view.is_grid and view.is_small:
        draw_board(ax, mdp, view)
        _draw_arrows(ax, mdp, tied)
    elif view.is_grid:
        # Ties fill most grids, and which one a result holds would be drawn as noise.
        draw_actions(ax, np.where(action < 0, -1, tied.argmax(-1)), name, labels)
        draw_grid(ax, mdp, view)
    else:
        draw_actions(ax, action, name, labels, **view.style)
        rows, columns = np.nonzero(tied.sum(-1) > 1)
        if len(rows) and view.is_small:
            ax.plot(columns, rows, "wo", markersize=4, mec="k", mew=0.6)
            title += " (dots where others tie)"
    return _finish(ax, view, title, policy)


def _draw_action_curves(ax: Axes, mdp: MDP, view: View, action: np.ndarray) -> None:
    """Of several action axes, the longest."""
    axis = int(np.argmax(mdp.actions.shape))
    name, labels = list(mdp.actions.axes.items())[axis]
    heights = np.unravel_index(action.clip(0), mdp.actions.shape)[axis]
    if is_numeric(labels):
        heights = np.asarray(labels)[heights]
    draw_curves(ax, mdp, view, np.where(action < 0, np.nan, heights), name)
    if not is_numeric(labels):
        label_axis(ax.yaxis, name, labels)


def _draw_arrows(ax: Axes, mdp: MDP, tied: np.ndarray) -> None:
    rows, columns, actions = np.nonzero(tied)
    steps = 0.33 * np.array([(way.right, way.down) for way in content.directions(mdp)])[actions]
    ax.quiver(columns, rows, *steps.T, angles="xy", units="xy", scale=1, width=0.035, zorder=3)


def _finish(ax: Axes, view: View, title: str, shown: Shown) -> Axes:
    view.label(ax)
    return _titled(ax, view, title, shown)


def _titled(ax: Axes, view: View, title: str, shown: Shown) -> Axes:
    if isinstance(shown, Result):
        if shown.horizon is not None:
            title += f" with {shown.horizon} step{'s' * (shown.horizon != 1)} left"
        if status := Status(int(shown.status)):
            title += f" (failed: {status.name.lower().replace('_', ' ')})"
    set_title(ax, title, view.held)
    return ax
