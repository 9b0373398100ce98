import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import eqx_rl as rl
from eqx_rl import cli
from eqx_rl.cli import _commands
from eqx_rl.cli._options import PRESETS, keywords_of, options_of

SMALL = "--hidden 8 --num-envs 2 --horizon 8 --num-minibatches 1 --episodes 2 --folder out"


@pytest.fixture
def run(monkeypatch, tmp_path, without_type_checks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_commands, "use_cpu_cores", lambda: None)

    def run(line, *more, fails=False):
        result = CliRunner().invoke(
            _commands.commands, [*line.split(), *more], catch_exceptions=False
        )
        assert (result.exit_code != 0) == fails, result.output
        return result.output

    return run


def scores(output):
    return [float(x) for x in re.findall(r"Member \d+: (\S+)", output)]


def test_it_trains_resumes_plays_and_exports_the_best_member(run, tmp_path):
    line = f"train ppo CartPole-v1 --members 2 {SMALL} --lambda 0.5 --activation relu"
    run(f"{line} --steps 32")
    trained = scores(run(f"{line} --steps 6.4e1"))
    runs = rl.load(rl.Checkpoints("out").latest())
    assert runs.steps.tolist() == [64, 64] and runs.agent.lambda_.tolist() == [0.5, 0.5]
    assert (tmp_path / "out" / "log.csv").read_text().count("\n") == 1 + 2 * 4
    assert "another experiment" in run(f"{line} --steps 64 --gamma 0.5", fails=True)

    assert scores(run("play out --episodes 2 --video out/best.mp4 --max-steps 3")) == trained
    assert (tmp_path / "out" / "best.mp4").stat().st_size > 1_000
    assert "no member 2" in run("play out --member 2", fails=True)
    run("export out --episodes 2")
    obs = jax.random.normal(jax.random.key(0), (64, 4))
    best = rl.member(runs.agent, int(np.argmax(trained)))
    expected = jax.vmap(lambda x: best.act(x, key=jax.random.key(0), explore=False))(obs)
    np.testing.assert_array_equal(rl.load_policy("out/policy.stablehlo")(obs), expected)


@pytest.mark.slow
def test_a_task_of_gymnasium_and_an_offline_preset(run, tmp_path):
    assert len(scores(run(f"train ppo Taxi-v4 --steps 16 {SMALL}"))) == 1
    run("play out --episodes 2 --video taxi.gif --max-steps 2")
    np.savez("data.npz", observations=np.zeros((9, 4)), actions=[1] * 8, rewards=[1.0] * 8)
    run("train bc CartPole-v1 --data data.npz --steps 50 --hidden 8 --folder cloned")
    run("export cloned cloned.stablehlo")
    assert rl.load_policy("cloned.stablehlo")(jnp.zeros(4)) == 1


def test_text_becomes_the_type_of_the_keyword(run, monkeypatch):
    given = []
    monkeypatch.setattr(_commands, "_train", lambda preset, settings, **_: given.append(settings))
    run("train DQN X --folder out")
    run(
        "train quantile-dqn X --folder out --hidden 1e2,3_0 --max-grad-norm None --double off "
        "--scale-rewards largest --normalize TRUE --curiosity --learning-rate 3e-4"
    )
    expected = {"hidden": [100, 30], "max_grad_norm": None, "double": False, "curiosity": True}
    assert given == [
        {},
        expected | {"scale_rewards": "largest", "normalize": True, "learning_rate": 3e-4},
    ]


def test_slips_get_the_nearest_names_and_no_text_is_evaluated(run, tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    for line, message in [
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo Cartpol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo LunarLandr-v3", "Did you mean 'LunarLander-v3'"),
        ("train ppo CartPole-v1 --learning-rat 1", "--learning-rate"),
        ("train ppo CartPole-v1 --gamma 1-0.01", "expected: number"),
        ("train ppo CartPole-v1 --gamma nan", "expected: number"),
        ("train ppo CartPole-v1 --gamma 2", r"`gamma` must be in \[0, 1\]"),
        ("train ppo CartPole-v1 --hidden open('ran','w')", "integers such as 64,64"),
        ("train ppo CartPole-v1 --activation __name__", "relu"),
        ("train ppo planted:CartPole-v1 --suite gymnasium", "without a module"),
        ("train sac CartPole-v1", "SAC"),
        ("train iql Pendulum-v1", "--data"),
    ]:
        assert re.search(message, run(line, "--folder", "out", fails=True)), line
    assert "no checkpoint" in run("play .", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["planted.py"]


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_has_the_options_of_its_agent_and_of_the_preset_that_it_calls(name, run):
    options = {option.name for option in options_of(name)}
    assert {"hidden", "learning_rate"} <= options and not options & {"key", "aux_loss", "encoder"}
    assert not options & {"task", "folder", "steps", "members", "suite", "data", "seed", "episodes"}
    for other in re.findall(r"return (\w+)\(", inspect.getsource(PRESETS[name])):
        assert other not in PRESETS or keywords_of(other).keys() <= keywords_of(name).keys()
    assert "--learning-rate NUMBER" in run(f"train {name} --help")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "click", None)
    with pytest.raises(SystemExit, match="extra `cli`"):
        cli.main()


def test_make_env_finds_the_suite():
    assert isinstance(rl.make_env("CartPole-v1"), rl.GymnaxEnv)
    assert rl.make_env("CartPole-v1", suite="gymnasium", num_envs=2).num_envs == 2
    for arguments, message in [({"suite": "gymnsium"}, "'gymnasium'"), ({"num_envs": 2}, "preset")]:
        with pytest.raises(ValueError, match=message):
            rl.make_env("CartPole-v1", **arguments)
