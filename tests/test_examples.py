"""Runs every example, where it is cheap enough for as long as it takes to learn."""

import csv
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import eqx_rl as rl

from .helpers import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def as_script(monkeypatch, tmp_path, without_type_checks):
    """Lets a user's program run in this process, whose imports and compilations it then shares.

    JAX keeps its devices.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(rl, "use_cpu_cores", lambda n=None: None)
    # gymnax, brax and users' own code broadcast across ranks.
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def example(as_script, monkeypatch, capsys):
    """Runs an example with some flags, and gives what it printed."""

    def run(name, flags=""):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def in_a_process(name, folder, flags="", **environment):
    """Runs an example as a user does, but with its compilation cache in `folder`."""
    environment["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
    return python(EXAMPLES / f"{name}.py", *flags.split(), cwd=folder, **environment)


def returns(output):
    return [float(x) for x in re.findall(r"return (-?\d+\.?\d*)", output)]


def is_drawn(name):
    return Path(name).stat().st_size > 5000


def test_every_example_has_a_test_that_runs_by_default():
    for path in EXAMPLES.glob("*.py"):
        test = globals().get(f"test_{path.stem}")
        assert test, f"Write `test_{path.stem}`, which runs {path.name} at a small size."
        assert "slow" not in [mark.name for mark in getattr(test, "pytestmark", [])]
        assert "rl.use_disk_cache()" in path.read_text()


def test_offline_to_onnx(example):
    output = example("offline_to_onnx", "--members 1 --updates 100")
    assert "40,000 steps" in output and "{'obs': ['batch', 3]}" in output
    assert len(returns(output)) == 2


def test_own_parts(example):
    first = example("own_parts", "--members 2 --steps 20480")
    errors = np.array(re.findall(r"error (\S+) to (\S+)", first), float)
    assert min(returns(first)) > 100 and (errors[:, 1] < errors[:, 0] / 2).all()  # Random gets 22.
    written = rl.Checkpoints("own_parts").latest().stat().st_ino
    assert example("own_parts", "--members 2 --steps 20480") == first
    assert rl.Checkpoints("own_parts").latest().stat().st_ino == written
    text = (EXAMPLES / "own_parts.py").read_text()
    assert text.count("\n") < 80 and "eqx_rl." not in text


# Where they can, tests train 16 DQN members on CartPole, as the manual does: that compiles once.
def test_ensemble_dqn(example):
    flags = "--steps 1200 --seed 1 --sweep 1e-4 1e-2 --checkpoints saved"
    output = example("ensemble_dqn", flags)
    rates = re.findall(r"\d\.\d\de-0\d", output)
    assert len(set(rates)) == 16 and (rates[0], rates[-1]) == ("1.00e-04", "1.00e-02")
    assert "by vote" in output and is_drawn("ensemble_dqn.png")
    assert rl.Checkpoints("saved").latest().name == "step-000000001200.safetensors"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env cartpole", "Did you mean 'CartPole-v1'"),
        ("--checkpoints empty --resume", "--resume needs --checkpoints"),
        ("--checkpoints .", "pass --resume, or name another folder"),
    ],
)
def test_ensemble_dqn_explains_bad_flags(example, capsys, flags, message):
    Path("step-8.safetensors").touch()
    with pytest.raises(SystemExit):
        example("ensemble_dqn", flags)
    assert message in capsys.readouterr().err


def test_sweep(example):
    output = example(
        "sweep", "--rates 1e-4 1e-2 --periods 20 --seeds 8 --capacity 100000 --steps 1280"
    )
    assert sorted(re.findall(r"\d\.00e-0\d", output)) == ["1.00e-02", "1.00e-04"]
    rows = list(csv.DictReader(Path("sweep.csv").read_text().splitlines()))
    assert len(rows) == 2 * 8 * 20 and is_drawn("sweep.png")


def test_pbt(example):
    output = example(
        "pbt", "--env CartPole-v1 --members 16 --capacity 100000 --steps 1280 --every 320"
    )
    assert re.findall(r"(\w+): member \d+ is best", output) == ["fixed", "PBT"]
    assert is_drawn("pbt.png")


def test_swimmers(example):
    output = example("swimmers", "--swimmers 3 --seeds 1 --steps 1200")
    assert re.search(r"random policy: .*\nteam 0: \S+ by swimmer( -?[\d.]+){3}\n", output)
    assert is_drawn("swimmers.png")


def test_self_play(example):
    output = example("self_play", "--seeds 1 --steps 12000 --simulations 4")
    assert int(re.search(r"against random play: wins (\d+)", output)[1]) > 60  # Random wins 44%.
    assert "against search alone" in output


# On CartPole random play gets 22. On Pendulum, a policy that cannot swing up gets below -900.
def test_custom_loss(example, optimized):
    scores = returns(example("custom_loss"))
    assert len(scores) == 10 and max(scores) > 300


def test_custom_agent(example, optimized):
    scores = returns(example("custom_agent", "--members 4 --steps 4e4"))
    assert len(scores) == 4 and min(scores) > 100


def test_sac_prioritized(example):
    assert len(returns(example("sac_prioritized", "--steps 2"))) == 1 and is_drawn(
        "sac_prioritized.png"
    )


@pytest.mark.slow
def test_sac_prioritized_swings_up(example, optimized):
    (score,) = returns(example("sac_prioritized", "--steps 1000"))
    assert score > -500


def test_gymnasium_sac(example):
    assert len(returns(example("gymnasium_sac", "--steps 300"))) == 1 and is_drawn(
        "gymnasium_sac.png"
    )


@pytest.mark.slow
def test_gymnasium_sac_swings_up(example, optimized):
    (score,) = returns(example("gymnasium_sac", "--steps 6000"))
    assert score > -500


def test_cem_control(example):
    (score,) = returns(example("cem_control"))
    assert score > -400 and is_drawn("cem_control.png")  # It swings up.


def test_pets(example):
    assert len(
        returns(example("pets", "--steps 202 --horizon 2 --members 1 --episodes 1"))
    ) == 1 and is_drawn("pets.png")


@pytest.mark.slow
def test_pets_swings_up(example, optimized):
    (score,) = returns(example("pets", "--steps 700 --members 1 --episodes 2 --known-reward"))
    assert score > -500


def test_ppo(example):
    scores = returns(example("ppo", "--members 2 --steps 2e4 --plot curves.png"))
    assert len(scores) == 2 and min(scores) > 50 and is_drawn("curves.png")


def test_memory(example):
    output = example("memory", "--task chain --members 2 --steps 3e4")
    without, with_memory = map(float, re.findall(r": return (\S+);", output))
    assert without < 0.5 and with_memory == 1
    assert "by hand: 1" in output and is_drawn("memory.png")


def test_hybrid_actions(example):
    best, *scores = returns(example("hybrid_actions", "--members 2 --steps 4e4"))
    assert len(scores) == 2 and 0.8 * best < min(scores) <= max(scores) < best


def test_domain_randomization(example):
    output = example("domain_randomization", "--members 2 --steps 2048")
    assert len(re.findall(r"(training|unseen)\.success [01]\.", output)) == 4
    assert is_drawn("domain_randomization.png")


def test_atari(example):
    output = example("atari", "--envs 2 --horizon 8 --steps 32")
    assert "After 32 steps" in output and is_drawn("atari.png")


def test_brax_gradients(example):
    """On brax's toy task: the gradient of real physics takes over a minute to compile."""
    output = example("brax_gradients", "--env fast --horizon 3 --updates 2 --no-render")
    assert len(returns(output)) == 2 and is_drawn("brax_gradients.png")


def test_muzero(example):
    output = example("muzero", "--members 1 --steps 2100 --simulations 2")
    assert re.search(r"return [\d.]+, and [\d.]+ without", output) and is_drawn("muzero.png")


@pytest.mark.slow
def test_brax_gradients_through_real_physics(example):
    scores = returns(example("brax_gradients", "--horizon 3 --num-envs 1 --updates 2"))
    assert len(scores) == 2 and max(scores) < 0
    assert Path("brax_gradients.html").stat().st_size > 2000


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--swimmers 3 --steps 2e4", "--shared --swimmers 8 --steps 3e3"])
def test_swimmers_beat_a_random_policy(tmp_path, flags):
    output = in_a_process("swimmers", tmp_path, flags)
    random, *teams = map(float, re.findall(r": (-?[\d.]+)", output))
    assert len(teams) == 2 and min(teams) > random + 20


@pytest.mark.slow
def test_a_second_run_finds_its_programs_in_the_cache(tmp_path):
    def cached():
        in_a_process("cem_control", tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        return sorted(tmp_path.glob("cache/jit_control-*"))

    first = cached()
    assert first and cached() == first


def test_munchausen(example):
    assert len(returns(example("munchausen", "--members 2 --steps 1200"))) == 2


def test_lagrangian(example):
    assert len(returns(example("lagrangian", "--members 2 --steps 2048"))) == 2


def test_central_critic(example):
    assert min(returns(example("central_critic", "--members 2"))) > 2.2  # Chance gets 0.6.


def test_curiosity(example):
    output = example("curiosity", "--size 3 --members 1 --steps 8192")
    assert returns(output) == [0.99, 0.99] and "novelty fell" in output


def test_pettingzoo_teams(example):
    scores = returns(example("pettingzoo_teams", "--steps 1040"))
    assert len(scores) == 2 and max(scores) < 0


def test_grid_suites(example):
    flags = "--env MiniGrid-Empty-5x5-v0 --steps 1024 --episodes 8"
    assert 0 < returns(example("grid_suites", flags))[0] < 1


def test_meta_gradient(example):
    output = example("meta_gradient", "--rounds 21 --updates 8 --members 2")
    first, *_, last = returns(output)
    assert first < -100 and last > first / 3


def test_evolution(example):
    output = example("evolution", "--env CartPole-v1 --pairs 64 --generations 60")
    assert returns(output)[-1] > 300
