"""`auto` on the benchmark of Lueckmann and others (2021), scored as in that paper.

All of it takes about two hours of processor time, most of it in the classifier.
"""

import argparse
from pathlib import Path

import numpy as np
from common import QUIET, timed
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from tasks import TASKS, read

import pymc_scientist as pms


def two_sample_score(reference: np.ndarray, draws: np.ndarray) -> float:
    """The five-fold accuracy of a perceptron that tells the two apart; 0.5 is perfect."""
    features = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    is_ours = np.arange(len(features)) >= len(reference)
    perceptron = MLPClassifier([10 * features.shape[1]] * 2, max_iter=10_000, random_state=1)
    folds = KFold(5, shuffle=True, random_state=1)
    return cross_val_score(perceptron, features, is_ours, cv=folds, n_jobs=-1).mean()


def measure(folder: Path, task: str, simulations: int, observation: int) -> tuple[float, float]:
    """The score, and the seconds of the fit."""
    observed, reference = read(folder, task, observation)
    options = {"simulations": simulations, "draws": len(reference) // 4, "random_seed": observation}
    result, seconds = timed(
        pms.sample, "auto", model=TASKS[task].model(observed), **options, **QUIET
    )
    draws = result["posterior"]["theta"].values.reshape(reference.shape)
    return two_sample_score(reference, draws), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder sbibm/tasks of sbi-benchmark/sbibm")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--simulations", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--observations", nargs="+", type=int, default=[1, 2, 3])
    asked = parser.parse_args()
    for task in asked.tasks:
        for budget in asked.simulations:
            rows = [measure(asked.folder, task, budget, k) for k in asked.observations]
            score, seconds = np.mean(rows, axis=0)
            print(f"| {task} | {budget:,} | {score:.3f} | {seconds:.0f} s |", flush=True)
