import csv
import os
import re

import pytest

from .helpers import QUICK, ROOT, python


def example(name, folder, flags):
    return python(ROOT / "examples" / name, *flags.split(), cwd=folder, **QUICK)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
@pytest.mark.slow
def test_a_process_killed_in_a_write_resumes_to_the_same_bits():
    script = ROOT / "benchmarks" / "kill_and_resume.py"
    output = python(script, "--kills=1", "--steps=4000", JAX_PLATFORMS="cpu", **QUICK)
    assert re.search(r"1 kills.*Resumed at steps \[[1-9]\d*\].*the same bits", output)


def test_ensemble_dqn_resumes_only_when_asked(tmp_path):
    with pytest.raises(AssertionError, match="--resume needs --checkpoints"):
        example("ensemble_dqn.py", tmp_path, "--checkpoints . --resume")
    (tmp_path / "step-8.safetensors").touch()
    with pytest.raises(AssertionError, match="pass --resume, or name another folder"):
        example("ensemble_dqn.py", tmp_path, "--checkpoints .")


@pytest.mark.slow
def test_sweep(tmp_path):
    output = example("sweep.py", tmp_path, "--rates 1e-4 1e-2 --periods 20 --seeds 2 --steps 1600")
    assert sorted(re.findall(r"\d\.00e-0\d", output)) == ["1.00e-02", "1.00e-04"]
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert len(rows) == 2 * 2 * 20 and (tmp_path / "sweep.png").stat().st_size > 5000


@pytest.mark.slow
def test_pbt(tmp_path):
    output = example("pbt.py", tmp_path, "--members 2 --steps 1600 --every 400")
    assert re.findall(r"(\w+): member \d is best", output) == ["fixed", "PBT"]
    assert (tmp_path / "pbt.png").stat().st_size > 5000
