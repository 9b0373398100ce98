import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.curiosity._guidance import Guidance

from ..helpers import (
    KEY,
    Aim,
    Count,
    Lock,
    assert_close,
    assert_same,
    differ,
    keys,
    recorded,
    train,
    window,
)
from ..test_contract import PRESETS, RECURRENT, make
from ..worlds import Relay

replace = rl.toolkit.replace


class Fading(rl.AbstractBonus):
    """Every step has the same novelty, which halves with each minibatch."""

    level: jax.Array = eqx.field(converter=jnp.asarray, default=1.0)

    def step(self, transition, memory):
        return self.level, None

    def update(self, transitions, *, key):
        return Fading(self.level / 2)


class Early(rl.AbstractBonus):
    """The `n`-th step of an episode has a novelty of `1 / n`."""

    updates: jax.Array = eqx.field(converter=jnp.asarray, default=0)

    def start(self):
        return 1.0

    def step(self, transition, memory):
        return 1 / memory, memory + 1

    def update(self, transitions, *, key):
        return Early(self.updates + 1)


class Seen(rl.UpdateMetrics):
    rewards: jax.Array
    priorities: jax.Array | None = None


class Listener(rl.AbstractOnPolicyAgent):
    population_shape = ()

    def step(self, obs, memory, *, key, explore=True):
        return 0, None, None

    def update(self, transitions, *, key):
        return self, Seen(transitions.reward)


class ReplayListener(rl.AbstractReplayAgent):
    population_shape, window = (), 1
    step = Listener.step

    def update(self, batch, *, key):
        return self, Seen(batch.items.reward, batch.weights)


def rollout(rewards, **flags):
    return jax.tree.map(lambda x: x[:, None], window(rewards, **flags))


class Given(rl.AbstractBonus):
    """The novelty is the action."""

    def step(self, transition, memory):
        return transition.action, None


def with_novelty(rewards, novelty):
    return replace(rollout(rewards), action=jnp.array(novelty)[:, None])


def test_a_reward_is_mixed_with_its_bonus_by_the_formula():
    agent = rl.Curiosity(Listener(), Given(), max_return=5, weight=2)
    _, seen = agent.update(with_novelty([0, -1, 0], [0, 0, 0.03]), key=KEY)
    # The mean novelty is 0.01, so the divisor is 1 + 100 * 2 * 0.01.
    np.testing.assert_allclose(seen.rewards[:, 0], np.array([-0.1, -1.1, 0.2]) / 3, rtol=1e-5)
    assert_close(seen.metrics, {"bonus": jnp.float32(0.4 / 9), "novelty": jnp.float32(0.01)})


def test_an_agent_that_has_left_gets_no_bonus():
    steps = replace(with_novelty([0, 0, 0], [0, 0.02, 9]), active=jnp.arange(3)[:, None] < 2)
    _, seen = rl.Curiosity(Listener(), Given(), max_return=5, weight=2).update(steps, key=KEY)
    np.testing.assert_allclose(seen.rewards[:, 0], np.array([-0.1, 0.1, 0]) / 3, rtol=1e-5)


@pytest.mark.parametrize("level", [0.1, 1e6])
def test_however_large_a_bonus_is_its_return_stays_within_the_agents_range(level):
    agent = rl.Curiosity(Listener(), Given(), max_return=5)
    _, seen = agent.update(with_novelty([0, 0], [0, level]), key=KEY)
    np.testing.assert_allclose(100 * seen.rewards[:, 0], [-2_500 / 501, 2_500 / 501], rtol=1e-5)


def test_a_replay_agent_takes_random_legal_actions_until_rewards_guide_it():
    agent = rl.Curiosity(ReplayListener(), Fading(), patience=1, num_actions=3)
    obs = rl.Masked(0, jnp.array([True, False, True]))

    def shares(agent, explore=True):
        actions = jax.vmap(lambda key: agent.act(obs, key=key, explore=explore))(keys(4_000))
        return np.bincount(actions, minlength=3) / 4_000

    assert shares(agent.observe(window([-1])))[0] == 1
    agent = agent.observe(window([0]))
    np.testing.assert_allclose(shares(agent), [0.85, 0, 0.15], atol=0.02)
    np.testing.assert_allclose(shares(agent.observe(window([1] * 2_000)))[2], 0.05, atol=0.01)
    assert shares(agent, explore=False)[0] == 1


def test_the_bonus_fades_as_rewards_are_found_but_not_to_nothing():
    def bonus_after(gains, **settings):
        agent = rl.Curiosity(Listener(), Given(), **settings).observe(window([1] * gains))
        _, seen = agent.update(with_novelty([0, 0], [0, 2e-9]), key=KEY)
        return seen.metrics["bonus"] / (200 * 10 * 1e-9)

    assert bonus_after(3, patience=3) == pytest.approx(1 / 4, 1e-4)
    assert bonus_after(500) == pytest.approx(1e-4, 1e-4)
    assert bonus_after(500, patience=jnp.inf) == pytest.approx(1, 1e-4)


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (window([0, -1, 0, -1], terminated=[1, 3]), 0),  # As in DeepSea.
        (window([0, 0, 2, 0], terminated=[2]), 1),
        (window([-1, -1, 0, -1], terminated=[2], truncated=[3]), 1),  # As in Acrobot.
        (window(-np.arange(8)), 0),
        (window(-np.arange(9)), 9),
        (replace(window(np.arange(9)), active=jnp.arange(9) < 3), 2),
    ],
)
def test_rewards_guide_if_they_gain_or_end_a_cost_or_are_shaped(steps, count):
    is_real = jnp.ones(len(steps.reward), bool) if steps.active is None else steps.active
    guidance = Guidance().after_collecting(steps).after_sampling(steps.reward, is_real)
    assert guidance.count == count


def test_an_episodic_bonus_goes_on_across_rollouts_and_starts_afresh_with_each_episode():
    agent = rl.Curiosity(Listener(), [Early(), Fading(1e-9)], max_return=1, weight=1)
    steps = rollout([0, 0, 0, 0, 0], terminated=[1], truncated=[2])
    agent, seen = agent.update(steps, key=KEY)
    expected = np.array([1, 1 / 2, 1, 1, 1 / 2])
    np.testing.assert_allclose(1e9 * seen.rewards[:, 0], expected - expected.mean(), rtol=1e-4)
    agent = agent.observe(rl.toolkit.flatten_steps(steps))
    for later, first in (agent, 1 / 3), (agent.with_episodes_ended(), 1):
        _, seen = later.update(rollout([0]), key=KEY)
        np.testing.assert_allclose(2e9 * seen.metrics["novelty"], first, rtol=1e-4)
    assert agent.bonuses[0].updates == 1


def test_replay_keeps_the_tasks_rewards_and_no_bonus_that_could_go_stale():
    env = Count(reward=-2.0)
    agent = rl.Curiosity(ReplayListener(), [Early(), Fading()])
    agent = rl.Normalized(agent, env.observation_space)
    buffer = rl.ReplayBuffer(rl.example_transition(env, agent), 12, num_envs=2)
    run = rl.OffPolicyRun(
        agent, env, buffer, batch_size=4, warmup_steps=0, update_period=2, key=KEY
    )
    run, history = train(run, 12, records=3)
    stored = run.buffer._ring.items
    assert (stored.reward == -2).all() and history.episode_return[-1] == -6
    np.testing.assert_allclose(stored.novelty, np.repeat([1, 1 / 2, 1 / 3] * 2, 2))
    early, fading = run.agent.bonuses
    assert early.updates == 0 and fading.level == 1 / 8
    batch = run.buffer.sample(8, key=KEY, window=1)
    _, seen = run.agent.update(batch, key=KEY)
    assert seen.metrics["novelty"] == pytest.approx(batch.items.novelty.mean() / 8)
    assert history.metrics["bonus"].shape == (3,)


ONLINE = sorted({*PRESETS, *RECURRENT} - {"bc", "iql", "td3_bc", "alphazero"})


@pytest.mark.parametrize("name", ONLINE)
def test_every_online_preset_takes_it(name, without_type_checks):
    run = eqx.filter_eval_shape(make, name, 0.1, KEY, curiosity=True)
    assert all(isinstance(x, rl.AbstractBonus) for x in run.agent.bonuses)
    if name in ("mappo", "qmix", "recurrent dqn", "shac"):
        run = eqx.filter_eval_shape(make, name, 0.1, KEY, curiosity=[rl.RND, rl.E3B])
        assert {"bonus", "novelty"} <= eqx.filter_eval_shape(type(run).step, run)[1].metrics.keys()


def test_each_agent_of_a_team_has_an_episode_of_its_own():
    env = Relay()

    @eqx.filter_vmap
    def member(key):
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(), key=key)
        agent = rl.Curiosity(rl.DQN(network, n_steps=1), Early())
        return agent, rl.ReplayBuffer(rl.example_transition(env, agent), 8, num_envs=2)

    agents, buffers = member(keys(3))
    run = rl.OffPolicyRun(rl.Team(agents), env, buffers, batch_size=2, warmup_steps=0, key=KEY)
    stored = train(run, 6)[0].buffer._ring.items.novelty[:, :6:2]
    np.testing.assert_allclose(stored, [[1, 1, 1], [1, 1 / 2, 1], [1, 1 / 2, 1 / 3]])


@pytest.mark.slow
def test_a_population_learns_alike_in_any_unit_of_reward_and_resumes(tmp_path):
    def build(reward):
        env = rl.MapReward(Lock(), eqx.Partial(jnp.multiply, reward))
        sizes = {"hidden": (4,), "capacity": 64, "warmup_steps": 8, "batch_size": 4}
        return rl.presets.dqn(env, curiosity=[rl.RND, rl.E3B], **sizes, key=KEY)

    runs = eqx.filter_vmap(build)(jnp.array([1, 2.0**-12]))
    whole, history = train(runs, 64)
    assert differ(whole.agent.bonuses[0], runs.agent.bonuses[0])
    assert_close(*(rl.member(whole.agent, i).agent.agent for i in range(2)))
    np.testing.assert_allclose(*history.metrics["bonus"], rtol=1e-4)
    train(runs, 32, checkpoints=rl.Checkpoints(tmp_path))
    assert_same(train(runs, 64, checkpoints=rl.Checkpoints(tmp_path))[0], whole)
    rl.save(tmp_path / "agent.safetensors", whole.agent)
    assert_same(rl.load(tmp_path / "agent.safetensors"), whole.agent)


def test_a_learned_model_can_predict_the_bonus_where_all_rewards_are_equal():
    sizes = {"hidden": (4,), "horizon": 2, "num_samples": 10}
    agent = rl.presets.pets(Count(reward=0.0), curiosity=Early, **sizes, key=KEY).agent
    obs = jnp.zeros((3, 1))
    agent = agent.observe(window([0, 0, 0], obs=obs[0], next_obs=obs))
    assert agent.unwrapped.model._targets.std[-1] > 0


def test_recorded_steps_need_an_episodic_bonus_only_for_an_agent_that_has_one():
    def run_on(data, curiosity):
        run = make("dqn", 0.1, KEY, curiosity=curiosity, n_steps=1)
        sizes = {"batch_size": 2, "warmup_steps": 0}
        return rl.OffPolicyRun(run.agent, Lock(), run.buffer, data=data, **sizes, key=KEY)

    plain = recorded(Lock(), 8)
    with pytest.raises(ValueError, match="lifelong bonus alone"):
        run_on(plain, Early)
    steps = replace(plain._ring.items, novelty=jnp.ones(8))
    curious = rl.ReplayBuffer(jax.tree.map(lambda x: x[0], steps), 8).extend(steps)
    assert eqx.filter_eval_shape(run_on(curious, False).step)[1].metrics


class Forgetful(rl.AbstractBonus):
    def step(self, transition, memory):
        return 1.0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("dqn", 0.1, KEY, curiosity="rnd"), "must be an `rl.RND`"),
        (lambda: make("dqn", 0.1, KEY, curiosity=True, scale_rewards=False), "scaled rewards"),
        (lambda: make("rainbow", 0.1, KEY, curiosity=True, v_max=1), "range of values"),
        (lambda: make("alphazero", 0.1, KEY, curiosity=True), "two players"),
        (lambda: make("pets", 0.1, KEY, curiosity=True, reward=lambda *_: 0.0), "no bonus"),
        (lambda: make("ppo", 0.1, KEY, curiosity=Forgetful), r"`\(novelty, memory\)`"),
        (
            lambda: make("ppo", 0.1, KEY, curiosity=rl.RND(rl.Box(0, 1, (5,)), key=KEY)),
            "pass its class",
        ),
        (lambda: rl.Curiosity(rl.presets.ppo(Aim(), key=KEY).agent, Early(), weight=-1), "weight"),
    ],
)
def test_what_cannot_work_is_refused_when_the_run_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_wrong_number_of_actions_is_refused():
    env = Count()
    network = rl.QNetwork(env.observation_space, env.action_space, key=KEY)
    agent = rl.Curiosity(rl.DQN(network), rl.RND(env.observation_space, key=KEY), num_actions=3)
    with pytest.raises(ValueError, match="`num_actions` is 3"):
        agent.check_spaces(env.observation_space, env.action_space)
