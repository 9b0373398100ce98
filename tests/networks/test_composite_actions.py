"""Dicts and tuples of actions, and actors that return distrax distributions."""

import itertools

import distrax
import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces

import eqx_rl as rl

from ..helpers import KEY, Aim, Lock, assert_close, assert_same, differ, keys, train

OBS = rl.Box(0, 1, (1,))


def flags(*shape):
    return rl.Box(False, True, shape, bool)


class Mixer(rl.AbstractEnv):
    """One step, best with channel 2, switches (1, 0) and level 3. Channel 1 is illegal."""

    @property
    def observation_space(self):
        return rl.Masked(OBS, {"channel": flags(3)})

    @property
    def action_space(self):
        switches = rl.Box(0, 1, (2,), np.int8)
        return {"channel": rl.Discrete(3), "rest": (switches, rl.Box(0, 4, ()))}

    def reset(self, *, key):
        return 0, rl.Masked(jnp.ones(1), {"channel": jnp.array([True, False, True])})

    def step(self, state, action, *, key):
        switches, level = action["rest"]
        wrong = (action["channel"] != 2) + (switches != jnp.array([1, 0])).sum() + abs(level - 3)
        info = {"illegal": action["channel"] == 1}
        return state, rl.Step(self.reset(key=key)[1], -wrong, True, False, info)


class Arms(rl.AbstractEnv):
    """One step, in which each box of the action has a target of its own."""

    observation_space = property(lambda self: OBS)
    action_space = property(lambda self: {"a": rl.Box(0, 10, (2, 1)), "b": (rl.Box(-1, 1, ()),)})

    def reset(self, *, key):
        return 0, jnp.ones(1)

    def step(self, state, action, *, key):
        miss = abs(action["a"][:, 0] - jnp.array([2, 7])).sum() / 5 + abs(action["b"][0] + 0.5)
        return state, rl.Step(jnp.ones(1), -miss, True, False)


def test_the_probabilities_of_discrete_parts_sum_to_one_and_match_the_draws():
    space = rl.Discrete(3), rl.Box(-1, 0, (2,), np.int8)
    seen = rl.Masked(OBS, (flags(3), flags(2, 2)))
    obs = rl.Masked(jnp.ones(1), (jnp.array([1, 0, 1], bool), jnp.array([[1, 1], [0, 1]], bool)))
    actor = rl.CompositeActor(seen, space, hidden=(), key=KEY)
    actor = eqx.tree_at(lambda a: a.mlp.layers[0].bias, actor, jr.normal(KEY, (7,)))
    (first, rest), draws, log_probs = jax.vmap(lambda k: actor.propose(obs, key=k))(keys(4000))
    actions, rows, counts = np.unique(np.c_[first, rest], True, False, True, axis=0)
    assert actions.tolist() == [list(x) for x in itertools.product([0, 2], [-1, 0], [0])]
    chances = np.exp(log_probs[rows])
    assert chances.sum() == pytest.approx(1) and rest.dtype == np.int8
    np.testing.assert_allclose(counts / 4000, chances, atol=0.03)
    again, entropy = jax.vmap(lambda draw: actor.assess(obs, draw))(draws)
    assert_close((again, entropy[0]), (log_probs, np.float32(scipy.stats.entropy(chances))))
    greedy = actor(obs)
    assert [greedy[0], *greedy[1]] == actions[chances.argmax()].tolist()


def test_a_continuous_part_adds_its_gaussians_density():
    actor = rl.CompositeActor(OBS, (rl.Discrete(4), rl.Box(2, 6, (2,))), std=0.5, key=KEY)
    (_, level), (_, draw), log_prob = actor.propose(jnp.zeros(1), key=KEY)
    np.testing.assert_allclose(level, 4 + 2 * np.tanh(draw), 1e-5)
    expected = np.log(1 / 4) + scipy.stats.norm(0, 0.5).logpdf(draw).sum()
    assert log_prob == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("settings", [{}, {"std": 0.5, "std_gain": 0.3}])
def test_ppos_settings_of_the_deviation_reach_a_continuous_part(settings):
    actor = rl.presets.ppo(Mixer(), hidden=(), normalize=False, **settings, key=KEY).agent.actor
    moved = eqx.tree_at(
        lambda x: x.mlp.layers[-1].bias, actor, replace_fn=lambda x: x.at[-1].add(1)
    )
    obs = Mixer().reset(key=KEY)[1]
    first, later = (x._heads(obs)[1][1][0] for x in (actor, moved))
    assert first == pytest.approx(settings.get("std", 1.25), rel=0.01)
    assert jnp.log(later / first) == pytest.approx(settings.get("std_gain", 0.1), rel=0.01)


def test_a_gain_of_the_deviation_is_refused_where_no_action_has_one():
    with pytest.raises(ValueError, match="`std_gain` is for continuous actions"):
        rl.CompositeActor(OBS, (rl.Discrete(4), flags(2)), std_gain=0.5, key=KEY)
    with pytest.raises(ValueError, match="`std_gain` is for continuous actions"):
        rl.presets.ppo(Lock(), std_gain=0.5, key=KEY)


def population(preset, env, **settings):
    return eqx.filter_jit(eqx.filter_vmap(lambda key: preset(env, **settings, key=key)))(keys(3))


@pytest.mark.slow
def test_ppo_finds_every_part_of_the_best_action_and_takes_no_illegal_one(tmp_path):
    rl.check_env(env := Mixer(), steps=20)
    runs = population(rl.presets.ppo, env, hidden=(8,), horizon=4, learning_rate=3e-3)
    trained, history = train(runs, 10_000)
    assert rl.evaluate(trained.agent, env, episodes=1, key=KEY).min() > -0.15
    assert not history.info["illegal"].any() and history.episode_return[:, 0].max() < -2
    rl.save(tmp_path / "runs", trained)
    assert_same(rl.load(tmp_path / "runs", runs), trained)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [rl.presets.sac, rl.presets.td3])
def test_sac_and_td3_learn_a_dict_of_boxes(preset, optimized):
    runs = population(preset, Arms(), hidden=(32,), batch_size=32, warmup_steps=300)
    assert rl.evaluate(runs.agent, Arms(), episodes=1, key=KEY).max() < -0.6
    runs, _ = train(runs, 3_000)
    assert rl.evaluate(runs.agent, Arms(), episodes=1, key=KEY).min() > -0.3


@pytest.mark.parametrize(
    "name",
    [
        "DQN",
        "Rainbow",
        "Quantile_DQN",
        "Bootstrapped_DQN",
        "PQN",
        "APG",
        "SHAC",
        "PETS",
        "MuZero",
        "SAC",
        "TD3",
    ],
)
def test_other_agents_refuse_them_by_name(name):
    for env in [Mixer()] if name in ("SAC", "TD3") else [Mixer(), Arms()]:
        with pytest.raises(TypeError, match=rf"^{name.replace('_', '')} .*rl\.presets\.ppo"):
            getattr(rl.presets, name.lower())(env, key=KEY)


@pytest.mark.parametrize(
    ("legal", "message"),
    [
        (flags(3), "must mirror the action"),
        ({"chanel": flags(3)}, "must mirror the action"),
        ({"channel": flags(4)}, r"`legal\['channel'\]` must be `rl.Box\(False, True, \(3,\)"),
        ({"rest": (None, flags(2))}, "masks continuous actions"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(legal, message):
    class Wrong(rl.AbstractWrapper):
        observation_space = property(lambda self: rl.Masked(OBS, legal))

        def reset(self, *, key):
            return 0, rl.example_transition(self).obs

    with pytest.raises(ValueError, match=message):
        rl.presets.ppo(Wrong(Mixer()), key=KEY)


class Panel(gymnasium.Env):
    """Pays the sum of the action's numbers, and raises on one that its mask forbids."""

    observation_space = spaces.Discrete(2)

    def __init__(self, space, mask=None, best=None):
        self.action_space, self.info = space, {} if mask is None else {"action_mask": mask}
        self.best = best

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        total = sum(np.sum(x) for x in jax.tree.leaves(action))
        assert self.action_space.contains(action) and total <= self.best
        return 1, float(total), True, False, self.info


DIALS = spaces.MultiDiscrete([3, 4], start=[1, 0])
PANELS = {
    "MultiBinary": (spaces.MultiBinary([2, 2]), None, 4),
    "a tuple of masks": (DIALS, (np.int8([1, 1, 0]), np.int8([1, 1, 1, 0])), 4),
    "joined masks": (DIALS, np.int8([1, 1, 0, 1, 1, 1, 0]), 4),
    "Dict": (spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2)), {"a": [1, 1, 0]}, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PANELS)
def test_ppo_learns_gymnasiums_spaces_within_their_masks(name):
    _, mask, best = PANELS[name]
    env = rl.GymnasiumEnv(lambda: Panel(*PANELS[name]), num_envs=8, action_mask=mask is not None)
    run = rl.presets.ppo(env, hidden=(), horizon=4, learning_rate=0.03, key=KEY)
    run, history = train(run, 320)
    assert history.episode_return[0] < best - 1 < best - 0.5 < history.episode_return[-1]


@pytest.mark.parametrize("name", ["a tuple of masks", "joined masks", "Dict"])
@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_the_masks_of_a_vector_environment_are_each_environments_own(name, mode):
    vector = gymnasium.vector.SyncVectorEnv([lambda: Panel(*PANELS[name])] * 2, autoreset_mode=mode)
    env = rl.GymnasiumEnv(gymnasium.vector.VectorWrapper(vector), action_mask=True)
    pool = env._pool(1)
    first = pool.reset([0])
    zeros = jax.tree.map(lambda x: np.stack([x, x]), rl.example_transition(env).action)
    for obs in (first, pool.step(zeros)[0]):
        assert jax.tree.leaves(obs.legal)[0].tolist() == [[True, True, False]] * 2


class Own(eqx.Module):
    mlp: rl.MLP
    make: object = eqx.field(static=True)

    def __init__(self, make, outputs, key=KEY):
        self.mlp, self.make = rl.MLP(1, outputs, hidden=(16,), key=key), make

    def __call__(self, obs):
        return self.make(self.mlp(jnp.float32(jax.tree.leaves(obs)[0]).reshape(1)))


def normal(x):
    return distrax.Normal(x[:1], jnp.exp(x[1:]))


def squashed(x):
    to_bounds = distrax.Chain([distrax.ScalarAffine(2.5, 2.5), distrax.Tanh()])
    diagonal = distrax.MultivariateNormalDiag(x[:1], jnp.exp(x[1:]))
    return distrax.Transformed(diagonal, distrax.Block(to_bounds, 1))


def flow(x):
    """The same as `squashed`, with the weights in a bijector."""
    learned = distrax.ScalarAffine(x[:1], log_scale=x[1:])
    chain = distrax.Chain([distrax.ScalarAffine(2.5, 2.5), distrax.Tanh(), learned])
    return distrax.Independent(distrax.Transformed(distrax.Normal(jnp.zeros(1), 1.0), chain), 1)


def beta(x):
    shape = 1 + jax.nn.softplus(3 * x)
    return distrax.Transformed(distrax.Beta(shape[:1], shape[1:]), distrax.ScalarAffine(0.0, 5.0))


def ppo_run(actor, env, key):
    rate = rl.LinearSchedule(3e-3, 0.0, 190)  # Or it would overshoot once its deviation is small.
    agent = rl.PPO(actor, rl.ValueNetwork(env.observation_space, key=key), learning_rate=rate)
    return rl.OnPolicyRun(agent, env, num_envs=16, horizon=4, key=key)


def sac_run(actor, env, key):
    critics = rl.CriticEnsemble(env.observation_space, env.action_space, hidden=(32, 32), key=key)
    agent = rl.SAC(actor, critics, learning_rate=3e-3, temperature=0.1)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 1_000, num_envs=4)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=32, warmup_steps=200, key=key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_run", "make"),
    [(ppo_run, normal), (ppo_run, flow), (ppo_run, beta), (sac_run, squashed)],
)
def test_an_actor_that_returns_a_distribution_learns(make_run, make):
    runs = eqx.filter_vmap(lambda key: make_run(Own(make, 2, key), Aim(), key))(keys(2))
    runs, _ = train(runs, 12_000 if make_run is ppo_run else 4_000)
    assert isinstance(runs.agent.actor, Own)
    # The best constant action has -0.5.
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.25


@pytest.mark.parametrize("kind", [distrax.Categorical, distrax.Softmax])
def test_a_categorical_is_masked_without_the_actors_help(kind):
    agent = ppo_run(Own(kind, 3), Lock(), KEY).agent
    steps = rl.rollout(agent, Lock(), steps=200, key=KEY)[0]
    assert steps.obs.legal[np.arange(200), steps.action].all()
    assert set(steps.action[steps.obs.obs["digit"] == 0].tolist()) == {1, 2}


@pytest.mark.slow
def test_a_dict_of_distributions_or_a_joint_one_gives_a_dict_of_actions():
    def parts(x):
        switches = distrax.Independent(distrax.Bernoulli(x[3:5]), 1)
        rest = switches, distrax.Normal(x[5], 1.0)
        return {"channel": distrax.Categorical(x[:3]), "rest": rest}

    def joint(x):
        return distrax.Joint(parts(x))

    runs = [train(ppo_run(Own(make, 6), Mixer(), KEY), 640) for make in (parts, joint)]
    assert_same(runs[0][0].agent, runs[1][0].agent)
    assert differ(runs[0][0].agent.actor, Own(parts, 6)) and not runs[0][1].info["illegal"].any()


@pytest.mark.slow
@pytest.mark.parametrize("make", [squashed, flow])
def test_a_saturated_tanh_keeps_ppo_finite_and_its_first_ratio_at_one(make):
    actor = eqx.tree_at(lambda a: a.mlp.layers[-1].bias, Own(make, 2), jnp.array([30.0, 0.0]))
    critic = rl.ValueNetwork(Aim().observation_space, key=KEY)
    agent = rl.PPO(actor, critic, num_epochs=1, num_minibatches=1)
    run, history = train(rl.OnPolicyRun(agent, Aim(), num_envs=4, horizon=2, key=KEY), 8)
    assert abs(history.metrics["kl"][0]) < 1e-6 and np.isfinite(history.metrics["entropy"][0])
    assert not history.diverged[0] and run.agent.act(jnp.ones(1), key=KEY) == 5


def test_sacs_default_entropy_is_converted_to_the_actions_units():
    agent = sac_run(Own(squashed, 2), Aim(), KEY).agent
    assert agent.target_entropy == pytest.approx(np.log(2.5) - 1)


def test_an_actor_that_returns_something_else_is_refused():
    with pytest.raises(TypeError, match=r"or return a distrax distribution.*float32\[2\]"):
        ppo_run(Own(jnp.tanh, 2), Aim(), KEY)


def test_an_actor_with_the_wrong_number_of_actions_is_refused():
    wider = Mixer().action_space | {"channel": rl.Discrete(5)}
    for actor, env in [
        (Own(distrax.Categorical, 5), Lock()),
        (rl.CompositeActor(OBS, wider, key=KEY), Mixer()),
    ]:
        with pytest.raises(ValueError, match="chooses among 5 actions, but the environment has 3"):
            ppo_run(actor, env, KEY)


def test_a_distribution_without_a_mode_or_a_mean_acts_by_its_median():
    actor = Own(lambda x: distrax.ClippedNormal(0 * x + 4.0, 1.0, 0.0, 5.0), 1)
    action = ppo_run(actor, Aim(), KEY).agent.act(jnp.ones(1), key=KEY, explore=False)
    assert action[0] == pytest.approx(4, abs=0.2)
