"""Fit the states and the output weights together, and estimate the variances that weigh them.

The loss is   sum (x - y)^2 / R  +  sum r^2 / Q  +  sum w^2 / P,   for measurements y with
noise R, multistep residuals r = A x - B f(x; w) with model error Q, and a prior P on the
weights. A Gauss-Newton step is solved for the residuals' multipliers: with G = dr/dx, the
matrix C = G R G' + Q is banded, and whitening by it leaves a small ridge regression for w.
This form stays well conditioned as Q goes to zero, where the states become a solution of
the differential equation, and its cost is linear in the number of nodes.

R and Q are sums of known shapes with unknown sizes. Each size is multiplied by the ratio
of the squared multipliers seen to those expected (Fellner-Schall), which maximises the
marginal likelihood. The expectation comes from solving for a few random right-hand sides.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, cholesky_banded
from scipy.linalg.lapack import dtbtrs

from discover.network.gated import GatedNetwork
from discover.network.grid import Scaling, TimeGrid
from discover.network.schemes import Scheme

LEAST_VARIANCE = 1e-12  # of a scaled state: any less, and the banded Cholesky factor is mostly rounding
_PROBES = 6  # each sums over all the nodes, so a few fix an expectation to some per cent
_FREEDOM = 1e4  # variance of a step at an unmeasured node, over the others: free, yet well conditioned
_LARGEST_CHANGE = 30.0  # of a variance in one step, since the update holds only near the present sizes


@dataclass(frozen=True)
class Variances:
    """Sizes, each (2, states). Row 0 is constant; row 1 grows with the state or its slope."""

    noise: np.ndarray
    drift: np.ndarray

    def at(self, shapes: Variances) -> tuple[np.ndarray, np.ndarray]:
        return (self.noise[:, None] * shapes.noise).sum(0), (self.drift[:, None] * shapes.drift).sum(0)


@dataclass(frozen=True)
class Iterate:
    """The state of training. `priors` is (units, states): a weight's variance, 0 if unused."""

    grid: TimeGrid
    scaling: Scaling
    states: np.ndarray
    network: GatedNetwork
    priors: np.ndarray
    variances: Variances

    def slopes(self) -> np.ndarray:
        return self.network(self.states)

    def loosened(self, factor: float) -> Iterate:
        """With the variance of the model's error multiplied by `factor`."""
        return replace(self, variances=Variances(self.variances.noise, self.variances.drift * factor))

    def holding(self, network: GatedNetwork) -> Iterate:
        """With a network whose weights are to stay as they are."""
        return replace(self, network=network, priors=np.zeros(network.output.shape))

    def variance_shapes(self, slopes: np.ndarray) -> Variances:
        """Shapes (2, nodes, states) of the noise at a node and the drift over the step after it."""
        grid, sizes = self.grid, self.states - self.scaling.zero
        noise = np.array([np.ones_like(sizes), sizes**2]) / grid.counts.clip(1)
        speeds = slopes**2 + np.roll(slopes, -1, axis=0) ** 2
        speeds /= speeds.mean(axis=0) + 1e-300
        widths = grid.widths * np.count_nonzero(grid.sampled) / grid.widths.sum()
        return Variances(noise, np.array([np.ones_like(speeds), speeds]) * widths[:, None])


class JointFit:
    """Gauss-Newton steps on one grid."""

    def __init__(self, grid: TimeGrid, scheme: Scheme, random: np.random.Generator):
        self.random = random
        self.stencils = scheme.stencils(grid.times, grid.runs)
        self.differences = self.stencils.matrix(self.stencils.alpha)
        self.quadrature = self.stencils.matrix(self.stencils.beta)
        self.seen = grid.counts > 0

    def step(self, iterate: Iterate) -> Iterate:
        """One step in the states and the free weights, then one in the variances."""
        states, network = iterate.states, iterate.network
        hidden, output = network.hidden(states), network.output
        shapes = iterate.variance_shapes(hidden @ output)
        shapes = replace(shapes, drift=shapes.drift[:, self.stencils.ends - 1])
        noise, drift = iterate.variances.at(shapes)
        freedom = min(_FREEDOM * max(noise.mean(), drift.mean()), 1.0)
        spread = np.where(self.seen, noise, freedom)
        anchors = np.where(self.seen, iterate.grid.values, states)

        coupling = self.coupling(network.jacobian(states))
        factor = _banded_cholesky(coupling, spread.ravel(), drift.ravel())
        free = iterate.priors > 0
        integrals = self.quadrature @ hidden
        target = self.differences @ states - integrals @ (output * ~free)
        target = target.ravel() + coupling @ (anchors - states).ravel()
        weights, multipliers = self._solve(factor, integrals, iterate.priors, target)
        pulls = (coupling.T @ multipliers).reshape(*states.shape, -1)
        state_step = anchors - spread * pulls[..., 0] - states
        weight_step = np.zeros_like(output)
        weight_step[free] = weights - output[free]

        def loss(share: float) -> float:
            moved, trial = states + share * state_step, output + share * weight_step
            residuals = self.differences @ moved - self.quadrature @ (network.hidden(moved) @ trial)
            misfit = np.sum((moved - anchors) ** 2 / noise, where=self.seen)
            ridge = np.sum(trial[free] ** 2 / iterate.priors[free])
            return float(misfit + np.sum(residuals**2 / drift) + ridge)

        before = loss(0.0)
        for share in (1.0, 0.4, 0.1, 0.02, 0.0):
            if loss(share) <= before:
                break
        sizes = iterate.variances
        multipliers = multipliers.reshape(*drift.shape, -1)
        variances = Variances(
            _updated(sizes.noise, shapes.noise * self.seen, pulls, share),
            _updated(sizes.drift, shapes.drift, multipliers, share),
        )
        network = replace(network, output=output + share * weight_step)
        return replace(iterate, states=states + share * state_step, network=network, variances=variances)

    def coupling(self, jacobians: np.ndarray) -> sparse.bsr_array:
        """G, the derivative of the residuals by the states, both ordered by time."""
        stencils, size = self.stencils, jacobians.shape[1]
        blocks = -stencils.beta[..., None, None] * jacobians[stencils.nodes]
        blocks += stencils.alpha[..., None, None] * np.eye(size)
        layout = (stencils.nodes.ravel(), self.differences.indptr)
        return sparse.bsr_array((blocks.reshape(-1, size, size), *layout))

    def _solve(
        self, factor: np.ndarray, integrals: np.ndarray, priors: np.ndarray, target: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The free weights, and the multipliers: column 0 for the data, the rest for probes."""
        units, equations = np.nonzero(priors)
        count, size = len(units), priors.shape[1]
        design = np.zeros((count + 1, len(integrals), size))
        design[np.arange(count), :, equations] = (integrals[:, units] * priors[units, equations] ** 0.5).T
        design[count] = target.reshape(-1, size)
        white = dtbtrs(factor, design.reshape(count + 1, -1).T, uplo="L", overwrite_b=True)[0]
        columns = white[:, :count]
        targets = np.column_stack([white[:, count], self.random.normal(size=(len(white), _PROBES))])
        pseudo = np.column_stack([np.zeros(count), self.random.normal(size=(count, _PROBES))])
        gram = columns.T @ columns
        gram[np.diag_indices(count)] += 1 + 1e-13 * gram.diagonal()
        solution = cho_solve(cho_factor(gram), columns.T @ targets + pseudo)
        multipliers = dtbtrs(factor, targets - columns @ solution, uplo="L", trans="T")[0]
        return solution[:, 0] * priors[units, equations] ** 0.5, multipliers


def _banded_cholesky(coupling: sparse.bsr_array, spread: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """The lower factor of G R G' + Q, in LAPACK's band storage."""
    size = coupling.blocksize[0]
    scaled = coupling.copy()
    scaled.data *= np.sqrt(spread).reshape(-1, 1, size)[scaled.indices]
    product = (scaled @ scaled.T).tocoo()
    lower = product.row >= product.col
    depths = (product.row - product.col)[lower]
    band = np.zeros((depths.max() + 1, len(drift)), order="F")
    band[depths, product.col[lower]] = product.data[lower]
    band[0] += drift + 1e-13 * band[0]
    return cholesky_banded(band, lower=True, overwrite_ab=True)


def _updated(sizes: np.ndarray, shapes: np.ndarray, pulls: np.ndarray, trust: float) -> np.ndarray:
    seen = np.sum(shapes * pulls[..., 0] ** 2, axis=1)
    expected = np.sum(shapes * np.mean(pulls[..., 1:] ** 2, axis=-1), axis=1)
    ratios = ((seen + 1e-300) / (expected + 1e-300)).clip(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
    return (sizes * ratios**trust).clip(LEAST_VARIANCE)
