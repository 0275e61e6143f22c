"""Two standard tasks of adaptive design, scored by sPCE with a million contrasts (at most 13.8).

    python examples/benchmarks/designs.py TASK EXPERIMENTS STUDIES [random]

TASK is `location` (two hidden sources in the unit square), `black_box` (the same, with the signal
hidden in a simulator) or `ces` (a person's preferences between two baskets of three goods).
"""

import sys
import time

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_scientist as pms

CONTRASTS, AT_ONCE = 1_000_000, 10_000


class Location:
    space = pms.Space(place=(0, 1))

    def __init__(self, black_box=False):
        self.options = {"method": "npe", "simulations": 2000} if black_box else {}
        with pm.Model() as self.model:
            place = pm.Data("place", [[0.5, 0.5]])
            sources = pm.Uniform("sources", 0, 1, shape=(2, 2))
            if black_box:
                pm.CustomDist(
                    "y",
                    sources,
                    place,
                    random=self.draw,
                    signature="(k,d),(n,d)->(n)",
                    observed=[1.0],
                )
            else:
                pm.Normal("y", self.mean(sources, place), 0.5, observed=[1.0])

    @staticmethod
    def mean(sources, places):
        """The log of the background plus an inverse square for each source."""
        total = 0.1
        for k in range(2):
            across, along = (sources[..., k, axis, None] - places[:, axis] for axis in range(2))
            total = total + 1 / (across**2 + along**2 + 1e-4)
        return np.log(total)

    def prior(self, n, rng):
        return rng.random((n, 2, 2))

    def draw(self, sources, places, rng=None, size=None):
        return rng.normal(self.mean(sources, places), 0.5)

    def log_likelihood(self, sources, places, y):
        return -0.5 * np.square((y - self.mean(sources, places)) / 0.5).sum(-1)


class Preferences:
    """Constant elasticity of substitution. The answer, a slider's position, is taken as a logit."""

    space, options = pms.Space(baskets=(0, 100)), {}
    END = special.logit(1 - 2.0**-22)

    def __init__(self):
        with pm.Model() as self.model:
            baskets = pm.Data("baskets", np.full((1, 6), 50.0))
            parameters = (
                pm.Beta("rho", 1, 1),
                pm.Dirichlet("alpha", np.ones(3)),
                pm.Normal("log_u", 1, 3),
            )
            answer = pm.Normal.dist(*self.moments(*parameters, baskets))
            pm.Censored("y", answer, -self.END, self.END, observed=[0.0])

    @staticmethod
    def moments(rho, alpha, log_u, baskets):
        first, second = baskets[:, :3], baskets[:, 3:]
        utilities = [
            sum(alpha[..., k, None] * basket[:, k] ** rho for k in range(3)) ** (1 / rho)
            for basket in (first, second)
        ]
        distance = ((first - second) ** 2).sum(-1) ** 0.5
        return np.exp(log_u) * (utilities[0] - utilities[1]), np.exp(log_u) * 0.005 * (1 + distance)

    def prior(self, n, rng):
        return np.c_[rng.random(n), rng.dirichlet(np.ones(3), n), rng.normal(1, 3, n)]

    def _moments(self, theta, baskets):
        return self.moments(theta[..., :1], theta[..., 1:4], theta[..., 4:], baskets)

    def draw(self, theta, baskets, rng):
        return rng.normal(*self._moments(theta, baskets)).clip(-self.END, self.END)

    def log_likelihood(self, theta, baskets, y):
        mean, sd = self._moments(theta, baskets)
        at_end = special.log_ndtr(np.sign(y) * (mean - y) / sd)
        return np.where(abs(y) < self.END, stats.norm.logpdf(y, mean, sd), at_end).sum(-1)


def spce(task, truth, designs, y, rng):
    """The log of the truth's likelihood over the mean likelihood of it and the contrasts."""
    blocks = (task.prior(AT_ONCE, rng) for _ in range(CONTRASTS // AT_ONCE))
    logs = np.concatenate(
        [task.log_likelihood(part, designs, y) for part in (truth[None], *blocks)]
    )
    return logs[0] - special.logsumexp(logs, b=1 / len(logs))


def rollout(task, experiments, seed, target):
    """The sPCE after 10 experiments and after all, and the processor seconds a step."""
    rng = np.random.default_rng([seed, 1])
    truth = task.prior(1, rng)[0]
    study = pms.Study({"only": task.model}, random_seed=seed, progressbar=False, **task.options)
    start = time.process_time()
    study.run(
        lambda design, rng: task.draw(truth, *design.values(), rng),
        task.space,
        budget=experiments,
        target=target,
    )
    seconds = (time.process_time() - start) / experiments
    (designs,), y = study.history.settings.values(), study.history.observed["y"]
    scores = {n: spce(task, truth, designs[:n], y[:n], rng) for n in {10, experiments}}
    return scores[10], scores[experiments], seconds


if __name__ == "__main__":
    name, experiments, studies = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    task = Preferences() if name == "ces" else Location(black_box=name == "black_box")
    target = "random" if "random" in sys.argv[4:] else "parameters"
    results = np.array([rollout(task, experiments, seed, target) for seed in range(studies)])
    means, errors = results.mean(0), results.std(0) / np.sqrt(max(studies - 1, 1))
    for count, k in {10: 0, experiments: 1}.items():
        print(f"sPCE after {count}: {means[k]:.2f} +/- {errors[k]:.2f}")
    print(f"{means[2]:.2f} processor seconds a step")
