"""Layout of a small graph in the plane, by stress majorisation from several seeded starts."""

from __future__ import annotations

import numpy as np

_START_COUNT = 40
_ITERATION_COUNT = 120
_CROSSING_COST = 0.5  # in units of the stress, which sums squared relative errors of distances
_SIBLING_DISTANCE = 0.7  # of the graph distance: two edges of equal length then meet at a right angle
_CLEARANCE = 0.6  # of the mean edge length: a node closer than this to another's edge costs up to 4 crossings


def compute_layout(
    node_count: int, edges: np.ndarray, lengths: np.ndarray, siblings: list[tuple[int, int]], flow: np.ndarray
) -> np.ndarray:
    """Return positions with shape (node_count, 2), centred on the origin and with the longest axis horizontal.

    `edges` holds node indices with shape (edge_count, 2), and `lengths` the target length of each edge. Each pair
    of `siblings` is drawn closer together. The layout is mirrored so that nodes with a larger `flow` tend to the right.
    """
    targets = _compute_graph_distances(node_count, edges, lengths)
    for first, second in {tuple(sorted(pair)) for pair in siblings}:
        targets[[first, second], [second, first]] *= _SIBLING_DISTANCE
    weights = 1 / (targets + np.diag(np.full(node_count, np.inf))) ** 2
    inverse_laplacian = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights)
    layouts = np.random.default_rng(0).normal(size=(_START_COUNT, node_count, 2))
    for _ in range(_ITERATION_COUNT):  # the Guttman transform, which never increases the stress
        ratios = weights * targets / np.maximum(_compute_distances(layouts), 1e-9)
        layouts = inverse_laplacian @ (ratios.sum(axis=2)[..., None] * layouts - ratios @ layouts)
    stresses = (weights * (_compute_distances(layouts) - targets) ** 2).sum(axis=(1, 2)) / 2
    clearance = _CLEARANCE * lengths.mean()
    overlap_costs = [_compute_overlap_cost(layout, edges, clearance) for layout in layouts]
    positions = _move_nodes_off_edges(layouts[np.argmin(stresses + overlap_costs)], edges, clearance)
    positions = positions @ np.linalg.svd(positions, full_matrices=False)[2].T
    if positions[:, 0] @ flow < 0:
        positions[:, 0] *= -1
    return np.asarray(positions - (positions.min(axis=0) + positions.max(axis=0)) / 2)


def _compute_distances(layouts: np.ndarray) -> np.ndarray:
    """Return Euclidean distances with shape (layout_count, node_count, node_count)."""
    points = layouts[..., 0] + 1j * layouts[..., 1]
    return np.asarray(np.abs(points[:, :, None] - points[:, None]))


def _compute_graph_distances(node_count: int, edges: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the shortest path lengths, by Floyd-Warshall. Unconnected nodes get a finite distance."""
    distances = np.where(np.eye(node_count, dtype=bool), 0.0, np.inf)
    distances[edges[:, 0], edges[:, 1]] = distances[edges[:, 1], edges[:, 0]] = lengths
    for node in range(node_count):
        distances = np.minimum(distances, distances[:, node, None] + distances[node])
    is_connected = np.isfinite(distances)
    return np.where(is_connected, distances, 0.5 * distances[is_connected].max() + 1.5 * lengths.mean())


def _compute_edge_coordinates(points: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two complex arrays with shape (edge_count, node_count), for the complex `points`.

    The first has each node in coordinates that map the edge to [0, 1]. The second has its displacement from the
    nearest point of the edge, which is zero for the edge's own nodes.
    """
    starts, vectors = points[edges[:, 0], None], (points[edges[:, 1]] - points[edges[:, 0]])[:, None]
    coordinates = (points - starts) / vectors
    displacements = (coordinates - coordinates.real.clip(0, 1)) * vectors
    np.put_along_axis(displacements, edges, 0, axis=1)
    return coordinates, displacements


def _compute_intrusions(displacements: np.ndarray, clearance: float) -> np.ndarray:
    """Return the fraction of `clearance` by which each node is too close to each edge that is not its own."""
    return np.where(displacements == 0, 0, np.maximum(1 - np.abs(displacements) / clearance, 0))


def _compute_overlap_cost(positions: np.ndarray, edges: np.ndarray, clearance: float) -> float:
    """Return the cost of edges that cross, and of nodes within `clearance` of an edge."""
    coordinates, displacements = _compute_edge_coordinates(positions @ [1, 1j], edges)
    separates_ends = coordinates.imag[:, edges[:, 0]] * coordinates.imag[:, edges[:, 1]] < -1e-9
    crossing_count = (separates_ends & separates_ends.T).sum() / 2
    return float(_CROSSING_COST * (crossing_count + 4 * _compute_intrusions(displacements, clearance).sum()))


def _move_nodes_off_edges(positions: np.ndarray, edges: np.ndarray, clearance: float) -> np.ndarray:
    """Return `positions` with each node and any edge within `clearance` of it moved apart, which stress ignores."""
    points = positions @ [1, 1j]
    for _ in range(_ITERATION_COUNT):
        displacements = _compute_edge_coordinates(points, edges)[1]
        steps = 0.05 * clearance * _compute_intrusions(displacements, clearance) * np.exp(1j * np.angle(displacements))
        points = points + steps.sum(axis=0)
        np.subtract.at(points, edges, steps.sum(axis=1)[:, None] / 2)
    return np.column_stack([points.real, points.imag])
