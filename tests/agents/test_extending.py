"""An agent that is written outside the package gets all that ours do."""

import ast
import json
import runpy
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest

import eqx_rl as rl

from ..helpers import KEY, ROOT, Count, Table, assert_same, keys, train, window

EXAMPLE = ROOT / "examples" / "custom_agent.py"


@pytest.mark.parametrize("name", ["custom_agent", "munchausen", "lagrangian", "central_critic"])
def test_it_uses_public_names_alone(name):
    for node in ast.walk(ast.parse(EXAMPLE.with_stem(name).read_text())):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("eqx_rl"))


@pytest.mark.slow
def test_a_type_checker_knows_the_agent_of_a_run(tmp_path):
    pytest.importorskip("pyright")
    script = """
        import jax, eqx_rl as rl
        key, env = jax.random.key(0), rl.GymnaxEnv("CartPole-v1")
        agent = rl.PQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        run, _ = rl.train(rl.OnPolicyRun(agent, env, num_envs=2, horizon=4, key=key), 8)
        run.agent.q_network, run.env.params, run.agent.epsilon
        run.agent.actor
        rl.presets.dqn(env, key=key).agent.q_netwrk
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [x for x in json.loads(output)["generalDiagnostics"] if x["severity"] == "error"]
    assert [x["message"].split('"')[1] for x in errors] == ["actor", "q_netwrk"]


@pytest.mark.slow
def test_it_learns_as_a_sharded_population_and_resumes_to_the_same_bits(tmp_path, optimized):
    make_runs, steps = runpy.run_path(str(EXAMPLE))["make_runs"], 40_000
    whole, history = train(make_runs(keys(4)), steps, records=4)
    assert len(whole.agent.gamma.sharding.device_set) == min(jax.device_count(), 4)
    returns = rl.evaluate(whole.agent, whole.env, episodes=8, key=KEY, env_per_member=True)
    assert returns.mean(1).min() > 100  # Random play gets 22.

    def fail(run, history):
        if run.steps[0] == steps // 2:
            raise OSError("The machine is gone.")

    settings = {"records": 4, "checkpoints": rl.Checkpoints(tmp_path, every_steps=8_000)}
    with pytest.raises(OSError, match="gone"):
        train(make_runs(keys(4)), steps, callbacks=fail, **settings)
    seen = []
    resumed, rest = train(
        make_runs(keys(4)), steps, callbacks=lambda run, _: seen.append(run.steps[0]), **settings
    )
    assert seen == [20_000, 30_000, 40_000]
    assert_same((resumed, rest.metrics), (whole, history.metrics))


def test_epochs_refuse_sequences_for_networks_without_a_memory():
    network = rl.MLP(3, 2, key=KEY)
    assert rl.Epochs(1, 2).minibatch_size(network, 8, 4) == 16
    with pytest.raises(TypeError, match="`sequence_length` is for a network with a memory"):
        rl.Epochs(1, 2, sequence_length=4).minibatch_size(network, 8, 4)


class PlainQAgent(rl.AbstractQAgent):
    def __init__(self, q_network):
        self.learner = rl.Learner(q_network)
        self.aux_loss = None
        self.target = rl.Target(q_network)
        self.gamma = jnp.array(0.5)
        self.n_steps = (1,)
        self.exploration = rl.EpsilonGreedy(0.1)
        self.noise_hold = rl.NoiseHold(1)
        self.td_target = rl.GreedyTarget()
        self.td_loss = rl.HuberLoss()
        self.sequences = None


def test_the_networks_of_a_users_q_agent_give_values_in_the_tasks_units():
    agent = rl.ScaledRewards(PlainQAgent(Table([[1, 2]])), max_return=1, by="largest")
    agent = agent.observe(jax.tree.map(lambda x: x[None], window([8])))
    for values in (agent.q_values, agent.q_network, agent.target_network):
        assert values(0).tolist() == [8, 16]


def test_a_users_q_agent_with_a_memory_is_told_to_replay_sequences():
    env = Count()
    spaces = env.observation_space, env.action_space
    encoder = rl.RecurrentEncoder(env.observation_space, key=KEY)
    agent = PlainQAgent(rl.QNetwork(*spaces, encoder=encoder, key=KEY))
    with pytest.raises(ValueError, match=r"rl\.SequenceReplay\.of\(q_network\)"):
        agent.check_spaces(*spaces)
    assert rl.SequenceReplay.of(agent.q_network).length == 32
