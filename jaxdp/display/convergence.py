"""A picture of how a solve closed in on its answer."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from jaxdp.display import content
from jaxdp.display.canvas import axes_or_new, draw_curve, literal
from jaxdp.solvers import Result

_FEW = 10
_DISTANCE = "distance from the final values"


def plot_convergence(result: Result, ax: Axes | None = None, *, label: str = "error bound") -> Axes:
    """The error bound after each iteration of a solve with `history=True`.

    A dotted line shows how far the values then were from the final ones. To compare solves, draw
    them on one `ax`, each with a `label`.

    Examples:
        >>> result = jaxdp.solve(envs.forest_management(), 0.9, history=True)
        >>> display.plot_convergence(result).get_yscale()
        'log'
    """
    content.require_one(result)
    if result.history is None:
        raise ValueError("this result has no history; get one from solve(..., history=True)")
    count, final = int(result.iterations), np.asarray(result.values)
    bounds = np.asarray(result.history.error_bound, float)[:count]
    known = np.isfinite(final)
    distances = np.array(
        [abs(row[known] - final[known]).max(initial=0) for row in np.asarray(result.history.values)]
    )[:count]
    # Below the final bound, the distance says nothing about the true error.
    if result.converged:
        distances[distances <= bounds[-1]] = np.nan

    ax, iterations = axes_or_new(ax), np.arange(1, count + 1)
    ax.set_yscale("log")
    curve = draw_curve(ax, iterations, np.where(bounds > 0, bounds, np.nan), True)
    curve.set(label=literal(label), gid="bound")
    dotted = ":" if count > _FEW else ".:"
    ax.plot(iterations, np.where(distances > 0, distances, np.nan), dotted, color=curve.get_color())
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.set(xlabel="iteration", ylabel="largest error in a state's value")
    solves = [line for line in ax.lines if line.get_gid() == "bound"]
    ax.legend(
        [*solves, Line2D([], [], linestyle=":", color="grey")],
        [*(str(line.get_label()) for line in solves), _DISTANCE],
    )
    return ax
