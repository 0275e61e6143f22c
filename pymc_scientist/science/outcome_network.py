"""A density of outcomes given parameters and a design, which can go on learning from new runs.

The mean is a quadratic regression, and a network gives a mixture of Gaussians for what that leaves
and the chance that a run succeeds. The network starts as the regression's own Gaussian, and moves
away only as far as held-out runs approve. Counts get the mass of their unit cell.
"""

from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from pymc_scientist.numerics.ridge import with_products
from pymc_scientist.numerics.scaling import Scaler, is_count
from pymc_scientist.numerics.torch_settings import isolated_torch

_COMPONENTS = 3
_WIDTH = 64
_BATCH = 256
_FIRST_STEPS, _LATER_STEPS = 1000, 300
_HELD_OUT = 8  # every eighth run
_KNEE = 6.0  # in spreads from an outcome's median; beyond it the scale is logarithmic
_VALUES_AT_ONCE = 2**18


class OutcomeNetwork:
    """Of outcomes y (n, k), NaN where a run failed, given x (n, c). Use `fit` to make one."""

    def __init__(self, x: np.ndarray, y: np.ndarray, seed: int) -> None:
        ok = ~np.isnan(y[:, 0])
        self._scaler, self._ranges = Scaler.fit(x), _ranges(x)
        self._is_count = is_count(y[ok])
        low, self._centre, high = np.quantile(y[ok], [0.05, 0.5, 0.95], axis=0)
        self._spread = np.maximum((high - low) / 3.3, self._is_count)
        self._spread = np.where(self._spread > 0, self._spread, y[ok].std(0) + 1e-12)
        features = with_products(self._scaler(x[ok]))
        ridge = RidgeCV(np.geomspace(1e-6, 1e4, 11)).fit(features, self._warped(y[ok])[0])
        self._slopes = np.atleast_2d(ridge.coef_).T
        self._intercept = ridge.intercept_
        residuals = self._warped(y[ok])[0] - self._mean(self._scaler(x[ok]))
        covariance = np.atleast_2d(np.cov(residuals.T))
        covariance += np.diag(1e-12 + 0.01 * self._is_count / self._spread**2)
        # A count's cell must stay a box, so counts are scaled but not rotated.
        is_coupled = np.outer(~self._is_count, ~self._is_count) | np.eye(y.shape[1], dtype=bool)
        self._root = np.linalg.cholesky(covariance * is_coupled)
        self._whitener = np.linalg.inv(self._root).T
        with isolated_torch(seed):
            sizes = (x.shape[1], _WIDTH, _WIDTH, _WIDTH)
            hidden = [(torch.nn.Linear(a, b), torch.nn.SiLU()) for a, b in pairwise(sizes)]
            head = torch.nn.Linear(_WIDTH, 1 + _COMPONENTS * (1 + 2 * y.shape[1]))
            with torch.no_grad():
                for linear, _ in hidden:
                    linear.weight *= 2
                head.weight *= 0.01
                head.bias.zero_()
                head.bias[0] = np.log((ok.sum() + 0.01) / ((~ok).sum() + 0.01))
            self._layers = torch.nn.Sequential(*(layer for pair in hidden for layer in pair), head)

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        *,
        start: "OutcomeNetwork | None" = None,
        gaussian: bool = False,
    ) -> "OutcomeNetwork":
        """Go on from a copy of ``start``, unless the runs have outgrown its scales."""
        if start is not None and not gaussian and start._suits(x, y):
            network, steps = deepcopy(start), _LATER_STEPS
        else:
            network, steps = cls(x, y, int(rng.integers(2**63))), _FIRST_STEPS
        if not gaussian:
            network._train(x, y, weights, steps, rng)
        return network

    def _suits(self, x: np.ndarray, y: np.ndarray) -> bool:
        ranges, ok = _ranges(x), ~np.isnan(y[:, 0])
        is_same_range = np.all((ranges <= 2 * self._ranges) & (ranges >= self._ranges / 4))
        spreads = self._prepared(x[ok], y[ok])[1].std(0)
        counts = is_count(y[ok])
        return bool(is_same_range and spreads.max() < 3 and np.all(counts >= self._is_count))

    def _warped(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Outcomes on a scale without long tails, and the log slope of that map."""
        scaled = (y - self._centre) / self._spread
        beyond = np.log1p(np.maximum(abs(scaled) - _KNEE, 0))
        return scaled.clip(-_KNEE, _KNEE) + np.sign(scaled) * beyond, -beyond - np.log(self._spread)

    def _mean(self, scaled: np.ndarray) -> np.ndarray:
        return with_products(scaled) @ self._slopes + self._intercept

    def _prepared(self, x: np.ndarray, y: np.ndarray) -> list[torch.Tensor]:
        """The scaled x, the white residuals of y (..., n or 1, k), and their log slopes."""
        scaled, (warped, log_slopes) = self._scaler(x), self._warped(y)
        residuals = warped @ self._whitener - self._mean(scaled) @ self._whitener
        arrays = (scaled, residuals, log_slopes - np.log(np.diag(self._root)))
        return [torch.from_numpy(array.astype("float32")) for array in arrays]

    def _mixture(self, scaled: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Log odds of success (n,), log weights (n, m), and means and log scales (n, m, k)."""
        outputs = self._layers(scaled)
        moments = outputs[:, 1 + _COMPONENTS :].reshape(len(scaled), 2, _COMPONENTS, -1)
        log_weights = outputs[:, 1 : 1 + _COMPONENTS].log_softmax(-1)
        return outputs[:, 0], log_weights, moments[:, 0], moments[:, 1].clamp(-7, 4)

    def _log_prob(
        self, mixture: tuple[torch.Tensor, ...], residuals: torch.Tensor, log_slopes: torch.Tensor
    ) -> torch.Tensor:
        odds, log_weights, means, log_scales = mixture
        scores = (residuals.nan_to_num()[..., None, :] - means) * torch.exp(-log_scales)
        log_widths = log_slopes.nan_to_num()[..., None, :] - log_scales
        logs = log_widths - 0.5 * scores**2 - 0.5 * np.log(2 * np.pi)
        if self._is_count.any():
            half = 0.5 * log_widths.exp().clamp(min=1e-2)
            near, far = (
                torch.special.log_ndtr(sign * half - scores.abs().clamp(max=1e3))
                for sign in (1, -1)
            )
            masses = near + torch.log(-torch.expm1((far - near).clamp(max=-1e-6)))
            logs = torch.where(torch.from_numpy(self._is_count) & (half > 0.01), masses, logs)
        logs = (logs.sum(-1) + log_weights).logsumexp(-1) + torch.nn.functional.logsigmoid(odds)
        return torch.where(residuals[..., 0].isnan(), torch.nn.functional.logsigmoid(-odds), logs)

    def _train(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        steps: int,
        rng: np.random.Generator,
    ) -> None:
        scaled, residuals, log_slopes = self._prepared(x, y)
        is_held_out = np.arange(len(x)) % _HELD_OUT == 0
        chances = weights * ~is_held_out
        batches = rng.choice(len(x), (steps, _BATCH), p=chances / chances.sum())
        held_out = np.flatnonzero(is_held_out & (rng.random(len(x)) < weights))

        def loss(rows: np.ndarray) -> torch.Tensor:
            mixture = self._mixture(scaled[rows])
            return -self._log_prob(mixture, residuals[rows], log_slopes[rows]).mean()

        with isolated_torch():
            optimiser = torch.optim.Adam(self._layers.parameters(), 5e-3, fused=True)
            schedule = torch.optim.lr_scheduler.OneCycleLR(
                optimiser, 5e-3, steps, pct_start=0.1, cycle_momentum=False
            )
            best, state = np.inf, self._layers.state_dict()
            for step in range(steps + 1):
                if step % 50 == 0:
                    with torch.no_grad():
                        if (score := float(loss(held_out))) < best:
                            best, state = score, deepcopy(self._layers.state_dict())
                if step < steps:
                    optimiser.zero_grad()
                    loss(batches[step]).backward()
                    torch.nn.utils.clip_grad_norm_(self._layers.parameters(), 3, foreach=True)
                    optimiser.step()
                    schedule.step()
            self._layers.load_state_dict(state)

    @torch.no_grad()
    def log_prob(self, x: np.ndarray, y: np.ndarray, paired: bool) -> np.ndarray:
        """For x (m, c) and y (n, k): all pairs (n, m), or row by row (n,)."""
        if paired:
            parts = []
            for start in range(0, len(x), 4096):
                scaled, *rest = self._prepared(x[start : start + 4096], y[start : start + 4096])
                parts.append(self._log_prob(self._mixture(scaled), *rest))
            return torch.cat(parts).double().numpy()
        mixture = self._mixture(self._prepared(x, y[:1])[0])
        step = max(1, _VALUES_AT_ONCE // (len(x) * y.shape[1]))
        chunks = (y[start : start + step, None] for start in range(0, len(y), step))
        parts = [self._log_prob(mixture, *self._prepared(x, chunk)[1:]) for chunk in chunks]
        return torch.cat(parts).double().numpy()

    @torch.no_grad()
    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One outcome for each row of x, shape (n, k)."""
        scaled = self._scaler(x)
        mixture = self._mixture(torch.from_numpy(scaled.astype("float32")))
        odds, log_weights, means, log_scales = (part.numpy() for part in mixture)
        picks = np.arange(len(x)), (log_weights + rng.gumbel(size=log_weights.shape)).argmax(1)
        white = means[picks] + np.exp(log_scales[picks]) * rng.standard_normal(means[picks].shape)
        warped = self._mean(scaled) + white @ self._root.T
        beyond = np.expm1((abs(warped) - _KNEE).clip(0, 50))
        y = self._centre + self._spread * (warped.clip(-_KNEE, _KNEE) + np.sign(warped) * beyond)
        y = np.where(self._is_count, np.rint(y), y)
        return np.where((rng.logistic(size=len(x)) < odds)[:, None], y, np.nan)


def _ranges(x: np.ndarray) -> np.ndarray:
    return np.subtract(*np.quantile(x, [0.99, 0.01], axis=0))
