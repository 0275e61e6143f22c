"""Files saved by released versions still open, and give the answers that they gave then.

`stored/` is never rewritten: a new format version adds a folder beside `version_1`.
"""

import json
import shutil
from pathlib import Path

import cases
import numpy as np
import pytest

import pymc_scientist as pms

STORED = Path(__file__).parent / "stored" / "version_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
THETA = {"theta": [-2.1, 0.5, 1.9, 2.0]}


@pytest.mark.parametrize("method", ["npe", "nle", "nre", "bolfi", "lfire"])
def test_estimators(method):
    estimator = pms.load(STORED / f"{method}.npz", model=cases.two_modes().model)
    values = estimator.log_prob(THETA) if method == "npe" else estimator.log_likelihood(THETA)
    np.testing.assert_allclose(values, EXPECTED[method], rtol=1e-3, atol=1e-3)


def test_a_learned_prior():
    np.testing.assert_allclose(pms.load(STORED / "prior.npz").log_prob(THETA), EXPECTED["prior"])


def test_a_study(tmp_path):
    path = shutil.copy(STORED / "study.npz", tmp_path)
    study = pms.Study.load(path, {"line": cases.line().model}, progressbar=False)
    assert study.beliefs["log_evidence"].item() == pytest.approx(cases.line().log_evidence)


def test_a_store(tmp_path):
    path = shutil.copytree(STORED / "store", tmp_path / "store")
    np.testing.assert_allclose(pms.Store(path).to_pandas()["y[0]"], EXPECTED["store"])
    result = cases.fit("abc", cases.black_box().model, simulations=600, store=path)
    assert result["posterior"].attrs["simulations_reused"] == 30
