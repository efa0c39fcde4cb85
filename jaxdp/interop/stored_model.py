"""A model as the arrays that docs/saving.md describes, whatever its layout in memory."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxdp._internal.backends import to_device
from jaxdp.interop import stored_extras, stored_tables, tabulation
from jaxdp.interop.container import Contents
from jaxdp.interop.steps import with_listing
from jaxdp.model import MDP, Space, inputs, stack
from jaxdp.model.listing import Listing
from jaxdp.model.rounding import Rounding, sum_error

# The most numbers to compute for a table of transitions or rewards that the model doesn't hold.
MAX_COMPUTED = 2**28
_OPTIONS = frozendict({"mask": "b", "terminal": "b", "termination": "f", "start": "f"})


def model_arrays(mdp: MDP) -> dict[str, Any]:
    """Each model of a batch has a numbered folder. A single one has the folder 0."""
    tabulation.require_sound(mdp, "save")
    if 0 in mdp.batch_shape:
        raise ValueError("can't save an empty batch")
    if mdp.search and mdp.search.pairs > MAX_COMPUTED:
        raise _too_large(mdp)
    host = jax.device_get(mdp.stored())
    return {
        f"{number}/{name}": array
        for number, place in enumerate(np.ndindex(mdp.batch_shape))
        for name, array in _arrays(jax.tree.map(lambda x, at=place: x[(*at, ...)], host)).items()
    }


def _arrays(mdp: MDP) -> dict[str, Any]:
    arrays = {name: getattr(mdp, name) for name in ("rewards", *_OPTIONS)}
    arrays |= _transition_arrays(mdp) | stored_extras.extra_arrays(mdp)
    # Loading rescales the rows once more, and a computed table is summed in a new way.
    computed = "entries/rows" in arrays and not mdp.transition.stores_rows
    terms = int(np.bincount(arrays["entries/rows"]).max(initial=0)) if computed else 0
    arrays["rounding"] = np.array(mdp.rounding)
    arrays["rounding"][0] += sum_error(terms, mdp.dtype)
    if mdp.outcomes is None:
        return arrays
    if (tables := stored_tables.payment_arrays(mdp)) is not None:
        return arrays | tables
    if (listing := tabulation.rewards_of(mdp, MAX_COMPUTED)) is None:
        raise ValueError(
            f"this model computes its realised rewards, and listing them takes over "
            f"{MAX_COMPUTED:,} numbers; pass realised_rewards=False to save only their means, "
            "which changes no solution, but makes simulated steps pay the mean"
        )
    if not np.isfinite(listing.rewards).all():
        raise ValueError("can't save realised rewards that are NaN or infinite")
    return arrays | {f"realised/{name}": column for name, column in listing._asdict().items()}


def _transition_arrays(mdp: MDP) -> dict[str, Any]:
    transition = mdp.transition
    if (array := transition.as_array()) is not None:
        return {"dense": array}
    if (tables := stored_tables.stock_arrays(transition)) is not None:
        return tables
    factors = transition.as_factors()
    if factors is not None and tuple(size for *_, size in factors) == mdp.state_shape:
        arrays: dict[str, Any] = {}
        for axis, (index, matrix, _) in enumerate(factors):
            arrays |= {f"factors/{axis}/index": index.astype(np.int32)}
            arrays |= {f"factors/{axis}/matrix": matrix}
        return arrays
    if (matrix := tabulation.matrix_of(mdp, MAX_COMPUTED)) is None:
        raise _too_large(mdp)
    return {
        "entries/rows": matrix.tocoo().row.astype(np.int32),
        "entries/successors": matrix.indices.astype(np.int32),
        "entries/probabilities": matrix.data.astype(mdp.dtype),
    }


def _too_large(mdp: MDP) -> ValueError:
    return ValueError(
        f"this model computes its transitions, and a file holds no code; for {mdp.num_states:,} "
        f"states and {mdp.num_actions:,} actions a table of them is too large to make, so keep the "
        "code that builds the model, and save its results"
    )


def read_model(contents: Contents, batch: tuple[int, ...], states: Space, actions: Space) -> MDP:
    """Build the model anew, with every check that a user's arrays get."""
    members = [_member(contents, f"{i}/", states, actions) for i in range(math.prod(batch))]
    if not batch:
        return members[0]
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), stack(members))


def _member(contents: Contents, folder: str, states: Space, actions: Space) -> MDP:
    rewards = contents.array(f"{folder}rewards", "f", (states.size, actions.size))
    options: Any = {name: contents.optional(folder + name, kind) for name, kind in _OPTIONS.items()}
    rounding = contents.array(f"{folder}rounding", "f", (3,))
    if not np.all(rounding >= 0):
        raise ValueError(f"the array {folder}rounding holds a negative number or NaN")
    parts = _parts(contents, folder, rewards, states, options)._replace(averaging=(*rounding[1:],))
    options |= stored_extras.timing_options(contents, folder, rewards.shape)
    mdp = MDP._build(parts, options | {"states": states, "actions": actions})
    mdp = stored_extras.with_other_fields(contents, folder, mdp)
    # The bound must still cover the rounding that went into the saved numbers.
    rows = np.maximum(np.asarray(mdp.rounding.rows), rounding[0]).astype(mdp.dtype)
    mdp = dataclasses.replace(mdp, rounding=Rounding(to_device(rows), *mdp.rounding[1:]))
    if f"{folder}realised/rows" not in contents:
        return stored_tables.with_payments(contents, folder, mdp)
    return with_listing(mdp, _listing(contents, f"{folder}realised/", mdp))


def _parts(
    contents: Contents, folder: str, rewards: np.ndarray, states: Space, options: dict[str, Any]
) -> inputs.Parts:
    if f"{folder}dense" in contents:
        return inputs.dense(contents.array(f"{folder}dense", "f"), rewards)
    if f"{folder}stock/orders" in contents:
        return inputs.Parts(stored_tables.read_stock(contents, folder, rewards.shape), rewards)
    if f"{folder}factors/0/index" in contents:
        factors = [f"{folder}factors/{axis}" for axis in range(len(states.axes))]
        indices = [contents.array(f"{factor}/index", "iu", rewards.shape) for factor in factors]
        matrices = [contents.optional(f"{factor}/matrix", "f", (None, None)) for factor in factors]
        return inputs.factored(indices, matrices, rewards, states)
    places = (contents.array(f"{folder}entries/{name}", "iu") for name in ("rows", "successors"))
    entries = contents.array(f"{folder}entries/probabilities", "f"), tuple(places)
    return inputs.sparse(entries, rewards, options["mask"], options["terminal"])


def _listing(contents: Contents, folder: str, mdp: MDP) -> Listing:
    rows = contents.indices(f"{folder}rows", (None,), range(mdp.rewards.size))
    successors = contents.indices(f"{folder}successors", rows.shape, range(-1, mdp.num_states))
    rewards, weights = (contents.array(folder + x, "f", rows.shape) for x in ("rewards", "weights"))
    if not np.all(np.isfinite(rewards) & np.isfinite(weights) & (weights > 0)):
        raise ValueError("realised rewards must be finite, and their weights positive")
    return Listing(rows, successors, rewards.astype(mdp.dtype), weights.astype(mdp.dtype))
