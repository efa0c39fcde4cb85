"""Models from the explicit files of the model checkers PRISM and Storm."""

import dataclasses
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdp._internal.memory import require_memory
from jaxdp.interop.labels import Coded
from jaxdp.interop.moves import FREE_PAIRS, Moves, check_shape
from jaxdp.interop.prism_files import (
    Entries,
    Header,
    read_rewards,
    read_state_labels,
    read_transitions,
)
from jaxdp.interop.text_files import plain_name
from jaxdp.model import MDP

_OF_STATES = r"\.(?:srew|rews|state\.rew)"
_OF_TRANSITIONS = r"\.(?:trew|rewt|trans?\.rew)"
_REWARDS = re.compile(rf"(.*?)(?:({_OF_STATES})|({_OF_TRANSITIONS})|\.rew)", re.IGNORECASE)
_BYTES_PER_STATE = 300


def is_explicit(path: Path) -> bool:
    return plain_name(path).lower().endswith(".tra")


def from_prism(
    transitions: str | os.PathLike[str],
    *,
    rewards: str | os.PathLike[str] | None = None,
    until: str | None = None,
    reach: str | None = None,
    renormalise: bool = False,
) -> MDP:
    r"""A model from PRISM's or Storm's `.tra` file, and the reward and label files beside it.

    States keep their indices, and episodes start in those labelled `init`. A step pays the reward
    of the state that it leaves plus that of the transition.

    Args:
        transitions: the `.tra` file of a DTMC or an MDP.
        rewards: a reward file, or the name that a pair of them has before its endings. By default
            they are found by the name of `transitions`.
        until: the label of the states at which the episode ends.
        reach: as `until`, but arriving pays 1 and nothing else pays. At discount 1, a value is then
            the chance of arriving.
        renormalise: divide each choice's probabilities by their sum, which must otherwise be 1.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("coin.tra").write_text("dtmc\n0 1 0.25\n0 2 0.75\n")
        >>> _ = Path("coin.lab").write_text("#DECLARATION\ninit won\n#END\n0 init\n1 won\n")
        >>> print(jaxdp.from_prism("coin.tra", reach="won").rewards[0])
        [0.25]
    """
    if reach is not None and (until is not None or rewards is not None):
        raise ValueError("reach sets the rewards and the end, so it takes no rewards or until")
    path = Path(transitions).expanduser()
    header, entries = read_transitions(path)
    num_states = header.num_states or int(entries.indices[[0, -1]].max()) + 1
    _check_states(entries, num_states)
    require_memory(
        _BYTES_PER_STATE * num_states, f"{path}, with {num_states:,} states,", "check it"
    )
    entries = _with_self_loops(entries, num_states)
    state, choice, successor = _steps(entries)
    num_choices = int(choice.max()) + 1
    check_shape(entries.sheet, num_states, num_choices)
    if not header.has_choices and not renormalise:
        _refuse_rates(entries)
    states = Coded(np.arange(num_states), [state, successor])
    moves = Moves(states, Coded(np.arange(num_choices), [choice]))
    moves.weigh(entries.sheet, entries.values, renormalise)

    labels = _labels(path, num_states)
    goal = until if reach is None else reach
    if goal is not None and goal not in labels:
        known = f"it has {', '.join(labels)}" if labels else "no .lab file of its name is beside it"
        raise ValueError(f"{path} has no label {goal!r}; {known}")
    if reach is None:
        files = _reward_files(path, rewards)
        paid = sum((_paid(file, header, moves) for file in files), np.zeros(len(state)))
    else:
        paid = 1.0 * labels[reach][successor]

    if (named := _named_actions(entries, moves)) is not None:
        moves = Moves(states, named)
        moves.weigh(entries.sheet, entries.values, renormalise)
    first = labels.get("init", np.zeros(0))
    return moves.model(
        paid,
        terminal=None if goal is None else labels[goal],
        start=first / first.sum() if first.any() else None,
    )


def _steps(entries: Entries) -> tuple[Int[np.ndarray, " N"], ...]:
    """State, choice and successor. A chain has the one choice 0."""
    state, *choice, successor = entries.indices
    return state, choice[0] if choice else np.zeros_like(state), successor


def _check_states(entries: Entries, num_states: int) -> None:
    highest = entries.indices[[0, -1]].max(0)
    entries.sheet.refuse(
        highest >= num_states,
        lambda row: f"there is no state {highest[row]}; they run from 0 to {num_states - 1}",
    )


def _refuse_rates(entries: Entries) -> None:
    """PRISM's older files do not tell a chain in continuous time from one in discrete time."""
    state = entries.indices[0]
    sums = np.bincount(state, entries.values)[state]
    entries.sheet.refuse(
        abs(sums - 1) > 0.05,
        lambda row: (
            f"the probabilities of state {state[row]} sum to {sums[row]:.10g}, not 1; if they are "
            "the rates of a CTMC, uniformise it first"
        ),
    )


def _with_self_loops(entries: Entries, num_states: int) -> Entries:
    """A state with no transitions stays where it is, as in both tools."""
    stuck = np.flatnonzero(np.bincount(entries.indices[0], minlength=num_states) == 0)
    loops = np.zeros((len(entries.indices), len(stuck)), int)
    loops[[0, -1]] = stuck
    return entries._replace(
        sheet=dataclasses.replace(
            entries.sheet, places=np.pad(entries.sheet.places, (0, len(stuck)))
        ),
        indices=np.hstack([entries.indices, loops]),
        values=np.pad(entries.values, (0, len(stuck)), constant_values=1),
        actions=np.pad(entries.actions, (0, len(stuck))),
    )


def _named_actions(entries: Entries, moves: Moves) -> Coded | None:
    """The names of the choices, if each has one that no other choice of its state has."""
    if "" in entries.names or moves.shape[0] * len(entries.names) > FREE_PAIRS:
        return None
    state, choice, _ = _steps(entries)
    named = state * len(entries.names) + entries.actions
    counts = {len(np.unique(x)) for x in (moves.pairs, named, named * moves.shape[1] + choice)}
    return Coded(np.array(entries.names), [entries.actions]) if len(counts) == 1 else None


def _sibling_files(path: Path) -> dict[str, Path]:
    """The files in the same folder, by their names before compression. Plain files come first."""
    return {plain_name(x): x for x in sorted(path.parent.iterdir(), reverse=True) if x.is_file()}


def _labels(path: Path, num_states: int) -> dict[str, Bool[np.ndarray, " S"]]:
    file = _sibling_files(path).get(f"{Path(plain_name(path)).stem}.lab")
    labels = {} if file is None else read_state_labels(file)
    require_memory(len(labels) * num_states, f"reading {file}", "keep fewer labels")
    for name, states in labels.items():
        if max(states, default=0) >= num_states:
            raise ValueError(f"{file} gives {name!r} to state {max(states)}, which {path} lacks")
    return {name: np.isin(np.arange(num_states), states) for name, states in labels.items()}


def _reward_files(path: Path, given: str | os.PathLike[str] | None) -> list[Path]:
    """The files of one reward structure. PRISM numbers several, and Storm's users name them."""
    named = path if given is None else Path(given).expanduser()
    if given is not None and named.is_file():
        return [named]
    beside, structures = _sibling_files(named), defaultdict(list)
    for name, file in sorted(beside.items()):
        if match := _REWARDS.fullmatch(name):
            structures[match[1]].append(file)
    if given is not None:
        if named.name not in structures:
            raise FileNotFoundError(f"no reward file is named {named}")
        return structures[named.name]
    stem = Path(plain_name(path)).stem
    others = tuple(x[:-3] for x in beside if x.endswith(".tra") and len(x) > len(f"{stem}.tra"))
    own = [
        name
        for name in structures
        if re.fullmatch(rf"{re.escape(stem)}(\d*|[._-].*)", name)
        and not f"{name}.".startswith(others)
    ]
    # A name that goes on without a dot may belong to another model, so it is never assumed.
    if len(own) > 1 or not all(f"{name}.".startswith(f"{stem}.") for name in own):
        raise ValueError(
            f"{path} may take its rewards from {' or '.join(own)}; choose with from_prism's "
            "rewards= (--rewards in the command)"
        )
    return structures[own[0]] if own else []


def _paid(file: Path, header: Header, moves: Moves) -> Float[np.ndarray, " N"]:
    """What one reward file pays for each transition."""
    ending = _REWARDS.fullmatch(plain_name(file))
    of_states = bool(ending[2]) if ending and (ending[2] or ending[3]) else None
    entries = read_rewards(file, header, of_states)
    _check_states(entries, moves.shape[0])
    if len(entries.indices) == 1:
        [state], rewards = entries.indices, np.zeros(moves.shape[0])
        rewards[state] = entries.values
        entries.sheet.refuse(
            rewards[state] != entries.values,
            lambda row: f"state {state[row]} is given another reward further down",
        )
        return rewards[moves.states.codes[0]]
    state, choice, successor = _steps(entries)
    entries.sheet.refuse(
        choice >= moves.shape[1], lambda row: f"state {state[row]} has no choice {choice[row]}"
    )
    pairs = state * moves.shape[1] + choice
    rows = moves.paying_rows(entries.sheet, entries.values, pairs, successor)
    return np.append(entries.values, 0)[rows]
