"""A model as a Gymnasium environment. Importing this module needs Gymnasium."""

import operator
from typing import Any

import gymnasium
import numpy as np

from jaxdp.interop.sampling import Categorical, sampler
from jaxdp.interop.tabulation import require_sound
from jaxdp.model import MDP
from jaxdp.model.folding import refuse_timing
from jaxdp.model.mdp import terminal_of


class Environment(gymnasium.Env):
    """See `to_gymnasium`."""

    def __init__(self, mdp: MDP) -> None:
        if not isinstance(mdp, MDP):
            raise TypeError(f"to_gymnasium takes an MDP, not {type(mdp).__name__}")
        if mdp.batch_shape:
            raise ValueError(
                "an environment plays one model; pick one from a batch with "
                "jax.tree.map(lambda x: x[i], batch)"
            )
        require_sound(mdp, "play")
        refuse_timing(mdp, "to_gymnasium")
        self.mdp, mdp = mdp, mdp.stored()
        self.observation_space = gymnasium.spaces.Discrete(mdp.num_states)
        self.action_space = gymnasium.spaces.Discrete(mdp.num_actions)
        self._sample = sampler(mdp)
        self._mask = np.asarray(mdp.mask).astype(np.int8)
        self._terminal = terminal_of(mdp)
        self._start = Categorical(np.asarray(mdp.start_distribution()))
        self._state: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        if unknown := (options or {}).keys() - {"state"}:
            raise ValueError(f"unknown option {unknown.pop()!r}; the only one is 'state'")
        if options:
            self._state = _index("state", options["state"], len(self._mask))
        else:
            self._state = self._start.draw(self.np_random, 0, len(self._mask))
        return self._state, {"action_mask": self.action_masks()}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        state = self._current()
        action = _index("action", action, self._mask.shape[1])
        if not self._mask.item(state, action):
            action = int(self._mask[state].argmax())
        # An episode can start in a terminal state, and `reset` has no way to say so.
        over = self._terminal.item(state)
        successor, reward = (-1, 0.0) if over else self._sample(self.np_random, state, action)
        ended = successor < 0 or self._terminal.item(successor)
        seen = state if successor < 0 else successor
        self._state = None if ended else seen
        info = {"action_mask": self._mask[seen].copy(), "action": action}
        return seen, reward, ended, False, info

    def action_masks(self) -> np.ndarray:
        """1 for each action that is allowed now."""
        return self._mask[self._current()].copy()

    def _current(self) -> int:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("no episode is under way; call reset()")
        return self._state


def _index(name: str, value: Any, size: int) -> int:
    if not 0 <= (index := operator.index(value)) < size:
        raise ValueError(f"the {name} must be an index from 0 to {size - 1}, not {index}")
    return index
