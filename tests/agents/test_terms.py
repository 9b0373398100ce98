"""A term of the user's takes the place of one of ours, and the agent can do all that it could."""

import dataclasses
import runpy

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import (
    KEY,
    ROOT,
    Aim,
    Lock,
    Table,
    assert_same,
    batch_of,
    differ,
    keys,
    train,
    window,
)
from ..test_contract import ON_POLICY, PRESETS, REPLAY, SEQUENCES
from ..worlds import Relay

MUNCHAUSEN = runpy.run_path(str(ROOT / "examples" / "munchausen.py"))
LAGRANGIAN = runpy.run_path(str(ROOT / "examples" / "lagrangian.py"))


class CostlyLock(Lock):
    def step(self, state, action, *, key):
        state, step = Lock.step(self, state, action, key=key)
        return state, dataclasses.replace(step, info={"cost": 1.0 + action, "other": 0})


class CostlyDoors(gymnasium.Env):
    """Three steps, at each of which one door is locked. Door `i` costs `i + 1`."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def observe(self):
        return np.array([self.time], np.float32), {"action_mask": np.arange(3) != self.time % 3}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert action != self.time % 3
        self.time += 1
        obs, info = self.observe()
        return obs, float(action), self.time == 3, False, info | {"cost": 1.0 + action}


SOURCES = {"jax": CostlyLock, "gymnasium": lambda: rl.GymnasiumEnv(CostlyDoors, num_envs=2)}


def test_munchausens_target_is_that_of_the_paper():
    values = np.array([[1.0, 1.02, 9], [2, 7, 2.03], [np.nan] * 3])
    agent = rl.DQN(Table(values), td_target=MUNCHAUSEN["munchausen"], gamma=0.5, n_steps=1)
    obs = rl.Masked(0, np.array([True, True, False]))
    goes_on = window([1], obs=obs, next_obs=rl.Masked(jnp.array([1]), jnp.array([[1, 0, 1]], bool)))
    nothing = rl.Masked(jnp.array([2]), jnp.zeros((1, 3), bool))
    ends = window([1], obs=obs, next_obs=nothing, terminated=[0])
    _, info = agent.update(batch_of(goes_on, ends), key=KEY)
    bonus = -0.9 * 0.03 * np.log1p(np.exp(0.02 / 0.03))
    policy = np.exp([0, 1]) / np.exp([0, 1]).sum()
    soft_value = (policy * ([2, 2.03] - 0.03 * np.log(policy))).sum()
    errors = np.array([bonus + 0.5 * soft_value, bonus])
    np.testing.assert_allclose(info.priorities, errors**2 / 2, rtol=1e-3)


def test_no_gradient_flows_through_a_target_and_a_loss_can_record_numbers():
    def conservative(sample, target):
        gap = jax.nn.logsumexp(sample.values) - sample.value
        return (sample.value - target) ** 2 / 2 + gap, {"gap": gap}

    terms = {"td_target": lambda sample: sample.values[1] + 1, "td_loss": conservative}
    agent = rl.DQN(Table([[0, 0]]), n_steps=1, **terms)
    _, info = agent.update(batch_of(window([0])), key=KEY)
    assert info.metrics["gap"] == pytest.approx(np.log(2))
    assert info.grad_norm == pytest.approx(np.hypot(-1 - 0.5, 0.5))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("example", ["munchausen", "lagrangian"])
@pytest.mark.slow
def test_the_examples_resume_as_a_population_with_a_memory_and_masks(example, source, tmp_path):
    make, sizes = {
        "munchausen": (MUNCHAUSEN["make_run"], REPLAY | SEQUENCES),
        "lagrangian": (LAGRANGIAN["make_run"], ON_POLICY),
    }[example]
    env = SOURCES[source]()
    runs = eqx.filter_vmap(lambda key: make(env, key, hidden=(4,), recurrent=True, **sizes))(
        keys(2)
    )
    checkpoints = rl.Checkpoints(tmp_path)
    half, _ = train(runs, 16, records=1, checkpoints=checkpoints)
    resumed, history = train(runs, 32, records=2, checkpoints=checkpoints)
    assert resumed.steps.tolist() == [32, 32] and not history.diverged.any()
    assert differ(resumed.agent.unwrapped.learner.model, half.agent.unwrapped.learner.model)
    if source == "jax":  # Gymnasium's episodes begin anew.
        assert_same(resumed, train(runs, 32)[0])
    if example == "lagrangian":
        assert (history.metrics["cost"] >= 1).all()
        assert (np.diff(history.metrics["multiplier"]) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_munchausen_learns(source, optimized):
    env = rl.GymnaxEnv("CartPole-v1")
    if source == "gymnasium":
        env = rl.GymnasiumEnv("CartPole-v1", num_envs=8)
    run, _ = train(eqx.filter_jit(lambda: MUNCHAUSEN["make_run"](env, KEY))(), 30_000)
    assert rl.evaluate(run.agent, env, episodes=8, key=KEY).mean() > 100  # Random play gets 22.


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_the_multiplier_keeps_the_cost_near_its_limit(source, optimized):
    env = LAGRANGIAN["Tempting"](rl.GymnaxEnv("CartPole-v1"))
    if source == "gymnasium":
        env = rl.GymnasiumEnv(LAGRANGIAN["tempting_in_gymnasium"], num_envs=32)
    make = eqx.filter_vmap(lambda limit: LAGRANGIAN["make_run"](env, KEY, limit))
    with jax.numpy_rank_promotion("allow"):
        _, history = train(eqx.filter_jit(make)(jnp.array([0.1, 1])), 200_000, records=2)
    limited, free = history.metrics["cost"][:, -1]
    assert limited < 0.2 and free > 0.4 and history.episode_return[0, -1] > 200


class CostAsTarget(eqx.Module):
    reads_info = ("cost",)

    def __call__(self, sample):
        return sample.info["cost"]


@pytest.mark.parametrize("source", SOURCES)
def test_the_info_that_a_term_names_reaches_it_through_a_buffer(source):
    def miss(sample, target):
        return (sample.value - target) ** 2, {"miss": jnp.abs(target - 1 - sample.action)}

    terms = {"td_target": CostAsTarget(), "td_loss": miss}
    run = rl.presets.dqn(SOURCES[source](), hidden=(), **REPLAY, **terms, key=KEY)
    run, history = train(run, 16, records=1)
    steps = run.buffer.sample(8, key=KEY).items
    assert steps.info.keys() == {"cost"} and (steps.info["cost"] == 1 + steps.action).all()
    assert history.metrics["miss"] == 0 and history.metrics["loss"] > 0


def test_info_that_cannot_reach_the_agent_is_refused():
    with pytest.raises(ValueError, match=r"`info\['cost'\]` is needed"):
        rl.presets.dqn(Lock(), td_target=CostAsTarget(), key=KEY)
    with pytest.raises(ValueError, match=r"`info\['cost'\]` is needed"):
        LAGRANGIAN["make_run"](Lock(), KEY)
    on_host = LAGRANGIAN["make_run"](rl.GymnasiumEnv("CartPole-v1", num_envs=2), KEY, **ON_POLICY)
    with pytest.raises(ValueError, match=r"`info\['cost'\]` is needed"):
        train(on_host, 8)
    plain = rl.presets.dqn(CostlyLock(), **REPLAY, key=KEY)
    with pytest.raises(ValueError, match="buffer does not store"):
        train(eqx.tree_at(lambda run: run.agent.td_target, plain, CostAsTarget()), 8)


@pytest.mark.parametrize("reads_info", [(), ("other",)])
def test_a_term_that_reads_info_which_it_has_not_named_is_told_to(reads_info):
    def target(sample):
        return sample.info["cost"]

    target.reads_info = reads_info
    run = rl.presets.dqn(CostlyLock(), hidden=(), **REPLAY, td_target=target, key=KEY)
    with pytest.raises((KeyError, TypeError), match="`reads_info = "):
        train(run, 8)


def test_a_terms_metric_cannot_replace_the_gradients_norm():
    def loss(sample, target):
        return (sample.value - target) ** 2, {"grad_norm": target}

    run = rl.presets.dqn(CostlyLock(), hidden=(), **REPLAY, td_loss=loss, key=KEY)
    with pytest.raises(ValueError, match="has a `grad_norm` already"):
        train(run, 8)


TERMS = {
    "dqn": "td_target td_loss",
    "rainbow": "td_target td_loss",
    "quantile_dqn": "td_target td_loss",
    "bootstrapped_dqn": "td_target td_loss",
    "sac": "td_target td_loss policy_loss",
    "droq": "policy_loss",
    "crossq": "td_target",
    "xqc": "td_target td_loss",
    "mrq": "prediction_loss td_target td_loss policy_loss",
    "td3_bc": "policy_loss",
    "iql": "value_loss policy_loss",
    "ppo": "td_target advantages policy_loss value_loss",
    "ppo_mujoco": "value_loss",
    "pqn_minatar": "td_target",
    "shac": "td_target",
    "alphazero": "td_target",
}


@pytest.mark.parametrize(("name", "term"), [(k, x) for k in TERMS for x in TERMS[k].split()])
def test_each_term_is_used_and_its_shape_is_checked(name, term):
    def step(key):
        env, sizes = PRESETS[name]
        wrong = {term: lambda *_: jnp.zeros((7, 1))}
        return getattr(rl.presets, name)(env(), hidden=(4,), **sizes, **wrong, key=key).step()

    with pytest.raises((TypeError, ValueError), match=f"`{term}` must give"):
        eqx.filter_eval_shape(step, KEY)


@pytest.mark.parametrize(
    ("preset", "env", "settings"),
    [
        (rl.presets.dqn, Lock, {"double": False, "td_target": abs}),
        (rl.presets.dqn, Lock, {"epsilon": 0.1, "exploration": rl.EpsilonGreedy(0.2)}),
        (rl.presets.ppo, Aim, {"clip": 0.1, "policy_loss": abs}),
        (rl.presets.sac, Aim, {"pessimistic_actor": False, "policy_loss": abs}),
    ],
)
def test_a_setting_of_a_part_that_was_replaced_is_refused(preset, env, settings):
    setting, part = settings
    with pytest.raises(TypeError, match=f"`{setting}` is a setting of the default `{part}`"):
        eqx.filter_eval_shape(lambda: preset(env(), **settings, key=KEY))


def test_an_exploration_of_the_users_is_given_the_values_and_the_mask():
    class Worst(rl.AbstractExploration):
        def __call__(self, q_values, legal, updates, *, key):
            return jnp.argmin(jnp.where(legal, q_values, jnp.inf))

    for kind in (rl.DQN, rl.PQN):
        agent = kind(Table([[2, 0, 1]]), exploration=Worst())
        assert agent.act(0, key=KEY) == 1 and agent.act(0, key=KEY, explore=False) == 0
        assert agent.act(rl.Masked(0, jnp.array([True, False, True])), key=KEY) == 2


def test_presets_take_the_parts_that_their_networks_do():
    encoder = eqx.nn.Linear(1, 3, key=KEY)
    ppo = rl.presets.ppo(Aim(), encoder=encoder, **ON_POLICY, key=KEY).agent.unwrapped
    assert_same(ppo.critic.encoder, encoder)
    assert ppo.learner.model[1].encoder is None
    sizes = REPLAY | SEQUENCES
    run, _ = eqx.filter_eval_shape(
        lambda: rl.presets.rainbow(Lock(), recurrent=True, **sizes, key=KEY).step()
    )
    assert isinstance(run.agent.unwrapped.q_network.encoder, rl.RecurrentEncoder)


def test_a_replay_agent_with_a_central_critic_finds_the_world_in_its_batches():
    class Watching(rl.AbstractAgentWrapper):
        needs = rl.Needs(central_critic=True)

        def update(self, batch, *, key):
            agent, report = super().update(batch, key=key)
            passed = batch.items.next_critic_obs["world"] - batch.items.critic_obs["world"]
            return agent, report.with_metrics(passed=passed[:, 0].mean())

    sizes = REPLAY | {"capacity": 48, "n_steps": 1, "prioritized": False}
    run = rl.presets.dqn(Relay(), hidden=(), wrap=Watching, **sizes, key=KEY)
    assert train(run, 8, records=1)[1].metrics["passed"] == 1
