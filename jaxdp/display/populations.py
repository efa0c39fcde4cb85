"""Pictures of a population: how it is spread over an axis, and how that changes with time."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
lazy import matplotlib
lazy from matplotlib.axes import Axes

from jaxdp.analysis import Episodes
from jaxdp.display import content
from jaxdp.display.canvas import axes_or_new, is_numeric, label_axis, literal, set_title
from jaxdp.display.text import printable
from jaxdp.model import MDP, Space
from jaxdp.model.space import is_continuous
from jaxdp.solvers import Result

_BINS, _MOST_TIMES = 50, 5
# The share at the top of a grid that a histogram may leave out.
_TAIL = 1e-3


def plot_profile(
    cohort: Episodes | ArrayLike,
    name: str,
    ax: Axes | None = None,
    *,
    model: MDP | Result | None = None,
    band: float = 0.8,
) -> Axes:
    """The mean of a variable by time, among those still playing, in a band of its quantiles.

    Args:
        cohort: episodes from `simulate`, or the array from `distribution`.
        name: a column of the episodes' panel, or a state axis.
        model: the model or result that labels an array's states. If grids change, the result.
        band: the share of the cohort that the band holds.

    Examples:
        >>> forest = envs.forest_management()
        >>> cohort = jaxdp.distribution(forest, [0, 0, 0], 0, horizon=2)
        >>> display.plot_profile(cohort, "age", model=forest).get_xlabel()
        'time'
    """
    if not 0 <= band <= 1:
        raise ValueError(f"band must lie in [0, 1], not {band}")
    if isinstance(cohort, Episodes):
        panel = cohort.to_pandas()
        _require_among(name, list(panel))
        groups = [(x.to_numpy(), np.ones(len(x))) for _, x in panel.groupby("time")[name]]
    elif model is None:
        raise TypeError("an array needs the labels of its states, so pass model=")
    else:
        groups = _marginals(model.states, cohort, name)
    if not all(is_numeric(labels[:1].tolist()) for labels, _ in groups):
        raise TypeError(f"{printable(name)} has labels that are not numbers, and so no mean")
    rows = np.full((len(groups), 3), np.nan)
    for row, (values, weights) in zip(rows, groups, strict=True):
        if weights.sum() > 0:
            ends = (1 - band) / 2, (1 + band) / 2
            row[0] = np.average(values, weights=weights)
            row[1:] = np.quantile(values, ends, weights=weights, method="inverted_cdf")
    ax, times = axes_or_new(ax), np.arange(len(rows))
    (curve,) = ax.plot(times, rows[:, 0], ".-" if len(rows) <= _BINS else "-")
    if band:
        ax.fill_between(times, *rows.T[1:], color=curve.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="time", ylabel=literal(name))
    ax.locator_params("x", integer=True)
    set_title(ax, f"mean {name}" + f", and the middle {band:.0%}" * bool(band), {})
    return ax


def plot_distribution(
    model: MDP | Result, shares: ArrayLike, name: str | None = None, ax: Axes | None = None
) -> Axes:
    """How a distribution [S] is spread over one state axis, by default the longest.

    A continuous axis gets a histogram. A cohort [T + 1, S] is shown at up to five times.

    Examples:
        >>> forest = envs.forest_management()
        >>> display.plot_distribution(forest, [0.1, 0.09, 0.81]).get_xlabel()
        'age'
    """
    states = model.states
    name = name or max(states.axes, key=lambda name: len(states.axes[name]))
    groups = _marginals(states, shares, name)
    times, labels = content.spread(len(groups), _MOST_TIMES), states.at_time(0).axes[name]
    ax, colours = axes_or_new(ax), matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(times)))
    if continuous := is_continuous(labels):
        curves = [_cumulative(*groups[time]) for time in times]
        top = max(x[np.searchsorted(y, (1 - _TAIL) * y[-1])] for x, y in curves)
        edges = np.linspace(min(x[0] for x, _ in curves), top, _BINS + 1)
        heights = [np.diff(np.interp(edges, *curve)) for curve in curves]
        ax.set_xlabel(literal(name))
    else:
        edges, heights = np.arange(len(labels) + 1) - 0.5, [groups[time][1] for time in times]
        label_axis(ax.xaxis, name, labels)
    for time, height, colour in zip(times, heights, colours, strict=True):
        style: Any = {"color": colour, "label": time} if len(times) > 1 else {"fill": True}
        ax.stairs(height, edges, **style)
    if len(times) > 1:
        ax.legend(title="time")
    ax.set_ylabel("share in each bin" if continuous else "share")
    set_title(ax, f"distribution of {name}", {})
    return ax


def _require_among(name: str, names: list[Any]) -> None:
    if name not in names:
        raise ValueError(f"name must be one of {', '.join(map(printable, names))}, not {name!r}")


def _marginals(states: Space, shares: Any, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each time, the labels of an axis and their shares."""
    _require_among(name, list(states.axes))
    table = np.atleast_2d(np.asarray(shares, float))
    if table.shape[1:] != (states.size,):
        raise ValueError(f"shares must have a last axis of {states.size}, not shape {table.shape}")
    if name in states.by_time and len(table) != (count := len(states.by_time[name]) + 1):
        raise ValueError(f"the axis {name} changes with time, so shares must have {count} rows")
    table = table.reshape(len(table), *states.counts_around(name)).sum((1, 3))
    return [(np.asarray(states.at_time(t).axes[name]), row) for t, row in enumerate(table)]


def _cumulative(
    points: Float[np.ndarray, " N"], shares: Float[np.ndarray, " N"]
) -> tuple[Float[np.ndarray, " N+1"], Float[np.ndarray, " N+1"]]:
    """With each point's share spread halfway to its neighbours."""
    edges = np.r_[points[0], (points[1:] + points[:-1]) / 2, points[-1]]
    return edges, np.r_[0, np.cumsum(shares)]
