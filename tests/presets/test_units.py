"""No preset minds a task's units, and what a user reads stays in them."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Table, assert_close, batch_of, differ, slow_for, train, window


class Drift(rl.AbstractEnv):
    """A point that is pushed along a line. `units` multiply observations, rewards and actions."""

    units: jax.Array
    is_discrete: bool = eqx.field(static=True)
    observation_space = property(lambda self: rl.Box(-jnp.inf, jnp.inf, (1,)))

    @property
    def action_space(self):
        return rl.Discrete(2) if self.is_discrete else rl.Box(0.0, self.units[2], (1,))

    def reset(self, *, key):
        place = jax.random.normal(key, (1,))
        return place, self.units[0] * place

    def step(self, place, action, *, key):
        place += 0.7 * (action if self.is_discrete else action / self.units[2]) - 0.3
        reward = -self.units[1] * jnp.abs(place[0])
        return place, rl.Step(self.units[0] * place, reward, jnp.abs(place[0]) > 1.5, False)


# Powers of 2 change no rounding, so the runs must agree closely.
UNITS = jnp.array([[1, 1, 1], [2.0**-20, 2.0**14, 2.0**10], [2.0**12, 2.0**-20, 2.0**-8]])
REPLAY = {"capacity": 64, "batch_size": 8, "warmup_steps": 16, "num_envs": 2}
ROLLOUTS = {"num_envs": 4, "horizon": 4, "num_epochs": 1, "num_minibatches": 2}
PRESETS = {
    "dqn": (True, REPLAY),
    "rainbow": (True, REPLAY | {"num_atoms": 5}),
    "quantile_dqn": (True, REPLAY | {"num_atoms": 2}),
    "bootstrapped_dqn": (True, REPLAY | {"num_heads": 2}),
    "xqc": (False, REPLAY | {"num_atoms": 5}),
    "muzero": (True, REPLAY | {"num_simulations": 2, "unroll_steps": 1, "latent_size": 4}),
    "mrq": (False, REPLAY | {"unroll_steps": 1}),
    "sac": (False, REPLAY),
    "td3": (False, REPLAY),
    "ppo": (False, ROLLOUTS),
    "pqn": (True, ROLLOUTS),
    "iql": (False, {"batch_size": 8}),
}


@pytest.mark.parametrize("name", slow_for(PRESETS, lambda name: name != "dqn"))
def test_a_preset_learns_the_same_in_any_units_and_reports_in_those(name):
    is_discrete, sizes = PRESETS[name]

    def make(units):
        env, data = Drift(units, is_discrete), []
        if name == "iql":
            policy = lambda obs, key: env.action_space.sample(key=key)  # noqa: E731
            steps, _ = rl.rollout(policy, env, steps=32, key=KEY)
            data = [rl.ReplayBuffer(rl.example_transition(env), 32).extend(steps)]
        run = getattr(rl.presets, name)(env, *data, hidden=(4,), **sizes, key=KEY)
        if name in ("ppo", "pqn"):  # A first rollout is collected before any statistics exist.
            first, _ = rl.rollout(
                lambda obs, key: env.action_space.sample(key=key), env, steps=8, key=KEY
            )
            run = eqx.tree_at(lambda run: run.agent, run, run.agent.observe(first))
        return run

    runs = eqx.filter_jit(eqx.filter_vmap(make))(UNITS)
    trained, history = train(runs, 48, records=1)
    weights = eqx.filter(trained.agent.unwrapped.learner.model, eqx.is_inexact_array)
    first, *others = (rl.member(weights, i) for i in range(3))
    assert_close(others, [first] * 2, 1e-4)
    assert differ(trained.agent.unwrapped.learner.model, runs.agent.unwrapped.learner.model)
    for metric in history.metrics.keys() & {"q_value", "value", "td_error", "value_limit"}:
        in_first_units = history.metrics[metric][:, 0] / np.asarray(UNITS[:, 1])
        np.testing.assert_allclose(in_first_units, in_first_units[0], 1e-3, err_msg=metric)


def wrapped(agent):
    """Its observations have mean 11 and deviation 1, and its rewards are divided by 50."""
    agent = rl.Normalized(rl.ScaledRewards(agent, max_return=2, by="largest"), rl.Box(0, 20, (1,)))
    steps = window([100, -40], terminated=[0, 1], obs=jnp.zeros(1), next_obs=jnp.zeros((2, 1)))
    return agent.observe(eqx.tree_at(lambda x: x.obs, steps, jnp.array([[10.0], [12.0]])))


def test_values_and_networks_take_raw_observations_and_give_raw_rewards():
    network = rl.QNetwork(rl.Box(0, 20, (1,)), rl.Discrete(2), hidden=(4,), key=KEY)
    agent, obs = wrapped(rl.DQN(network)), jnp.array([13.0])
    expected = 50 * network(jnp.array([2.0]))
    for values in agent.q_values, agent.q_network, agent.target_network:
        assert_close(values(obs), expected)
    assert_close(agent.agent.q_values(agent.normalize(obs)), expected)

    zeroed = eqx.tree_at(
        lambda x: x.q_network.mlp.layers[-1].weight, agent, replace_fn=jnp.zeros_like
    )
    assert_close(zeroed.q_values(obs), 50 * network.mlp.layers[-1].bias)

    # As the network of a new agent, it learns its weights and keeps its statistics.
    steps = window([1], obs=obs, next_obs=obs[None])
    new, _ = rl.DQN(agent.q_network).update(batch_of(steps), key=KEY)
    assert differ(new.q_network.mlp, network.mlp)
    assert_close(new.q_network._normalizer(obs), jnp.array([2.0]), 1e-7)


def test_so_do_an_actor_and_its_critics():
    spaces, obs, seen = (
        (rl.Box(0, 20, (1,)), rl.Box(0, 5, (1,))),
        jnp.array([13.0]),
        jnp.array([2.0]),
    )
    actor = rl.GaussianActor(*spaces, hidden=(4,), key=KEY)
    critics = rl.CriticEnsemble(*spaces, hidden=(4,), key=KEY)
    agent = wrapped(rl.SAC(actor, critics))
    assert_close(agent.actor(obs), actor(seen))
    assert_close(agent.actor.sample(obs, key=KEY), actor.sample(seen, key=KEY))
    assert_close(agent.critics(obs, jnp.ones(1)), 50 * critics(seen, jnp.ones(1)))


def test_a_loop_that_never_observes_loses_nothing():
    agent = rl.presets.dqn(Drift(UNITS[0], True), hidden=(4,), capacity=80, key=KEY).agent
    obs = jnp.array([200.0])
    assert_close(agent.q_values(obs), agent.unwrapped.q_values(obs))
    assert_close(agent.q_network(obs), agent.unwrapped.q_values(obs))


def test_it_observes_any_number_of_steps():
    agent = rl.presets.dqn(Drift(UNITS[0], True), hidden=(), gamma=0.5, capacity=80, key=KEY).agent
    steps = window([80] * 3, obs=jnp.zeros(1), next_obs=jnp.zeros((3, 1)))
    assert agent.num_envs == 8 and agent.observe(steps).scale == (80 + 40 + 20) / 20


def test_a_network_is_saved_with_its_statistics_and_a_bare_one_loads_as_it_is(tmp_path):
    network = rl.QNetwork(rl.Box(0, 20, (1,)), rl.Discrete(2), hidden=(), key=KEY)
    view, obs, path = (
        wrapped(rl.DQN(network)).q_network,
        jnp.array([13.0]),
        tmp_path / "q.safetensors",
    )
    rl.save(path, view)
    assert_close(rl.load(path)(obs), view(obs))
    rl.save(path, network)
    with pytest.warns(UserWarning, match="loaded as it was saved"):
        assert_close(rl.load(path, view)(obs), network(obs))


def test_logits_are_not_scaled():
    network = rl.QNetwork(rl.Box(0, 20, (1,)), rl.Discrete(2), hidden=(), num_atoms=3, key=KEY)
    agent = wrapped(rl.CategoricalDQN(network, v_min=-2, v_max=2))
    assert_close(agent.q_network(jnp.array([13.0])), network(jnp.array([2.0])))


def test_the_largest_return_goes_on_through_a_time_limit_as_a_value_does():
    agent = rl.ScaledRewards(rl.DQN(Table([[0, 0]]), gamma=0.5), max_return=1, by="largest")
    assert agent.observe(window([8] * 3, truncated=range(3))).scale == 8 + 4 + 2
    assert agent.observe(window([8] * 3, terminated=range(3))).scale == 8
    with pytest.raises(ValueError, match='"deviation", "largest" or "prize"'):
        rl.ScaledRewards(agent.agent, by="max")


def test_a_presets_agent_goes_into_a_run_with_any_number_of_environments():
    env = Drift(UNITS[0], True)
    agent = rl.presets.pqn(env, hidden=(), num_envs=4, key=KEY).agent
    assert rl.OnPolicyRun(agent, env, num_envs=3, horizon=8, key=KEY).agent.num_envs == 3


@pytest.mark.parametrize("name, given", [("rainbow", "v_max"), ("muzero", "max_value")])
def test_a_range_that_is_given_is_in_the_tasks_units(name, given):
    build = lambda: getattr(rl.presets, name)(Drift(UNITS[0], True), **{given: 7}, key=KEY)  # noqa: E731
    assert not isinstance(eqx.filter_eval_shape(build).agent.agent, rl.ScaledRewards)
    with pytest.raises(ValueError, match="give only one"):
        getattr(rl.presets, name)(Drift(UNITS[0], True), **{given: 7}, scale_rewards=True, key=KEY)


class Bandit(rl.AbstractEnv):
    observation_space = property(lambda self: rl.Box(0, 1, (1,)))
    action_space = property(lambda self: rl.Discrete(3))

    def reset(self, *, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, *, key):
        return state, rl.Step(jnp.zeros(1), jnp.array([150.0, 500, 200])[action], True, False)


@pytest.mark.slow
def test_rainbow_needs_no_range_for_large_rewards(optimized):
    run = rl.presets.rainbow(Bandit(), hidden=(16,), batch_size=16, learning_rate=0.02, key=KEY)
    agent = train(run, 6_000)[0].agent
    np.testing.assert_allclose(agent.q_values(jnp.zeros(1)), [150, 500, 200], 0.05)


AGENTS = {
    "dqn": rl.DQN,
    "rainbow": rl.CategoricalDQN,
    "quantile_dqn": rl.QuantileDQN,
    "bootstrapped_dqn": rl.BootstrappedDQN,
    "pqn": rl.PQN,
    "ppo": rl.PPO,
    "sac": rl.SAC,
    "td3": rl.TD3,
    "xqc": rl.XQC,
    "iql": rl.IQL,
    "bc": rl.BC,
    "apg": rl.APG,
    "shac": rl.SHAC,
    "mrq": rl.MRQ,
    "pets": rl.PETS,
    "muzero": rl.MuZero,
    "alphazero": rl.AlphaZero,
}


@pytest.mark.parametrize("name", AGENTS)
def test_a_constructor_has_the_defaults_of_its_preset(name):
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {x.name: x.default for x in parameters if x.default is not x.empty}

    preset, constructor = defaults(getattr(rl.presets, name)), defaults(AGENTS[name].__init__)
    shared = preset.keys() & constructor.keys()
    assert {x: constructor[x] for x in shared} == {x: preset[x] for x in shared}
    assert "learning_rate" not in preset  # It is passed on, so there is only one default.


def test_the_default_length_of_returns_gives_way_to_a_batch_of_single_steps():
    network, batch = Table([[1, 2], [3, 5]]), batch_of(window([1]))
    default, single = (rl.DQN(network, **x).update(batch, key=KEY)[1] for x in ({}, {"n_steps": 1}))
    assert_close(default, single, 1e-6)
    with pytest.raises(ValueError, match="needs windows of 6 steps"):
        rl.DQN(network, n_steps=6).update(batch, key=KEY)
