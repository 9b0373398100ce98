import re

import pytest

from .helpers import QUICK, ROOT, python


def example(name, folder, *args, **environment):
    return python(ROOT / "examples" / name, *args, cwd=folder, **environment)


def test_ensemble_dqn(tmp_path):
    flags = "--env Acrobot-v1 --members 3 --steps 2e3 --seed 1 --sweep 1e-4 1e-2"
    output = example("ensemble_dqn.py", tmp_path, *flags.split(), **QUICK)
    assert re.findall(r"\d\.00e-0\d", output) == ["1.00e-04", "1.00e-03", "1.00e-02"]
    assert "by vote" in output and (tmp_path / "ensemble_dqn.png").stat().st_size > 5000


def test_ensemble_dqn_names_a_mistyped_environment(tmp_path):
    with pytest.raises(AssertionError, match=r"error: .*Did you mean 'CartPole-v1'"):
        example("ensemble_dqn.py", tmp_path, "--env", "cartpole")


@pytest.mark.slow
def test_swimmers_beat_a_random_policy(tmp_path):
    output = example("swimmers.py", tmp_path, "--swimmers", 3, "--steps", 2e4)
    random, *teams = map(float, re.findall(r": (-?[\d.]+)", output))
    assert len(teams) == 2 and min(teams) > random + 20 and (tmp_path / "swimmers.png").exists()


@pytest.mark.slow
def test_custom_loss_learns(tmp_path):
    assert max(map(int, re.findall(r"return (\d+)", example("custom_loss.py", tmp_path)))) > 300


@pytest.mark.parametrize("name", ["sac_prioritized", "gymnasium_sac"])
@pytest.mark.slow
def test_sac_examples(tmp_path, name):
    output = example(f"{name}.py", tmp_path, "--steps", 500, **QUICK)
    assert -2000 < float(re.findall(r"return (-?[\d.]+)", output)[-1]) < 0
    assert (tmp_path / f"{name}.png").exists()


def test_cem_control_swings_up(tmp_path):
    output = example("cem_control.py", tmp_path)
    assert float(re.findall(r"return (-?[\d.]+)", output)[0]) > -400
    assert (tmp_path / "cem_control.png").exists()


@pytest.mark.slow
def test_pets(tmp_path):
    output = example("pets.py", tmp_path, "--steps", 400, "--members", 2, "--known-reward")
    assert len(re.findall(r"return -[\d.]+", output)) == 2 and (tmp_path / "pets.png").exists()


@pytest.mark.slow
def test_ppo(tmp_path):
    output = example("ppo.py", tmp_path, "--members", 2, "--steps", 2e4, "--plot", "curves.png")
    returns = [float(x) for x in re.findall(r"return ([\d.]+)", output)]
    assert len(returns) == 2 and min(returns) > 50 and (tmp_path / "curves.png").exists()


@pytest.mark.slow
def test_brax_gradients(tmp_path):
    flags = ["--horizon", 3, "--num-envs", 1, "--updates", 2]
    output = example("brax_gradients.py", tmp_path, *flags, **QUICK)
    assert len(re.findall(r"return -\d\.\d+", output)) == 2
    assert (tmp_path / "brax_gradients.html").stat().st_size > 2000


@pytest.mark.slow
def test_muzero(tmp_path):
    flags = ["--members", 1, "--steps", 2100, "--simulations", 2]
    output = example("muzero.py", tmp_path, *flags, **QUICK)
    assert re.search(r"return [\d.]+, and [\d.]+ without", output)
    assert (tmp_path / "muzero.png").exists()
