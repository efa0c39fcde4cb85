"""Find how few expectations a step needs, from what its next state depends on."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdp._internal import dependence
from jaxdp._internal.arrays import sum_by
from jaxdp._internal.backends import is_traced, xp
from jaxdp._internal.functions import Traced
from jaxdp.model.axes import Grid, Product
from jaxdp.model.rules import Rules, Source
from jaxdp.transitions import Factored
from jaxdp.transitions.generated import checked_weights, only
from jaxdp.transitions.program import Program
from jaxdp.transitions.staged import Lookup
from jaxdp.transitions.tabulation import evaluate

# Below this many events in all, a plain table is as quick, and more solvers suit it.
_FEW_EVENTS = 2**16
# Sharing pays for its lookup if it leaves at most this share of the rows.
_SHARE = 1 / 4
# The most numbers to sort in a search for equal rows.
_MOST_KEYS = 2**24


class Keys(NamedTuple):
    """The pairs that differ along some axes, each of which stands for all that agree with it."""

    states: Product
    actions: Product
    rules: Rules

    @classmethod
    def along(cls, sources: Collection[Source], rules: Rules) -> Keys:
        def part(product: Product) -> Product:
            return product.only({name for kind, name in sources if kind == product.kind})

        return cls(part(rules.states), part(rules.actions), rules)

    @property
    def size(self) -> int:
        return self.states.size * self.actions.size

    @property
    def pairs(self) -> Int[np.ndarray, " K"]:
        states, actions = (_indices(whole, part, part) for whole, part in self._products)
        return (states[:, None] * self.rules.actions.size + actions).ravel()

    @property
    def lookup(self) -> Lookup:
        states, actions = (_indices(part, whole, part) for whole, part in self._products)
        return Lookup(states * self.actions.size, actions)

    def reached(self, used: Bool[Any, "S A"]) -> Bool[Any, " K"]:
        kept = [name in part.axes for whole, part in self._products for name in whole.axes]
        unfolded = used.reshape(self.rules.states.shape + self.rules.actions.shape)
        return unfolded.any(tuple(i for i, keep in enumerate(kept) if not keep)).ravel()

    @property
    def _products(self) -> list[tuple[Product, Product]]:
        return [(self.rules.states, self.states), (self.rules.actions, self.actions)]


def _indices(into: Product, of: Product, along: Product) -> Any:
    """Each element of one product as an index into another, by its places along some axes."""
    places = of.places(np.arange(of.size, dtype=np.int32))
    return np.zeros(of.size, np.int32) + into.index({name: places[name] for name in along.axes})


def sources(rules: Rules) -> dict[str | None, set[Source]]:
    """What each next axis depends on, and under None, the reward."""
    found = _of_outputs(rules.traced, rules)
    copied = {name: {source} for name, source in rules.copies.items()}
    return dict(zip([*rules.returned, None], found, strict=True)) | copied


def chance_sources(rules: Rules) -> set[Source]:
    found = {("state", name) for name in rules.drawn}
    if rules.termination is not None:
        return set(rules.inputs)
    if rules.traced_chances is not None:
        found |= _of_outputs(rules.traced_chances, rules)[0]
    return found


def _of_outputs(traced: Traced, rules: Rules) -> list[set[Source]]:
    return [{rules.inputs[i] for i in inputs} for inputs in dependence.of_outputs(traced.jaxpr)]


def is_random(found: Collection[Source]) -> bool:
    return any(kind == "event" for kind, _ in found)


def pays_by_event(rules: Rules) -> bool:
    return is_random(sources(rules)[None])


def row_keys(rules: Rules) -> Keys:
    """The pairs whose rows of probabilities may differ."""
    moves = (found for name, found in sources(rules).items() if name is not None)
    return Keys.along(chance_sources(rules).union(*moves), rules)


class Sharing(NamedTuple):
    """Stages that lead from each pair to one of a few rows, and the pair that each row is of."""

    lookups: tuple[Lookup, ...]
    pairs: Int[np.ndarray, " K"]
    used: Bool[Any, " K"]


def sharing(rules: Rules, used: Bool[Any, "S A"] | None) -> Sharing | None:
    """None if too few pairs have a row in common. Without `used`, any row may be needed."""
    keys, count = row_keys(rules), rules.states.size * rules.actions.size
    if count * rules.events.size < _FEW_EVENTS or rules.termination is not None:
        return None
    reached = np.ones(keys.size, bool) if used is None else keys.reached(used)
    found = Sharing((keys.lookup,), keys.pairs, reached) if keys.size < 2**27 else None
    if found and (groups := _equal_rows(rules, found.pairs)) is not None:
        firsts, inverse = groups
        if len(firsts) <= _SHARE * keys.size:
            reached = sum_by(reached.astype(np.int32), inverse, len(firsts)) > 0
            merge = Lookup(inverse.astype(np.int32), np.zeros(1, np.int32))
            found = Sharing((keys.lookup, merge), keys.pairs[firsts], reached)
    return found if found and len(found.pairs) <= _SHARE * count else None


def _equal_rows(rules: Rules, pairs: Int[np.ndarray, " K"]) -> tuple[Any, Any] | None:
    """Group pairs by their post-decision state: what the step has computed when chance enters."""
    jaxpr = rules.traced.jaxpr
    events = frozenset(i for i, (kind, _) in enumerate(rules.inputs) if kind == "event")
    passed = dependence.cut(jaxpr, jaxpr.outvars[:-1], events)
    shocks = {("state", name) for name in rules.states.shocks}
    others = Keys.along(chance_sources(rules) | shocks, rules)
    width = sum(x.aval.size for x in passed)
    if rules.events.size < 4 or set(passed) <= set(jaxpr.invars) or width * len(pairs) > _MOST_KEYS:
        return None
    early = jaxpr.replace(outvars=passed)
    event = rules.events.named(rules.events.places(np.int64(0)))

    def post_decision(pair: Int[Array, ""]) -> list[Array]:
        given = jax.tree.leaves((rules.arguments(*rules.split(pair)), event))
        return jax.core.eval_jaxpr(early, early.consts, *given)

    if is_traced(program := Program.trace(post_decision, np.int32(0))):
        return None
    states, actions = np.divmod(pairs, rules.actions.size)
    groups: Any = others.lookup.by_state[states] + others.lookup.by_action[actions]
    for values in evaluate(program, pairs):
        for column in values.reshape(len(pairs), -1).T:
            distinct, codes = np.unique(column, return_inverse=True)
            _, firsts, groups = np.unique(groups * np.int64(len(distinct)) + codes, True, True)
    return firsts, groups


def factored(rules: Rules, used: Bool[Any, "S A"]) -> Factored | None:
    """The model as one whose axes move on their own, if it is one, and gains by that."""
    found, shocks = sources(rules), rules.target.shocks
    random = [name for name in rules.target.axes if is_random(found[name])]
    between = (
        isinstance(x, Grid) and name not in rules.copies
        for name, x in rules.target.axes.items()
        if name not in random
    )
    if (
        len(random) > 1
        or any(between)
        or rules.termination is not None
        or (rules.events.axes and not random)
    ):
        return None
    matrices: dict[str, Any] = {name: x.matrix for name, x in shocks.items() if name not in random}
    indices = {}
    if not (matrices or random):
        return None
    for name in random:
        keys, size = (
            Keys.along(found[name] | chance_sources(rules), rules),
            len(rules.target.axes[name]),
        )
        posts = keys.size * rules.target.size // size
        large = used.size * rules.events.size >= _FEW_EVENTS or shocks
        if not (
            large
            and posts <= max(_SHARE * used.size, rules.target.size)
            and size <= 4 * rules.events.size
        ):
            return None
        indices[name], matrices[name] = (
            keys.lookup.only_successors(),
            _matrix(rules, name, keys, used),
        )
    for name in rules.target.axes.keys() - indices:
        keys = Keys.along(found[name], rules)
        places: Any = np.arange(keys.size)
        if name not in rules.copies:
            places = evaluate(_along(rules, name).successors, keys.pairs)[:, 0]
        indices[name] = xp.take(places, keys.lookup.only_successors())
    names = rules.target.axes
    return Factored.build(
        [indices[x] for x in names], [*map(matrices.get, names)], rules.target.shape
    )


def _along(rules: Rules, name: str) -> Any:
    return rules.program(lambda state, action: rules.row(state, action, [name]))


def _matrix(rules: Rules, name: str, keys: Keys, used: Bool[Any, "S A"]) -> Any:
    size, pairs = len(rules.target.axes[name]), only(keys.reached(used), keys.pairs)
    successors, weights = (evaluate(program, pairs) for program in _along(rules, name)[:2])
    places = np.arange(keys.size)[:, None] * size + successors.clip(0)
    entries = checked_weights(weights, successors).ravel()
    return sum_by(entries, places.ravel(), keys.size * size).reshape(-1, size)
