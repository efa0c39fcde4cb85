"""Share a sweep among the processes of `jax.distributed`. With only one, none of this costs."""

import contextlib
import hashlib
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Bool, Int
lazy from jax.experimental import multihost_utils


def several() -> bool:
    return jax.process_count() > 1


def share(turns: Int[np.ndarray, "*N"]) -> Bool[np.ndarray, "*N"]:
    """Which pieces of work fall to this process, when they are dealt out in turn."""
    return turns % jax.process_count() == jax.process_index()


def gather(array: np.ndarray) -> np.ndarray:
    """Take each row from the process that `share` gave it to."""
    count = jax.process_count()
    own = np.minimum(np.arange(0, len(array), count) + jax.process_index(), len(array) - 1)
    # As bytes, which JAX will not narrow.
    parts = _from_all(array[own].view(np.uint8)).view(array.dtype)
    return parts.swapaxes(0, 1).reshape(-1, *array.shape[1:])[: len(array)]


def agree(description: str) -> bool:
    """Whether every process gives the same text."""
    digest = np.frombuffer(hashlib.sha256(description.encode()).digest(), np.uint8)
    return not several() or bool(np.all(_from_all(digest) == digest))


def require_same(description: str) -> None:
    if not agree(description):
        raise ValueError("under jax.distributed, every process must run the same sweep")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait at the end for every process, and fail on all if any fails."""
    try:
        yield
    except Exception:
        in_any(True)
        raise
    if in_any(False):
        raise RuntimeError("the sweep failed in another process, whose error says why")


def in_any(flag: bool) -> bool:
    return bool(_from_all(np.int32(flag)).any()) if several() else flag


def _from_all(array: np.ndarray | np.generic) -> np.ndarray:
    # A collective gives up on a process that is slow. This waits for all that are alive.
    try:
        with multihost_utils.live_devices(jax.devices()) as alive:
            if len(alive) < jax.device_count():
                raise multihost_utils.ProcessFailureError(set(jax.devices()) - set(alive))
    except multihost_utils.ProcessFailureError as error:
        lost = ", ".join(map(str, sorted({x.process_index for x in error.failed_devices})))
        raise RuntimeError(
            f"process {lost} of the sweep has died; a store keeps the finished points, and the "
            "same sweep resumes from it"
        ) from None
    return np.asarray(multihost_utils.process_allgather(np.asarray(array)))
