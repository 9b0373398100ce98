"""One agent for a whole team, agents that leave, and a central critic."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.core._divergence import learners
from eqx_rl.core._sums import Moments

from ..helpers import KEY, Count, Duet, assert_close, assert_same, differ, keys, slow_for, train
from ..test_contract import PRESETS, RECURRENT
from ..worlds import Relay


class Crowd(rl.AbstractEnv):
    """Agent `i` may not take action `i % 3`, which would pay 9, and is paid 1 for its cue."""

    n: int = eqx.field(static=True, default=3)
    action_space = property(lambda self: rl.Discrete(3))
    observation_space = property(lambda _: rl.Masked(rl.Discrete(3), rl.Box(0, 1, (3,), bool)))

    def reset(self, *, key):
        own = jnp.arange(self.n) % 3
        cue = (own + jr.randint(key, (self.n,), 1, 3)) % 3
        obs = rl.Masked(cue, own[:, None] != jnp.arange(3)[None])
        return obs, obs

    def step(self, state, action, *, key):
        reward = (action == state.obs) + 9.0 * (action == jnp.arange(self.n) % 3)
        return state, rl.Step(state, reward, True, False)


def small(name, env, key=KEY, **settings):
    sizes = RECURRENT[name] if name in RECURRENT else PRESETS[name][1]
    sizes = sizes | {"capacity": 64} if "capacity" in sizes else sizes
    return getattr(rl.presets, name.split()[-1])(env, hidden=(4,), **sizes | settings, key=key)


def relay_for(name):
    continuous = "sac", "redq", "droq", "td3", "xqc", "crossq", "ppo_mujoco"
    return Relay(continuous=name.split()[-1] in continuous)


def weights(agent):
    return [learner.model for learner in learners(agent)]


def test_pooling_makes_each_agent_an_environment_for_which_leaving_is_a_termination():
    team = small("pqn", Relay(), agent_index=True).agent
    collect = jax.vmap(lambda key: rl.rollout(team, Relay(), steps=4, key=key)[0], out_axes=1)
    pooled = team.pool(steps := collect(keys(2)))
    made = np.tile([1, 2, 3], 2)[None] - np.arange(4)[:, None]
    np.testing.assert_array_equal(pooled.active, made > 0)
    np.testing.assert_array_equal(pooled.terminated, made <= 1)
    np.testing.assert_array_equal(pooled.obs["index"], np.tile([0, 1, 2], (4, 2)))
    np.testing.assert_array_equal(pooled.next_obs["obs"][:, 4], steps.next_obs[:, 1, 1])


FOR_TEAMS = sorted({*PRESETS, *RECURRENT} - {"apg", "shac", "alphazero", "bc", "iql", "td3_bc"})


@pytest.mark.parametrize("name", slow_for(FOR_TEAMS, lambda x: x not in ("dqn", "mappo", "sac")))
def test_every_preset_plays_for_a_whole_team(name):
    run = eqx.filter_eval_shape(small, name, relay_for(name))
    assert isinstance(run.agent, rl.SharedTeam)
    assert run.steps_per_iteration == 2 * getattr(run, "horizon", 1)
    assert eqx.filter_eval_shape(type(run).step, run)[1].metrics


def independent(env, key):
    def make(key):
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(), key=key)
        agent = rl.Normalized(rl.DQN(network), env.observation_space)
        return agent, rl.ReplayBuffer(rl.example_transition(env), 32, num_envs=2)

    agents, buffers = eqx.filter_vmap(make)(keys(3))
    return rl.OffPolicyRun(rl.Team(agents), env, buffers, batch_size=4, warmup_steps=8, key=key)


LEAVING = (
    "ppo",
    "dqn",
    "pqn",
    "mappo",
    "xqc",
    "recurrent ppo",
    "recurrent dqn",
    "ppo_mujoco",
    "pets",
    "team",
)


@pytest.mark.parametrize("name", slow_for(LEAVING, lambda x: x != "ppo"))
def test_steps_after_leaving_teach_nothing(name):
    def make(ghost):
        env = Relay(ghost, relay_for(name).continuous)
        return independent(env, KEY) if name == "team" else small(name, env)

    first = eqx.filter_vmap(make)(jnp.array([0.0, 50.0]))
    runs, _ = train(first, 32)
    assert differ(weights(runs.agent), weights(first.agent))
    assert_close(*(weights(rl.member(runs.agent, i)) for i in range(2)), 1e-6)
    assert np.isfinite(rl.evaluate(runs.agent, relay_for(name), episodes=1, key=KEY)).all()


def test_an_agent_with_no_active_step_stays_as_it_is():
    run = small("pqn", Relay())
    steps = jax.vmap(lambda key: rl.rollout(run.agent, Relay(), steps=4, key=key)[0], out_axes=1)
    pooled = run.agent.pool(steps(keys(2)))
    moved = run.agent.update(pooled, key=KEY)[0]  # Now Adam has momentum.
    idle = eqx.tree_at(lambda x: x.active, pooled, replace_fn=jnp.zeros_like)
    assert_same(moved.update(idle, key=KEY)[0], moved)


def test_moments_of_a_part_are_those_of_that_part():
    values, where = jr.normal(KEY, (6, 2)).at[0].set(jnp.nan), jnp.arange(6) % 2 == 1
    found = Moments((2,)).add(values, where & False).add(values, where).add(values, where & False)
    assert_close((found.mean, found.variance), (values[1::2].mean(0), values[1::2].var(0)))


def test_the_program_does_not_grow_with_the_team():
    def lines(n):
        run = eqx.filter_eval_shape(small, "ppo", Crowd(n), agent_index=True)
        shapes, rest = eqx.partition(run, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        return jax.jit(lambda x: eqx.combine(x, rest).step()).lower(shapes).as_text().count("\n")

    assert lines(1_000) < 1.05 * lines(200)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_large_team_gets_more_minibatches_unless_their_number_is_given(recurrent):
    def count(n, **given):
        run = eqx.filter_eval_shape(rl.presets.pqn, Crowd(n), recurrent=recurrent, **given, key=KEY)
        return run.agent.num_minibatches

    assert (count(3), count(1_000), count(1_000, num_minibatches=8)) == (8, 500, 8)
    assert count(997) == (32 if recurrent else 512)


def test_a_large_team_sees_the_bits_of_its_index():
    team = small("mappo", Crowd(120)).agent
    steps = jax.jit(lambda: team.pool(rl.rollout(team, Crowd(120), steps=1, key=KEY)[0]))()
    for index in steps.obs.obs["index"], steps.critic_obs["index"]:
        np.testing.assert_array_equal(np.asarray(index) @ 2 ** np.arange(7), np.arange(120))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "pqn", "dqn", "mappo"])
def test_a_shared_team_learns_within_its_masks(name):
    on_policy = {"horizon": 8, "num_minibatches": 1}
    sizes = {"num_envs": 4} | ({"warmup_steps": 40} if name == "dqn" else on_policy)

    def make(key):
        return getattr(rl.presets, name)(
            Crowd(), hidden=(16,), learning_rate=0.01, **sizes, key=key
        )

    runs, history = train(eqx.filter_vmap(make)(keys(3)), 1_600)
    assert (history.episode_return <= 1).all()
    assert (rl.evaluate(runs.agent, Crowd(), episodes=16, key=KEY) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("agent_index", [False, True])
def test_only_with_their_index_can_agents_that_see_the_same_act_apart(agent_index):
    def make(key):
        sizes = {"num_envs": 4, "horizon": 4, "learning_rate": 0.01}
        return rl.presets.pqn(Duet(), hidden=(8,), **sizes, agent_index=agent_index, key=key)

    runs, _ = train(eqx.filter_vmap(make)(keys(3)), 800)
    returns = rl.evaluate(runs.agent, Duet(), episodes=1, key=KEY)
    assert returns.sum((1, 2)).tolist() == [1 + agent_index] * 3


def test_a_central_critic_sees_the_worlds_state_through_wrappers():
    env = rl.FrameStack(rl.TimeLimit(Relay(), 3), 2)
    agent = small("mappo", env).agent
    steps, _ = rl.rollout(agent, env, steps=4, key=KEY)
    assert steps.critic_obs["world"][:, 1, 0].tolist() == [0, 1, 2, 0]
    assert steps.next_critic_obs["world"][:, 2, 0].tolist() == [1, 2, 3, 1]
    assert steps.active[:, 1].tolist() == [True, True, False, True]
    assert_same(steps.critic_obs["own"], steps.obs)


def test_without_a_state_it_sees_all_observations():
    assert rl.critic_space(Crowd(4))["world"].shape == (4, 3)
    steps, _ = rl.rollout(small("mappo", Crowd(4)).agent, Crowd(4), steps=1, key=KEY)
    everyone = np.eye(3)[steps.obs.obs[0]]
    np.testing.assert_array_equal(steps.critic_obs["world"][0], np.stack([everyone] * 4))


def test_acting_never_needs_the_central_critic():
    class Secret(Relay):
        def world_state(self, state):
            raise AssertionError

    agent = small("mappo", Relay(), recurrent=True).agent
    assert rl.evaluate(agent, Secret(), episodes=1, key=KEY).shape == (1, 3)
    assert small("mappo", Relay()).agent.act(jnp.zeros((3, 2)), key=KEY).shape == (3,)


class Noisy(rl.AbstractEnv):
    """Two agents share a reward for action 1, drowned in a number that only the state has."""

    observation_space, action_space = Duet.observation_space, Duet.action_space

    def world_state(self, state):
        return state

    def reset(self, *, key):
        return jr.normal(key, (1,)), jnp.zeros(2, int)

    def step(self, state, action, *, key):
        return state, rl.Step(
            jnp.zeros(2, int), jnp.full(2, action.mean()) + 9 * state, True, False
        )


@pytest.mark.slow
def test_a_central_critic_learns_what_no_agent_sees():
    def make(key):
        return rl.presets.mappo(Noisy(), hidden=(16,), learning_rate=0.01, horizon=2, key=key)

    runs, _ = train(eqx.filter_vmap(make)(keys(3)), 4_000)
    for i in range(3):
        team = rl.member(runs.agent, i)
        steps, _ = rl.rollout(team, Noisy(), steps=50, key=KEY)
        own = team.agent.transform(team.pool(steps))
        values = jax.vmap(team.agent.agent.value)(own.critic_obs)
        assert abs(values - own.reward).mean() < 1 < 5 < own.reward.std()


def central_ppo(critic_space, **settings):
    actor = rl.CategoricalActor(Relay().observation_space, rl.Discrete(2), **settings, key=KEY)
    return rl.PPO(actor, rl.ValueNetwork(critic_space, **settings, key=KEY), central_critic=True)


def on_policy(agent, env):
    return rl.OnPolicyRun(agent, env, num_envs=2, horizon=4, key=KEY)


def test_independent_learners_can_have_central_critics_too():
    team = rl.Team(rl.stack([central_ppo(rl.critic_space(Duet())) for _ in range(3)]))
    with pytest.raises(ValueError, match=r"(?s)shape.*critic_space"):
        on_policy(team, Relay())
    team = rl.Team(rl.stack([central_ppo(rl.critic_space(Relay()))] * 3))
    assert eqx.filter_eval_shape(on_policy(team, Relay()).step)[1].metrics


class Returning(Relay):
    def active_agents(self, state):
        return jnp.full(3, state != 1)


class Boxed(rl.AbstractWrapper):
    def reset(self, *, key):
        state, obs = self.env.reset(key=key)
        return (state,), obs


class Unequal(Duet):
    def reset(self, *, key):
        return 0, [jnp.zeros(2), jnp.zeros(3)]


def shared_dqn(**buffer):
    team = small("dqn", Duet()).agent
    buffer = rl.ReplayBuffer(rl.example_transition(Duet(), team), 64, **buffer)
    return rl.OffPolicyRun(team, Duet(), buffer, batch_size=4, warmup_steps=0, key=KEY)


SPACE = Relay().observation_space


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.presets.ppo(Unequal(), key=KEY), r"equal spaces.*`rl\.Teams`"),
        (lambda: rl.check_env(Returning(), steps=4), "active again"),
        (lambda: rl.check_env(Boxed(Relay())), "Boxed has a state.*inner_state"),
        (lambda: shared_dqn(num_envs=3), "its 2 agents side by side"),
        (
            lambda: on_policy(small("pqn", Duet()).agent, Crowd()),
            "SharedTeam` or an `rl.Team` of 3",
        ),
        (lambda: rl.Normalized(small("pqn", Relay()).agent, SPACE), "wrap the agent first"),
        (lambda: rl.SharedTeam(small("pqn", Duet()).agent, 2), "wrap the agent first|not a team"),
        (lambda: rl.presets.shac(Relay(continuous=True), key=KEY), "cannot differentiate"),
        (lambda: rl.presets.ppo(Count(), agent_index=True, key=KEY), "several agents"),
        (lambda: rl.presets.mappo(Count(), key=KEY), "no agent axis"),
        (lambda: on_policy(central_ppo(SPACE), Count()), "shape|no agent axis"),
        (lambda: central_ppo(SPACE, encoder=rl.Encoder(SPACE, key=KEY)), "no part of the actor"),
        (lambda: rl.Normalized(central_ppo(SPACE), SPACE), "critic_space="),
        (
            lambda: on_policy(
                rl.SharedTeam(small("pqn", Duet()).agent.agent, 2, agent_index=True), Duet()
            ),
            "indexed_space",
        ),
    ],
)
def test_what_does_not_fit_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_team_has_a_lower_default_discount():
    assert small("ppo", Duet()).agent.gamma == np.float32(0.98)
    assert small("ppo", Duet(), gamma=0.99).agent.gamma == np.float32(0.99)
    assert small("ppo", Count()).agent.gamma == np.float32(0.99)
