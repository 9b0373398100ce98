"""Stored searches and comparisons go on from where they stopped."""

import json
import shutil

import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.experiments import _compare, _search

from ..helpers import assert_same
from ..interrupted import FOLDER, STEPS, comparison, search

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def keep_checkpoints(monkeypatch):
    """They show where a population has trained. One that began again would have another folder."""
    for module in (_compare, _search):
        monkeypatch.setattr(module, "delete_checkpoints", lambda checkpoints: None)


def test_a_search_keeps_its_finished_wave_and_ends_the_next(tmp_path):
    folder = shutil.copytree(FOLDER / "search", tmp_path / "search")
    wave = json.loads((folder / "work" / "trials-from-0.json").read_text())
    (checkpoint,) = folder.rglob("step-*.safetensors")
    written = checkpoint.stat().st_ino
    best, study = search(folder)
    assert list(folder.rglob(checkpoint.name)) == [checkpoint]
    assert checkpoint.stat().st_ino == written
    assert [trial.params for trial in study.trials[:2]] == wave["parameters"]
    assert [trial.value for trial in study.trials[:2]] == wave["scores"][str(STEPS)]
    assert len(study.trials) == 4 and all(trial.intermediate_values for trial in study.trials)
    assert best == study.trials[study.user_attrs["best_trial"]].params


def test_a_comparison_keeps_its_finished_method_and_resumes_the_next(tmp_path):
    folder = shutil.copytree(FOLDER / "comparison", tmp_path / "comparison")
    (finished,) = folder.glob("work/*.safetensors")
    (checkpoint,) = folder.rglob("step-*.safetensors")
    written = finished.stat().st_ino
    results = comparison(folder)
    assert finished.stat().st_ino == written
    assert {path.parent for path in folder.rglob("step-*.safetensors")} == {checkpoint.parent}
    assert_same(rl.load_agents(folder, "slow", "Pole").learning_rate, np.float32([0.01, 0.01]))
    history = results.histories["fast"]["Pole"]
    assert history.steps.tolist() == [[STEPS // 2, STEPS]] * 2
    assert np.isfinite(history.evaluation).all()
