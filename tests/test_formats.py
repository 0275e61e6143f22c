"""Files saved by released versions still open, and give the answers that they gave then.

`stored/` is never rewritten: a new format version adds a folder beside `version_1`.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import cases
import numpy as np
import pytest
import stored_models

import pymc_scientist as pms
from pymc_scientist.base import version_1
from pymc_scientist.base.archive import write_archive

STORED = Path(__file__).parent / "stored" / "version_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
EXPECTED |= json.loads((STORED / "expected_more.json").read_text())
THETA = {"theta": [-2.1, 0.5, 1.9, 2.0]}


def answers(estimator, theta):
    """Version 1 gave a likelihood with the truncation's penalty included."""
    if estimator.provenance.method == "npe":
        return estimator.log_prob(theta)
    return estimator.log_factor(estimator.problem_for(None))(np.array(theta["theta"])[:, None])


@pytest.mark.parametrize("name", ["npe", "nle", "nre", "bolfi", "lfire", *stored_models.ESTIMATORS])
def test_estimators_give_their_old_answer_and_can_be_saved_again(name, tmp_path):
    is_listed = name in stored_models.ESTIMATORS
    model = stored_models.ESTIMATORS[name][0]() if is_listed else stored_models.two_modes()
    estimator = pms.load(STORED / f"{name}.npz", model=model)
    estimator.save(tmp_path / "again")
    for loaded in (estimator, pms.load(tmp_path / "again", model=model)):
        values = answers(loaded, stored_models.THETA if is_listed else THETA)
        np.testing.assert_allclose(values, EXPECTED[name], rtol=1e-3, atol=1e-3)


def test_every_class_of_version_1_has_a_sample():
    manifests = "".join(np.load(file)["manifest"].item().decode() for file in STORED.glob("*.npz"))
    sampled = set(re.findall(r'"class": "(\w+)"', manifests))
    assert sampled == {*version_1._SAME_FIELDS, *version_1._CHANGED}
    assert len(sampled) == 33


def test_a_file_of_another_kind_is_never_replaced(tmp_path):
    estimator = pms.load(STORED / "npe.npz", model=stored_models.two_modes())
    (tmp_path / "notes.txt").write_text("three years of measurements")
    shutil.copy(STORED / "study.npz", tmp_path)
    shutil.copy(STORED / "prior.npz", tmp_path)
    for name, held in (("study.npz", "a study"), ("prior.npz", "prior"), ("notes.txt", "cannot")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(FileExistsError, match=held):
            estimator.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_saving_replaces_its_own_kind_and_clears_killed_drafts(tmp_path):
    path = shutil.copy(STORED / "nle.npz", tmp_path / "fit[1]")
    (tmp_path / ".fit[1].0badcafe.draft").write_text("half a file")
    pms.load(STORED / "npe.npz", model=stored_models.two_modes()).save(path)
    assert pms.load(path, model=stored_models.two_modes()).provenance.method == "npe"
    assert list(tmp_path.iterdir()) == [path]


def test_a_record_is_upgraded_or_refused_by_its_version(tmp_path):
    def define(version):
        @pms.stored("tests.length", version)
        @dataclass
        class Length:
            value: float

            @staticmethod
            def upgrade(version, fields):
                return {"value": 100 * fields["value"]}

        return Length

    write_archive(tmp_path / "metres", define(1)(2.0))
    write_archive(tmp_path / "centimetres", define(2)(5.0))
    assert pms.load(tmp_path / "metres").value == 200
    define(1)
    with pytest.raises(ValueError, match=r"version 2 of the record 'tests\.length'"):
        pms.load(tmp_path / "centimetres")


def test_a_learned_flow_on_a_simplex():
    values = pms.load(STORED / "prior_flow.npz").log_prob(stored_models.SHARES)
    np.testing.assert_allclose(values, EXPECTED["prior_flow"])


def test_a_study_with_a_proposal(tmp_path):
    path = shutil.copy(STORED / "study_proposal.npz", tmp_path)
    models = {"constant": cases.polynomial(0).model, "line": cases.line().model}
    study = pms.Study.load(path, models, progressbar=False)
    assert study.proposals[0].accepted == ["line"]
    assert study.beliefs.loc["line", "log_evidence"] == pytest.approx(cases.line().log_evidence)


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
