"""Numbers over a continuous state axis, with a curve for each value of another axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import matplotlib
lazy from matplotlib.axes import Axes

from jaxdp.display import content
from jaxdp.display.canvas import draw_curve, literal, short_but_distinct
from jaxdp.display.view import View, view_of
from jaxdp.model import MDP
from jaxdp.model.mdp import terminal_of
from jaxdp.model.space import is_continuous

_MOST_CURVES = 7


def curves_of(mdp: MDP, at: Mapping[str, Any] | None) -> View | None:
    """The longest continuous axis that is not held comes last. None if there is none."""
    free = {name: labels for name, labels in mdp.states.axes.items() if name not in (at or {})}
    continuous = [name for name in reversed(free) if is_continuous(free[name])]
    if not continuous:
        return None
    across = max(continuous, key=lambda name: len(free[name]))
    others = [name for name in free if name != across]
    view = view_of(mdp, {**(at or {}), **{name: free[name][0] for name in others[:-1]}})
    order = [*others[-1:], across]
    states = view.states if list(view.axes) == order else view.states.T
    return view._replace(states=np.atleast_2d(states), axes={name: free[name] for name in order})


def draw_curves(
    ax: Axes, mdp: MDP, view: View, numbers: Float[np.ndarray, " S"], name: str
) -> None:
    *others, (across, points) = view.axes.items()
    shown = content.spread(len(view.states), _MOST_CURVES)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(shown)))
    # A line down to a terminal state's 0 would read as a trend.
    numbers = np.where(terminal_of(mdp) & (numbers == 0), np.nan, numbers)
    curves = [
        draw_curve(ax, points, numbers[states], True, color=colour if others else "C0")
        for states, colour in zip(view.states[shown], colours, strict=True)
    ]
    for title, labels in others:
        texts = short_but_distinct([labels[i] for i in shown])
        ax.legend(curves[::-1], texts[::-1], title=literal(title))
    ax.set(xlabel=literal(across), ylabel=literal(name))
