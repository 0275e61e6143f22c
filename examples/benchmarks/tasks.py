"""Seven tasks of Lueckmann and others (2021), "Benchmarking Simulation-Based Inference".

Their observations and reference posteriors are not part of this project. They are in the folder
`sbibm/tasks` of the authors' repository, sbi-benchmark/sbibm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import simulators
from pytensor.tensor import TensorVariable

import pymc_scientist as pms


@dataclass
class Task:
    simulator: simulators.Simulator
    prior: Callable[[str], TensorVariable]  # adds the parameter vector, under this name, to a model

    def model(self, observed: np.ndarray) -> pm.Model:
        """The task as a batched black box."""
        black_box = pms.batched(simulators.for_pymc(self.simulator))
        with pm.Model() as model:
            pm.Simulator("x", black_box, *self.prior("theta"), observed=observed)
        return model


def read(folder: Path, task: str, observation: int) -> tuple[np.ndarray, np.ndarray]:
    """The observed outputs (k,), and draws (n, d) from their reference posterior."""
    files = folder / task / "files" / f"num_observation_{observation}"
    observed = pd.read_csv(files / "observation.csv").to_numpy()[0]
    return observed, pd.read_csv(files / "reference_posterior_samples.csv.bz2").to_numpy()


def box(reach: float, size: int) -> Callable[[str], TensorVariable]:
    return partial(pm.Uniform, lower=-reach, upper=reach, shape=size)


TASKS = {
    "two_moons": Task(simulators.two_moons, box(1, 2)),
    "gaussian_mixture": Task(simulators.gaussian_mixture, box(10, 2)),
    "gaussian_linear": Task(
        simulators.gaussian_linear, partial(pm.Normal, sigma=np.sqrt(0.1), shape=10)
    ),
    "gaussian_linear_uniform": Task(simulators.gaussian_linear, box(1, 10)),
    "slcp": Task(simulators.slcp, box(3, 5)),
    "sir": Task(simulators.sir, partial(pm.LogNormal, mu=np.log([0.4, 0.125]), sigma=[0.5, 0.2])),
    "lotka_volterra": Task(
        simulators.lotka_volterra, partial(pm.LogNormal, mu=[-0.125, -3, -0.125, -3], sigma=0.5)
    ),
}
