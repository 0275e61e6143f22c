"""The GPyTorch model behind `Interpolator`. Importing it loads torch."""

import numpy as np
import torch

from pymc_scientist.numerics.gp_fitting import eager_gpytorch, gpytorch, log_scale, maximise

_JITTER = 1e-12
_INDEPENDENT_OUTPUTS = 3  # about how many the outputs of a solver are worth, against the priors


class SharedKernelGP(gpytorch.models.GP):
    """The prior of each output, at unit amplitude."""

    def __init__(self, lengths: np.ndarray) -> None:
        super().__init__()
        kernels, normal = gpytorch.kernels, gpytorch.priors.NormalPrior
        self.smooth = kernels.RQKernel(
            ard_num_dims=len(lengths),
            lengthscale_constraint=log_scale(),
            alpha_constraint=log_scale(),
        )
        self.trend = kernels.LinearKernel(variance_constraint=log_scale())
        # The logs of the nugget everywhere, of that at a remoteness of one, and of its power.
        self.nugget = torch.nn.Parameter(torch.tensor([-14.0, -10.0, 1.2]))
        self.double()
        typical = torch.tensor(np.log(lengths))
        self.smooth.initialize(raw_lengthscale=typical[None].clone())
        self.trend.raw_variance.data.fill_(-3.0)
        spreads = torch.tensor([6.0, 5.0, 0.3])
        self.register_prior("nuggets", normal(self.nugget.data.clone(), spreads), "nugget")
        self.register_prior("tails", normal(0.0, 1.5), lambda m: m.smooth.raw_alpha)
        self.register_prior("slopes", normal(-3.0, 3.0), lambda m: m.trend.raw_variance)
        self.register_prior("length", normal(0.0, 2.0), lambda m: m.stretch(typical).mean())
        self.register_prior(
            "lengths", normal(0.0, 1.0), lambda m: m.stretch(typical) - m.stretch(typical).mean()
        )

    def stretch(self, typical: torch.Tensor) -> torch.Tensor:
        return self.smooth.raw_lengthscale - typical

    def kernel(self, x1: torch.Tensor, x2: torch.Tensor, diag: bool = False) -> torch.Tensor:
        terms = (term(x1, x2, diag=diag).to_dense() for term in (self.smooth, self.trend))
        return sum(terms, x1.new_ones(()))

    def noise(self, remoteness: torch.Tensor) -> torch.Tensor:
        everywhere, remote, power = self.nugget.exp()
        return _JITTER + everywhere + remote * remoteness.clamp(min=1e-30) ** power

    def forward(
        self, x: torch.Tensor, remoteness: torch.Tensor
    ) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.kernel(x, x) + self.noise(remoteness).diag()
        return gpytorch.distributions.MultivariateNormal(
            x.new_zeros(len(x)), gpytorch.linear_operator.to_linear_operator(covariance)
        )

    def log_posterior(
        self, x: torch.Tensor, targets: torch.Tensor, remoteness: torch.Tensor
    ) -> torch.Tensor:
        """Of the hyperparameters, with the amplitude at its best value."""
        covariance = self(x, remoteness).lazy_covariance_matrix
        squares, log_determinant = covariance.inv_quad_logdet(targets, logdet=True)
        fit = -0.5 * (len(x) * squares.log() + log_determinant)
        priors = (prior.log_prob(value(m)).sum() for _, m, prior, value, _ in self.named_priors())
        return sum(priors, min(targets.shape[1], _INDEPENDENT_OUTPUTS) * fit)


def learn(
    x: np.ndarray, targets: np.ndarray, remoteness: np.ndarray, lengths: np.ndarray, iterations: int
) -> dict[str, np.ndarray]:
    """The hyperparameters, by name."""
    data = [torch.tensor(array) for array in (x, targets, remoteness)]
    with eager_gpytorch():
        model = SharedKernelGP(lengths)
        if iterations and targets.any():
            maximise(lambda: model.log_posterior(*data) / len(x), model, iterations)
    return {name: value.detach().numpy().copy() for name, value in model.named_parameters()}


class Posterior:
    """The model given its data, with one factorisation for all outputs."""

    def __init__(
        self,
        x: np.ndarray,
        targets: np.ndarray,
        remoteness: np.ndarray,
        hyperparameters: dict[str, np.ndarray],
    ) -> None:
        self.x = torch.tensor(x)
        with eager_gpytorch():
            self.model = SharedKernelGP(np.ones(x.shape[1])).requires_grad_(False)
            self.model.initialize(**{k: torch.tensor(v) for k, v in hyperparameters.items()})
            prior = self.model(self.x, torch.tensor(remoteness))
            self.root = prior.lazy_covariance_matrix.cholesky().to_dense()
            self.white_targets = self._whitened(torch.tensor(targets))
            self.nugget = self.model.noise(self.x.new_zeros(()))

    def _whitened(self, columns: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(self.root, columns, upper=False)

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with eager_gpytorch():
            new = torch.tensor(x)
            white = self._whitened(self.model.kernel(self.x, new))
            variance = self.model.kernel(new, new, diag=True) - white.square().sum(0)
            sd = (variance.clamp(min=0) + self.nugget).sqrt()
            return (white.T @ self.white_targets).numpy(), sd.numpy()

    def precision(self) -> np.ndarray:
        with eager_gpytorch():
            return torch.cholesky_inverse(self.root).numpy()
