"""SuperLU (Demmel et al. 1999) through SciPy, priced from the chain's graph."""

from typing import Any, ClassVar

import numpy as np
from jax.typing import ArrayLike
lazy from scipy import sparse
lazy from scipy.sparse import csgraph, linalg

from jaxdp._internal.backends import xp
from jaxdp._internal.memory import host_bytes
from jaxdp.linear.band_lu import reach
from jaxdp.linear.base import DirectSolver
from jaxdp.linear.dense_lu import MAX_DENSE, dense_work
from jaxdp.linear.system import System, Vector

# Up to this many states, a dense factorisation is quicker than building sparse matrices.
_SMALL = 200


class SparseLU(DirectSolver):
    on_host: ClassVar[bool] = True

    def suits(self, system: System) -> bool:
        return system.size > _SMALL and system.chain.mean_successors() is not None

    def cost(self, system: System) -> ArrayLike:
        return xp.minimum(
            _least_work(system, system.chain.mean_successors()), dense_work(system.size)
        )

    def price(self, system: System) -> ArrayLike:
        if (probabilities := _probabilities(system)) is None:
            return np.inf
        if _is_dense(probabilities):
            return dense_work(system.size)
        return _least_work(system, probabilities.nnz / system.size) + _fill_work(probabilities)

    def solve(self, system: System, target: Vector) -> Vector:
        probabilities: Any = _probabilities(system)
        scaled = sparse.diags_array(system.discounts.astype(float)) @ probabilities
        matrix = sparse.eye_array(system.size) - (scaled.T if system.transposed else scaled)
        if _is_dense(probabilities):
            return np.linalg.solve(matrix.toarray(), target)
        fill = min(max(30, MAX_DENSE**2 / matrix.nnz), host_bytes() / 48 / matrix.nnz)
        if fill < 3:
            raise MemoryError("no room for the factors")
        # Minimum degree halves the factors of a grid, but takes quadratic time over a hub.
        ordering = "COLAMD" if _hubs(probabilities + probabilities.T).any() else "MMD_AT_PLUS_A"
        # With nothing dropped this is the exact LU, but one whose memory has a cap. The matrix is
        # diagonally dominant, so it needs no pivoting. With the default `relax`, minimum degree
        # has taken 500 times as long.
        options = {"drop_tol": 0, "diag_pivot_thresh": 0, "panel_size": 2, "relax": 1}
        factors = linalg.spilu(matrix.tocsc(), fill_factor=fill, permc_spec=ordering, **options)
        solution = factors.solve(target.astype(float))
        if not np.abs(matrix @ solution - target).max() <= 1e-9 * np.abs(solution).max():
            raise MemoryError("the factors met their cap")
        return solution


def _least_work(system: System, successors: Any) -> Any:
    """With no dense blocks. It is several times the work of `price`, which so adds little."""
    each = 4000 + 1000 * successors + 20 * min(reach(system) or 0, 400)
    return float(system.size) * each + 6e6


def _probabilities(system: System) -> sparse.csr_array | None:
    return system.chain.to_scipy(max(MAX_DENSE**2, 64 * system.size))


def _is_dense(matrix: sparse.csr_array) -> bool:
    return matrix.shape[0] <= MAX_DENSE and matrix.nnz > matrix.shape[0] ** 2 / 50


def _hubs(links: sparse.csr_array) -> np.ndarray:
    """States with far more neighbours than most, such as one that every other may reset to."""
    degrees = np.diff(links.indptr)
    return degrees > 10 * degrees.mean()


def _fill_work(probabilities: sparse.csr_array) -> float:
    """Estimate the work on the blocks that elimination leaves dense (George 1973).

    The widest front of a breadth-first order (Cuthill and McKee 1969) separates the graph. It is a
    few states on a corridor however they are numbered, a side of a grid, and most of a random
    graph. A long graph needs a separator for each stretch in which a front grows to that width.
    """
    links = (probabilities + probabilities.T).tocsr()
    if (hubs := _hubs(links)).any():
        links = links[~hubs][:, ~hubs]
    size = links.shape[0]
    order = csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)[::-1]
    place = np.empty(size, np.int32)
    place[order] = np.arange(size)
    earliest = place.copy()
    np.minimum.at(earliest, links.tocoo().row, place[links.indices])
    fronts = (place - earliest)[order]
    starts, widest = np.flatnonzero(fronts == 0), fronts.argmax()
    start = starts[starts <= widest][-1]
    stretch = 1 + np.argmax(2 * fronts[start:] >= fronts[widest])
    # Trees have wide fronts too, but only cycles cause fill.
    cycles = (links.nnz - np.count_nonzero(links.diagonal())) // 2 - size + len(starts)
    width = float(min(fronts[widest], cycles) + np.count_nonzero(hubs))
    return width**3 * max(1, size / stretch / 4)
