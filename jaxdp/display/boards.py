"""Values and policies as text. Large models are thinned out to fit, with a note that says so."""

import math
from collections.abc import Callable

import numpy as np

from jaxdp.display import content
from jaxdp.display.content import Shown, spread
from jaxdp.display.text import aligned, named, numerals, printable
from jaxdp.model import MDP, Space
from jaxdp.solvers import Result

_MOST_ROWS = 32
_MOST_LAYERS = 4
_MOST_TIES = 4


def value_board(mdp: MDP, values: Shown, *, digits: int = 4, width: int = 100) -> str:
    """A result's values, or any array [S], laid out on the last two state axes.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> print(display.value_board(grid, jaxdp.solve(grid, 0.9)))
              0   1
        0 |   0  -1
        1 |  -1   0
    """
    numbers, marks = content.values_of(mdp, values), content.marks_of(mdp)

    def cells(states: np.ndarray) -> list[str]:
        pairs = zip(marks[states], numerals(numbers[states], digits), strict=True)
        return [content.WALL if mark == content.WALL else text for mark, text in pairs]

    return _board(mdp.states, cells, width)


def policy_board(mdp: MDP, policy: Shown, *, width: int = 100) -> str:
    """A result's best actions, or a policy's likeliest, laid out on the last two state axes.

    Grids get an arrow for each tied action, and other models a star. A terminal state shows its
    mark, or a dot.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> print(display.policy_board(grid, jaxdp.solve(grid, 0.9)))
              0   1
        0 |   T  ↓←
        1 |  ↑→   T
    """
    action, tied = content.choices_of(mdp, policy)
    marks, directions = content.marks_of(mdp), content.directions(mdp)

    def cell(state: int) -> str:
        mark = printable(marks[state])
        if action[state] < 0:
            return mark or "."
        if directions:
            return mark + "".join(directions[a].arrow for a in np.flatnonzero(tied[state]))
        return mark + "*" * bool(tied[state].sum() > 1) + _name(mdp, action[state])

    board = _board(mdp.states, lambda states: list(map(cell, states)), width)
    has_stars = not directions and np.any(tied.sum(1) > 1)
    return f"{board}\n* other actions tie with this one" if has_stars else board


def table(mdp: MDP, result: Result, *, digits: int = 6, rows: int = _MOST_ROWS) -> str:
    """A line for each state, with its labels, its value, its action and any that tie with it.

    Examples:
        >>> forest = envs.forest_management()
        >>> print(display.table(forest, jaxdp.solve(forest, 0.9), digits=4))
        age  value  action
          0  26.24    wait
          1  29.48    wait
          2  33.48    wait
    """
    if rows < 2:
        raise ValueError(f"rows must be at least 2, not {rows}")
    states = spread(mdp.num_states, rows)
    values, (action, tied) = content.values_of(mdp, result), content.choices_of(mdp, result)
    places = zip(mdp.states.axes.items(), np.unravel_index(states, mdp.state_shape), strict=True)
    columns = [[name, *(labels[i] for i in place)] for (name, labels), place in places]
    gain = result.gain
    if gain is not None:
        columns.append(["gain", *numerals(np.asarray(gain)[states], digits)])
    columns.append(["value" if gain is None else "bias", *numerals(values[states], digits)])
    columns.append([",".join(mdp.actions.axes), *(_name(mdp, a) for a in action[states])])
    if result.log_policy is not None:
        policy = np.asarray(content.first_stage(result).policy)
        columns.append(["probability", *numerals(policy[states].max(1), 4)])
    if np.any(tied[states].sum(1) > 1):
        columns.append(["ties with", *(_ties(mdp, action[s], tied[s]) for s in states)])
    lines = aligned([list(map(printable, row)) for row in zip(*columns, strict=True)])
    return lines + _note(states=(len(states), mdp.num_states))


def _name(mdp: MDP, action: int) -> str:
    return "." if action < 0 else printable(mdp.actions.label(action))


def _ties(mdp: MDP, action: int, tied: np.ndarray) -> str:
    others = [other for other in np.flatnonzero(tied).tolist() if other != action]
    names = " ".join(_name(mdp, other) for other in others[:_MOST_TIES])
    return f"{names} and {len(others) - _MOST_TIES} more" if others[_MOST_TIES:] else names


def _board(space: Space, cells: Callable[[np.ndarray], list[str]], width: int) -> str:
    """Draw the cells of some states: a block for each setting of the leading axes."""
    axes = [(printable(name), labels) for name, labels in space.axes.items()]
    if len(axes) == 1:
        axes.append(("", np.array([""])))
    *leading, (row_name, row_labels), (column_name, column_labels) = axes
    leading_shape = [len(labels) for _, labels in leading]
    shape = math.prod(leading_shape), len(row_labels), len(column_labels)
    layers = np.arange(min(shape[0], _MOST_LAYERS))
    rows = spread(shape[1], max(_MOST_ROWS // len(layers), 12))

    def blocks(columns: np.ndarray, gap: int) -> list[str]:
        states = (layers[:, None, None] * shape[1] + rows[:, None]) * shape[2] + columns
        texts = np.reshape(cells(states.ravel()), states.shape).tolist()
        top = ["", *(printable(column_labels[j]) for j in columns)]
        side = [f"{printable(row_labels[i])} |" for i in rows]
        return [
            aligned([top, *([label, *row] for label, row in zip(side, text, strict=True))], gap)
            for text in texts
        ]

    attempts = [(min(shape[2], width), 2), *((n, 1) for n in range(min(shape[2], width), 1, -1))]
    for most, gap in attempts:
        drawn = blocks(columns := spread(shape[2], max(most, 2)), gap)
        if max(len(line) for block in drawn for line in block.splitlines()) <= width:
            break

    if shape[0] > 1:
        for layer in layers:
            place = zip(leading, np.unravel_index(layer, leading_shape), strict=True)
            labels = [axis[i] for (_, axis), i in place]
            drawn[layer] = f"{named((name for name, _ in leading), labels)}\n{drawn[layer]}"
    heading = f"{row_name} down, {column_name} across\n" if column_name else row_name
    note = _note(
        layers=(len(layers), shape[0]), rows=(len(rows), shape[1]), columns=(len(columns), shape[2])
    )
    return ("" if row_name == "row" else heading) + "\n\n".join(drawn) + note


def _note(**counts: tuple[int, int]) -> str:
    parts = [
        f"{shown} of {size:,} {name}" for name, (shown, size) in counts.items() if shown < size
    ]
    return f"\n(showing {', '.join(parts)})" if parts else ""
