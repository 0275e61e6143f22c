"""The Gaussian process of noisy outputs: defined, fitted and conditioned in GPyTorch.

    y_k(x) = trend_k(x) + matern_k(x) + noise,    log var(noise) = w_k . noise_features(x)

for inputs x (n, d + e) and k independent outputs. The Matern term is carried by inducing points,
so the covariance has low rank and the cost is linear in the data. `GaussianProcesses` is the
conditioned model, frozen into arrays.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from pymc_scientist.numerics.gaussian_process import (
    LOG_NOISE_RANGE,
    Bumps,
    GaussianProcesses,
    noise_features,
    spread_subset,
    trend_features,
)
from pymc_scientist.numerics.ridge import Ridge
from pymc_scientist.numerics.torch_settings import isolated_torch

with warnings.catch_warnings(action="ignore"):  # GPyTorch calls a function that torch deprecates
    import gpytorch
    from gpytorch.models.exact_prediction_strategies import LinearPredictionStrategy
    from linear_operator.operators import (
        DiagLinearOperator,
        LowRankRootLinearOperator,
        MatmulLinearOperator,
    )

_JITTER = 1e-9
_VALUES = 3000
_OVERFLOW = 300


def log_scale() -> gpytorch.constraints.Positive:
    """The constraint under which a raw parameter is the logarithm of the value."""
    return gpytorch.constraints.Positive(torch.exp, torch.log)


@contextmanager
def eager_gpytorch() -> Iterator[None]:
    """Settings for small models: one thread, and no lazy kernels, checks or talk of jitter."""
    with (
        isolated_torch(),
        gpytorch.settings.lazily_evaluate_kernels(False),
        gpytorch.settings.debug(False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def maximise(
    objective: Callable[[], torch.Tensor],
    module: torch.nn.Module,
    iterations: int,
    stiffness: Mapping[torch.Tensor, float] | None = None,
) -> None:
    """Set a module's parameters by L-BFGS, each within 12 of where it starts.

    ``stiffness`` says how many times more sharply the objective pins down some of them.
    """
    parameters = list(module.parameters())
    scales = np.hstack([np.full(p.numel(), (stiffness or {}).get(p, 1.0)) for p in parameters])

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(torch.tensor(vector / scales), parameters)
        try:
            value = -objective()
        except RuntimeError:  # a trial step made a matrix singular; L-BFGS steps back
            return 1e12, np.zeros_like(vector)
        gradient = torch.cat([g.ravel() for g in torch.autograd.grad(value, parameters)])
        return value.item(), gradient.numpy() / scales

    start = parameters_to_vector(parameters).detach().numpy()
    best = minimize(
        loss,
        start * scales,
        jac=True,
        method="L-BFGS-B",
        bounds=np.add.outer(start, [-12, 12]) * scales[:, None],
        options={"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-5},
    )
    vector_to_parameters(torch.tensor(best.x / scales), parameters)


class HeavyTailedPrior(gpytorch.priors.Prior):
    """(1 + (x / scale) ** 2) ** -power: a Student's t, up to a constant."""

    def __init__(self, scale: float, power: float) -> None:
        torch.nn.Module.__init__(self)
        self.scale, self.power = scale, power

    def log_prob(self, x: torch.Tensor) -> torch.Tensor:
        return -self.power * (x / self.scale).square().log1p()

    def precision(self, x: torch.Tensor) -> torch.Tensor:
        """Of the normal prior that pulls on x as strongly."""
        return 2 * self.power / (self.scale**2 + x.square())


class TrendAndMatern(gpytorch.kernels.Kernel):
    """A quadratic trend plus a Matern 5/2 term. It reads `trend_features` of the inputs."""

    def __init__(self, inducing: np.ndarray, outputs: int) -> None:
        super().__init__(batch_shape=torch.Size([outputs]))
        self.inducing, self.dimensions = torch.as_tensor(inducing), inducing.shape[1]
        typical = float(np.log(2 * np.sqrt(self.dimensions)))
        self.matern = gpytorch.kernels.MaternKernel(
            ard_num_dims=self.dimensions,
            batch_shape=self.batch_shape,
            lengthscale_constraint=log_scale(),
        )
        self.matern.raw_lengthscale.data.fill_(typical)
        # Of the Matern term, the linear trend and the quadratic one.
        self.log_amplitudes = torch.nn.Parameter(torch.tensor([[-1.0, 0.0, -1.5]] * outputs))
        products = trend_features(inducing).shape[1] - 1 - self.dimensions
        self.trend_group = torch.tensor([1] * (1 + self.dimensions) + [2] * products)
        normal = gpytorch.priors.NormalPrior
        self.register_prior("lengths", normal(typical, 1.2), lambda m: m.matern.raw_lengthscale)
        # Terms that the data do not ask for fade away, rather than fit noise.
        self.register_prior("amplitudes", normal(-8.0, 3.0), lambda m: m.log_amplitudes)

    def features(self, trend: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A root (k, n, m) of the covariance, and the Cholesky factor at the inducing points."""
        count, amplitudes = len(self.inducing), self.log_amplitudes.exp()
        points = torch.cat([self.inducing, trend[:, 1 : 1 + self.dimensions]])
        inner, cross = self.matern(self.inducing, points).to_dense().tensor_split([count], dim=2)
        root = torch.linalg.cholesky(inner + _JITTER * torch.eye(count, dtype=inner.dtype))
        smooth = torch.linalg.solve_triangular(root, cross, upper=False).mT
        parts = [smooth * amplitudes[:, :1, None], trend * amplitudes[:, None, self.trend_group]]
        return torch.cat(parts, 2), root

    def forward(self, x1: torch.Tensor, x2: torch.Tensor, diag: bool = False, **_: Any) -> Any:
        left = self.features(x1)[0]
        if torch.equal(x1, x2):
            covariance = LowRankRootLinearOperator(left)
        else:
            covariance = MatmulLinearOperator(left, self.features(x2)[0].mT)
        return covariance.diagonal() if diag else covariance

    def prediction_strategy(self, *training: Any) -> LinearPredictionStrategy:
        return LinearPredictionStrategy(*training)


class LogLinearNoise(gpytorch.Module):
    """The noise variance of each row, from its `noise_features` and a known factor."""

    def __init__(self, features: np.ndarray, bumps: int, factor: np.ndarray, outputs: int) -> None:
        super().__init__()
        self.features, self.log_factor = torch.as_tensor(features), torch.as_tensor(np.log(factor))
        self.weights = torch.nn.Parameter(torch.zeros(outputs, features.shape[1]))
        # Heavy tails let the noise follow a few features closely, and ignore the others.
        self.register_prior("slopes", HeavyTailedPrior(0.4, 1), lambda m: m.weights[:, 1:-bumps])
        self.register_prior("bumps", HeavyTailedPrior(0.25, 1.5), lambda m: m.weights[:, -bumps:])

    @torch.no_grad()
    def debias(self) -> None:
        """Raise the level: a fit of k weights to n rows leaves the log variance k / n too low."""
        information = self.features.T @ self.features / 2
        priors = [prior.precision(of(self)) for _, _, prior, of, _ in self.named_priors()]
        precisions = torch.cat([torch.zeros_like(self.weights[:, :1]), *priors], dim=1)
        shares = torch.linalg.inv(information + precisions.diag_embed()) @ information
        self.weights[:, 0] += shares.diagonal(dim1=1, dim2=2).sum(1) / len(self.features)

    def forward(self, *_: Any, **__: Any) -> DiagLinearOperator:
        # Past its upper limit the noise keeps a gradient, or a long step would strand it there.
        highest = _OVERFLOW if self.training else LOG_NOISE_RANGE[1]
        logs = (self.weights @ self.features.T).clamp(LOG_NOISE_RANGE[0], highest)
        return DiagLinearOperator((logs + self.log_factor).exp())


class HeteroskedasticGP(gpytorch.models.ExactGP):
    """Standardised targets (n, k) at inputs (n, d + e), with a ``factor`` (n,) on their noise."""

    def __init__(
        self,
        inducing: np.ndarray,
        bumps: Bumps,
        inputs: np.ndarray,
        targets: np.ndarray,
        factor: np.ndarray,
    ) -> None:
        outputs, trend = targets.shape[1], trend_features(inputs[:, : inducing.shape[1]])
        noise = LogLinearNoise(noise_features(inputs, bumps), len(bumps.centres), factor, outputs)
        likelihood = gpytorch.likelihoods._GaussianLikelihoodBase(noise)
        super().__init__(torch.as_tensor(trend), torch.as_tensor(targets.T), likelihood)
        self.kernel, self.bumps = TrendAndMatern(inducing, outputs), bumps
        self.double()

    @classmethod
    def like(
        cls, process: GaussianProcesses, inputs: np.ndarray, y: np.ndarray, factor: Any = 1.0
    ) -> "HeteroskedasticGP":
        """With the hyperparameters of a frozen process, and outputs y (n, k) in their own units."""
        targets = (y - process.centre) / process.scale
        self = cls(process.inducing, process.bumps, inputs, targets, factor + np.zeros(len(y)))
        amplitudes = np.column_stack([process.amplitude, process.trend_scale[:, [0, -1]]])
        self.kernel.initialize(log_amplitudes=torch.tensor(amplitudes).log())
        self.kernel.matern.lengthscale = torch.tensor(process.lengthscale[:, None])
        self.likelihood.noise_covar.initialize(weights=torch.tensor(process.noise_weights))
        return self

    def forward(self, trend: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.kernel(trend)
        return gpytorch.distributions.MultivariateNormal(
            trend.new_zeros(covariance.shape[:-1]), covariance
        )

    def log_posterior(self) -> torch.Tensor:
        """Of the hyperparameters, for each row of data, summed over the outputs."""
        marginal = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        return marginal(self(*self.train_inputs), self.train_targets).sum()

    @torch.no_grad()
    def frozen(self, centre: np.ndarray, scale: np.ndarray) -> GaussianProcesses:
        """The posterior given its data, as that of the weights of the kernel's features."""
        self.eval()
        features, inducing_root = self.kernel.features(*self.train_inputs)
        noise = self.likelihood.noise_covar()
        precision_root = (LowRankRootLinearOperator(features) + noise).chol_cap_mat
        projected = features.mT @ noise.solve(self.train_targets[..., None])
        amplitudes = self.kernel.log_amplitudes.exp()
        return GaussianProcesses(
            centre,
            scale,
            self.kernel.inducing.numpy(),
            self.kernel.matern.lengthscale[:, 0].numpy(),
            amplitudes[:, 0].numpy(),
            torch.linalg.inv(inducing_root).mT.numpy(),
            amplitudes[:, self.kernel.trend_group].numpy(),
            self.bumps,
            self.likelihood.noise_covar.weights.detach().numpy(),
            weights=torch.cholesky_solve(projected, precision_root)[..., 0].numpy(),
            root=torch.linalg.inv(precision_root).mT.numpy(),
        )


def condition(
    process: GaussianProcesses,
    inputs: np.ndarray,
    y: np.ndarray,
    noise_factor: np.ndarray | float = 1.0,
) -> GaussianProcesses:
    """The posterior given outputs y (n, k), with the hyperparameters unchanged."""
    with eager_gpytorch():
        model = HeteroskedasticGP.like(process, inputs, y, noise_factor)
        return model.frozen(process.centre, process.scale)


def fit_gaussian_processes(
    inputs: np.ndarray,
    dimensions: int,
    y: np.ndarray,
    rng: np.random.Generator,
    *,
    noise_factor: np.ndarray | float = 1.0,
    iterations: int = 60,
) -> GaussianProcesses:
    """Fit outputs y (n, k).

    Parameters
    ----------
    inputs : ndarray, shape (n, d + e)
        Of about unit spread. The mean reads the first ``dimensions`` columns, the noise all.
    noise_factor : ndarray, shape (n,)
        A known factor on the noise variance of each row.
    iterations : int
        Of L-BFGS.
    """
    x, factor = inputs[:, :dimensions], noise_factor + np.zeros(len(y))
    centre, scale = y.mean(0), np.where(np.ptp(y, axis=0) > 0, y.std(0), 1.0)
    targets = (y - centre) / scale
    inducing = spread_subset(x, min(32 + 12 * dimensions, 96), rng)
    bumps = Bumps.over(x, int(np.clip(len(x) // 8, 2, 24)), rng)
    residuals = targets - Ridge.fit(trend_features(x)[:, 1:], targets).held_out
    level = np.log(np.median(residuals**2, axis=0) + 1e-10)

    # A few hundred rows settle the hyperparameters; all rows then condition the processes.
    rows = rng.permutation(len(x))[: max(400, _VALUES // y.shape[1])]
    with eager_gpytorch():
        model = HeteroskedasticGP(inducing, bumps, inputs[rows], targets[rows], factor[rows])
        noise = model.likelihood.noise_covar
        noise.weights.data[:, 0] = torch.as_tensor(level)
        # Every row tells of the noise, but only the few bends of a curve tell of the kernel.
        stiffness = {noise.weights: np.sqrt(len(rows) / 6)}
        maximise(lambda: model.log_posterior() * np.sqrt(len(rows)), model, iterations, stiffness)
        noise.debias()
        process = model.frozen(centre, scale)
    return process if len(rows) == len(x) else condition(process, inputs, y, factor)
