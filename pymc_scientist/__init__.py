"""One PyMC model, any sampler: exact, Monte Carlo and likelihood-free inference."""

from importlib import import_module

from pymc_scientist.errors import (
    MisspecificationWarning,
    PendingSimulations,
    SimulatorError,
    StoreError,
    UnsupportedModel,
)
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.forward import simulate
from pymc_scientist.inference import document_methods, sample, train
from pymc_scientist.loading import load
from pymc_scientist.priors.learned import LearnedPrior
from pymc_scientist.problem.marking import batched
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results import Draws
from pymc_scientist.simulation.engine import Runs
from pymc_scientist.simulation.store import Store

# The package of built-in methods is imported first, so that the function keeps the name.
import_module("pymc_scientist.methods")
document_methods()
from pymc_scientist.registry import methods  # noqa: E402

__all__ = [
    "Draws",
    "Estimator",
    "LearnedPrior",
    "MisspecificationWarning",
    "PendingSimulations",
    "Problem",
    "Runs",
    "SimulatorError",
    "Store",
    "StoreError",
    "UnsupportedModel",
    "batched",
    "load",
    "methods",
    "register",
    "sample",
    "simulate",
    "train",
]
