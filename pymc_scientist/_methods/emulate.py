"""Calibration of a deterministic solver f through an emulator.

    p(theta | x) is proportional to p(theta) E p(x | theta, f(inputs(theta)))

The expectation is over a Gaussian process for f, from its inputs (inputs,) to its outputs
(outputs,). All else is the model's own density.
"""

import numpy as np

from pymc_scientist.base.validation import whole_number
from pymc_scientist.errors import UnsupportedModel, warn
from pymc_scientist.estimators.emulator import EmulatorEstimator
from pymc_scientist.numerics.typicality import Typicality
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.registry import register
from pymc_scientist.sequential.emulation import Verdict
from pymc_scientist.sequential.solves import run_search
from pymc_scientist.simulation.engine import Runs

_WORST_SPREAD = 2.5  # nats, of the log likelihood's error over the posterior
_WORST_OUTPUT_ERROR = 0.5  # of the outputs' posterior spread


@register("emulate", needs="solver", evidence=True, trains=True, tables=True)
def emulate(
    problem: SolverProblem,
    *,
    rng: np.random.Generator,
    simulations: int = 300,
    batch_size: int | None = None,
) -> EmulatorEstimator:
    """Emulates a deterministic solver from a few hundred calls; the rest of the model is exact.

    The last solves test the emulator at posterior draws, and fill ``approximation_error``. If
    they find it far off, the call is refused.

    Parameters
    ----------
    simulations : int
        Runs, each of which calls every solver of the model once.
    batch_size : int, optional
        Each round has a multiple of this many runs. By default the number of workers.
    """
    batch = problem.workers if batch_size is None else whole_number("batch_size", batch_size)
    search, cover, verdict = run_search(problem, batch, rng)
    _require_accuracy(verdict, problem.output_names, simulations)
    runs, witnesses = Runs.join(search.history), search.theta[:8]
    sizes = list(map(len, search.history))
    return EmulatorEstimator(
        emulation=search.emulation,
        guide=cover,
        pilot=problem.to_unconstrained(search.theta, rng),
        mean_errors=verdict.mean_errors,
        evidence_error=verdict.evidence_error,
        witnesses=witnesses,
        witness_logs=search.emulation.log_likelihood(problem, witnesses),
        typicality=Typicality.of(problem.emulated_data(search.theta[:400], rng)),
        notes={
            "parameters": (("point", "parameter"), runs.theta),
            "round": ("point", np.repeat(np.arange(len(sizes)), sizes)),
            "log_likelihood_error": ("test", verdict.gaps),
            "solver": ("solver", problem.output_names),
            "output_error": ("solver", verdict.output_error),
        },
    )


def _require_accuracy(verdict: Verdict, names: list[str], simulations: int) -> None:
    if verdict.spread > _WORST_SPREAD:
        raise UnsupportedModel(
            f"At posterior draws the emulator's log likelihood is off by about "
            f"{verdict.spread:.2g}, so its posterior cannot be trusted. Try "
            f"`simulations={max(2 * simulations, 100)}`; a `store` keeps the solves made so far. "
            "If the solver is noisy, chaotic or jumps as its inputs change, use 'nle'."
        )
    for name, error in zip(names, verdict.output_error, strict=True):
        if error > _WORST_OUTPUT_ERROR:
            warn(
                f"The emulated {name!r} is off by {error:.1f} of its posterior spread, and so are "
                "the Deterministics that read it. Raise `simulations`."
            )
