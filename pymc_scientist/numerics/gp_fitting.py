"""Learning the kernels and noise of `GaussianProcesses` by marginal likelihood, in GPyTorch."""

import warnings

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
    from linear_operator.operators import LowRankRootLinearOperator

_JITTER = 1e-9
_VALUES = 3000
_OVERFLOW = 300


class _Marginal(gpytorch.models.GP):
    """The distribution of k independent outputs at the training inputs."""

    def __init__(self, inducing: np.ndarray, noise_weights: np.ndarray, bumps: int) -> None:
        super().__init__()
        (outputs, _), dimensions = noise_weights.shape, inducing.shape[1]
        self.typical_length = np.log(2 * np.sqrt(dimensions))
        self.kernel = gpytorch.kernels.MaternKernel(
            ard_num_dims=dimensions,
            batch_shape=torch.Size([outputs]),
            lengthscale_constraint=gpytorch.constraints.Positive(torch.exp, torch.log),
        )
        self.kernel.raw_lengthscale.data.fill_(self.typical_length)
        self.inducing, self.bumps = torch.as_tensor(inducing), bumps
        # Of the Matern term, the linear trend and the quadratic one.
        self.log_amplitudes = torch.nn.Parameter(torch.tensor([[-1.0, 0.0, -1.5]] * outputs))
        self.noise_weights = torch.nn.Parameter(torch.as_tensor(noise_weights))
        terms = trend_features(inducing).shape[1]
        self.trend_group = [1] * (1 + dimensions) + [2] * (terms - 1 - dimensions)
        self.double()

    def inducing_root(self) -> torch.Tensor:
        covariance = self.kernel(self.inducing).to_dense()
        return torch.linalg.cholesky(covariance + _JITTER * torch.eye(len(self.inducing)).double())

    def forward(
        self, x: torch.Tensor, trend: torch.Tensor, noise: torch.Tensor, log_factor: torch.Tensor
    ) -> gpytorch.distributions.MultivariateNormal:
        amplitudes, cross = self.log_amplitudes.exp(), self.kernel(self.inducing, x).to_dense()
        smooth = torch.linalg.solve_triangular(self.inducing_root(), cross, upper=False).mT
        features = [smooth * amplitudes[:, :1, None], trend * amplitudes[:, None, self.trend_group]]
        # Past its upper limit the noise keeps a gradient, or a long step would strand it there.
        logs = (self.noise_weights @ noise.T).clamp(LOG_NOISE_RANGE[0], _OVERFLOW)
        variance = (logs + log_factor).exp()
        covariance = LowRankRootLinearOperator(torch.cat(features, 2)).add_diagonal(variance)
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(variance), covariance)

    def log_prior(self) -> torch.Tensor:
        lengths = ((self.kernel.raw_lengthscale - self.typical_length) / 1.2).square().sum()
        # Terms that the data do not ask for fade away, rather than fit noise.
        amplitudes = ((self.log_amplitudes + 8) / 3).square().sum()
        # Heavy tails let the noise follow a few features closely, and ignore the others.
        slopes = (self.noise_weights[:, 1 : -self.bumps] / 0.4).square().log1p().sum()
        bumps = (self.noise_weights[:, -self.bumps :] / 0.25).square().log1p().sum()
        return -0.5 * (lengths + amplitudes) - slopes - 1.5 * bumps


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
    x = inputs[:, :dimensions]
    centre, scale = y.mean(0), np.where(np.ptp(y, axis=0) > 0, y.std(0), 1.0)
    targets = (y - centre) / scale
    inducing = spread_subset(x, min(32 + 12 * dimensions, 96), rng)
    bumps = Bumps.over(x, int(np.clip(len(x) // 8, 2, 24)), rng)
    trend, noise = trend_features(x), noise_features(inputs, bumps)
    noise_weights = np.zeros((y.shape[1], noise.shape[1]))
    residuals = targets - Ridge.fit(trend[:, 1:], targets).held_out
    noise_weights[:, 0] = np.log(np.median(residuals**2, axis=0) + 1e-10)
    data = [torch.as_tensor(a) for a in (x, trend, noise, np.log(noise_factor + np.zeros(len(x))))]

    # A few hundred rows settle the hyperparameters; all rows then condition the processes.
    rows = rng.permutation(len(x))[: max(400, _VALUES // y.shape[1])]
    data, targets = [tensor[rows] for tensor in data], targets[rows]

    with isolated_torch(), gpytorch.settings.lazily_evaluate_kernels(False):
        model = _Marginal(inducing, noise_weights, len(bumps.centres))
        parameters = list(model.parameters())

        def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
            vector_to_parameters(torch.tensor(vector), parameters)
            try:
                fit = model(*data).log_prob(torch.as_tensor(targets.T)).sum()
            except RuntimeError:  # a trial step made a matrix singular; L-BFGS steps back
                return 1e12, np.zeros_like(vector)
            value = -(fit + model.log_prior()) / np.sqrt(len(rows))
            gradient = torch.cat([g.ravel() for g in torch.autograd.grad(value, parameters)])
            return value.item(), gradient.numpy()

        start = parameters_to_vector(parameters).detach().numpy()
        with warnings.catch_warnings(action="ignore"):  # about jitter, at the same trial steps
            best = minimize(
                loss,
                start,
                jac=True,
                method="L-BFGS-B",
                bounds=[(value - 12, value + 12) for value in start],
                options={"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-5},
            )
        vector_to_parameters(torch.tensor(best.x), parameters)
        model.requires_grad_(False)
        amplitudes = model.log_amplitudes.exp().numpy()
        prior = GaussianProcesses(
            centre,
            scale,
            inducing,
            model.kernel.lengthscale[:, 0].numpy(),
            amplitudes[:, 0],
            torch.linalg.inv(model.inducing_root()).mT.numpy(),
            amplitudes[:, model.trend_group],
            bumps,
            model.noise_weights.numpy(),
            weights=np.empty(0),
            root=np.empty(0),
        )
    return prior.conditioned(inputs, y, noise_factor)
