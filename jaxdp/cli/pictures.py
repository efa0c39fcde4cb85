"""Draw what --plot asks for. A file appears whole or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import xarray as xr
lazy from matplotlib.figure import Figure

from jaxdp import MDP, Result, display
from jaxdp._internal.atomic import replacing
from jaxdp.display.content import directions, spread
from jaxdp.display.view import SIDE_FOR_ARROWS

_MOST_PANELS = 6
_PANEL_INCHES = 6, 5
_MOST_TILES, _MOST_DRAWN = 8, 2**22


def draw_solution(path: Path, mdp: MDP, result: Result) -> None:
    has_arrows = directions(mdp) and max(mdp.state_shape[-2:]) <= SIDE_FOR_ARROWS
    with _picture(path, 1 if has_arrows else 2) as axes:
        display.plot_values(mdp, result, axes[-1])
        if len(axes) > 1:
            display.plot_policy(mdp, result, axes[0])


def draw_sweep(path: Path, mdp: MDP, dataset: xr.Dataset, names: list[str]) -> None:
    """A panel for each parameter, or for each pair of them if states have several axes."""
    step = min(len(mdp.state_shape), 2)
    panels = [names[i : i + step] for i in range(0, len(names), step)][:_MOST_PANELS]
    if len(panels[-1]) < step <= len(names):
        panels[-1].append(names[0])
    is_strip = len(names) < step
    with _picture(path, len(panels), (12, 3) if is_strip else _PANEL_INCHES) as axes:
        for ax, panel in zip(axes, panels, strict=True):
            # Only what is drawn is read, since a store may be larger than memory.
            pairs = mdp.num_states * mdp.num_actions
            most = _MOST_TILES if step > 1 else max(_MOST_TILES, _MOST_DRAWN // pairs)
            drawn: Any = {name: dataset.sizes[name] // 2 for name in names}
            drawn |= {name: spread(dataset.sizes[name], most) for name in panel}
            y = panel[1] if len(panel) > 1 else None
            display.plot_sweep(dataset.isel(drawn), panel[0], y, ax, mdp=mdp)


@contextlib.contextmanager
def _picture(
    path: Path, panels: int, inches: tuple[int, int] = _PANEL_INCHES
) -> Iterator[list[Any]]:
    # Without pyplot, no window system is looked for.
    columns, rows = min(panels, 2), -(-panels // 2)
    figure = Figure(figsize=(inches[0] * columns, inches[1] * rows), layout="constrained")
    yield [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
    with replacing(path) as draft:
        figure.savefig(draft)
