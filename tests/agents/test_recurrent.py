"""Agents with a memory, against what their own `start` and `step` give one step at a time."""

import dataclasses
import functools

import distrax
import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.backend._memory import tree_bytes

from ..helpers import KEY, Aim, Duet, Lock, assert_close, assert_same, differ, keys, slow_for, train
from ..networks.test_cells import Elman


class Noise(rl.AbstractEnv):
    """Random observations and rewards, in episodes that end at random in either way."""

    observation_space = property(lambda self: rl.Box(-9, 9, (2,)))
    action_space = property(lambda self: rl.Discrete(3))

    def reset(self, *, key):
        return 0, jr.normal(key, (2,))

    def step(self, state, action, *, key):
        x = jr.normal(key, (5,))
        return state, rl.Step(x[:2], x[2] + action, x[3] > 1.1, x[4] > 1.1)


ENV = Noise()
SPACES = ENV.observation_space, ENV.action_space


def memory(cell=eqx.nn.GRUCell, seed=0, space=SPACES[0], **settings):
    return rl.RecurrentEncoder(space, cell, size=4, **settings, key=jr.key(seed))


def q_network(encoder=None, spaces=SPACES, **settings):
    encoder = memory(space=spaces[0]) if encoder is None else encoder
    return rl.QNetwork(*spaces, encoder=encoder, hidden=(), **settings, key=KEY)


def ppo(of_actor, of_critic, **settings):
    actor = rl.CategoricalActor(*SPACES, encoder=of_actor, hidden=(), key=KEY)
    actor = eqx.tree_at(lambda x: x.mlp.layers[0].weight, actor, replace_fn=lambda x: 1000 * x)
    critic = rl.ValueNetwork(SPACES[0], encoder=of_critic, hidden=(), key=KEY)
    return rl.PPO(actor, critic, normalize_values=False, **{"num_minibatches": 2} | settings)


@eqx.filter_jit
def collect(agent, steps=12):
    """Steps `[steps, 4]` from the middle of episodes, and the memory that they began with."""

    def one(key):
        _, carry = rl.rollout(agent, ENV, steps=3, key=key)
        return rl.rollout(agent, ENV, carry, steps=steps, key=jr.fold_in(key, 1))[0], carry.memory

    return jax.vmap(one, out_axes=(1, 0))(keys(4))


@eqx.filter_jit
def stepping(agent, read, steps, first):
    """`read(agent, obs, memory)` of each `obs` and each `next_obs`, by the agent's own `step`."""

    def one(memory, step):
        after = agent.step(step.obs, memory, key=KEY)[1]
        done, fresh = step.terminated | step.truncated, agent.start(key=KEY)
        outputs = read(agent, step.obs, memory), read(agent, step.next_obs, after)
        return jax.tree.map(lambda a, b: jnp.where(done, a, b), fresh, after), outputs

    return jax.vmap(functools.partial(jax.lax.scan, one), (0, 1), (0, 1))(first, steps)[1]


def lambda_returns(steps, next_values, gamma, lambda_):
    steps, next_values, returns = jax.device_get(steps), np.asarray(next_values), []
    later = next_values[-1]
    for t in reversed(range(len(next_values))):
        mix = (1 - lambda_) * next_values[t] + lambda_ * later
        mix = np.where(steps.truncated[t], next_values[t], mix)
        later = steps.reward[t] + gamma * mix * ~steps.terminated[t]
        returns.insert(0, later)
    return np.array(returns)


@eqx.filter_jit
def update(agent, experience):
    return agent.update(experience, key=KEY)


ATTENTION = functools.partial(rl.AttentionCell, window=3, num_heads=2, latent_size=2)
PPOS = {
    "shared": lambda **settings: ppo(memory(), memory(), share_encoder=True, **settings),
    "apart": lambda **settings: ppo(memory(eqx.nn.LSTMCell), memory(rl.MinGRUCell), **settings),
    "attention": lambda **settings: ppo(memory(ATTENTION), None, sequence_length=4, **settings),
    "actor alone": lambda **settings: ppo(memory(Elman), None, **settings),
    "critic alone": lambda **settings: ppo(None, memory(), **settings),
    "cut": lambda **settings: PPOS["shared"](sequence_length=4, **settings),
}


@pytest.mark.parametrize("name", slow_for(PPOS, lambda name: name not in ("apart", "cut")))
def test_ppo_replays_its_own_probabilities_and_bootstraps_with_the_right_memory(name):
    agent = PPOS[name](learning_rate=0.0, clip=1e-4, gamma=0.9, lambda_=0.7)
    steps, first = collect(agent)
    assert steps.terminated[:-1].any() and (steps.truncated & ~steps.terminated)[:-1].any()
    assert len(first) == 1 + (name == "apart")
    values, next_values = stepping(agent, rl.PPO.value, steps, first)
    errors = lambda_returns(steps, next_values, 0.9, 0.7) - values
    info = update(agent, steps)[1]
    assert info.clipped == 0 and abs(info.kl) < 1e-6
    np.testing.assert_allclose(info.value_loss, np.mean(errors**2) / 2, rtol=1e-5)
    # The check could fail: without the memory that the rollout began with, the ratios differ.
    if name != "critic alone":
        blank = jax.tree.map(jnp.zeros_like, steps.extras["memory"])
        assert update(agent, eqx.tree_at(lambda x: x.extras["memory"], steps, blank))[1].clipped > 0


def test_pqn_descends_the_gradient_through_time():
    settings = {"num_epochs": 1, "num_minibatches": 1, "max_grad_norm": None, "lambda_": 0.7}
    agent = rl.PQN(q_network(), optimizer=optax.sgd, learning_rate=1.0, gamma=0.9, **settings)
    steps, first = collect(agent)
    next_values = stepping(agent, rl.PQN.q_values, steps, first)[1].max(-1)
    returns = lambda_returns(steps, next_values, 0.9, 0.7)

    def loss(agent):
        values = stepping(agent, rl.PQN.q_values, steps, first)[0]
        taken = jnp.take_along_axis(values, steps.action[..., None], -1)[..., 0]
        return jnp.mean((taken - returns) ** 2) / 2

    gradient = eqx.filter_grad(loss)(agent).q_network
    expected = jax.tree.map(jnp.subtract, agent.q_network, gradient)
    assert_close(update(agent, steps)[0].q_network, expected, 1e-5)


def windows_from(agent, steps, real=None):
    """The four environments' steps as a batch, through a buffer that keeps their first memory."""
    buffer = rl.ReplayBuffer(rl.example_transition(ENV, agent), 100, num_envs=4)
    ring = buffer.extend(jax.tree.map(lambda x: x[:real], steps))._ring
    return rl.Batch(*ring.read(jnp.arange(4), agent.window), jnp.array([1, 0.5, 0.2, 0.9]), None)


def test_dqn_learns_n_step_returns_of_each_step_after_the_burn_in():
    settings = {"sequence_length": 6, "burn_in": 4, "n_steps": (1, 3), "huber_delta": 1e9}
    agent = rl.DQN(q_network(), optimizer=optax.sgd, learning_rate=1.0, gamma=0.9, **settings)
    target = rl.DQN(q_network(memory(seed=1)), **settings)
    agent = eqx.tree_at(lambda x: x.target_network, agent, target.q_network)
    steps, first = collect(agent)
    assert agent.window == 12
    early, late = (jax.tree.map(lambda x, t=t: x[t], steps) for t in (slice(5), slice(4, None)))
    warm = jax.tree.map(lambda x: x[-1], stepping(agent, lambda a, o, m: m, early, first)[0])
    choices = stepping(agent, rl.DQN.q_values, late, warm)[1].argmax(-1)
    worth = stepping(target, rl.DQN.q_values, steps, first)[1][4:]
    worth, x = np.take_along_axis(worth, choices[..., None], -1)[..., 0], jax.device_get(late)

    def n_step(t, i, n):
        if x.terminated[t, i]:
            return x.reward[t, i]
        stops = n == 1 or x.truncated[t, i]
        return x.reward[t, i] + 0.9 * (worth[t, i] if stops else n_step(t + 1, i, n - 1))

    targets = np.array([[[n_step(t, i, n) for i in range(4)] for t in range(6)] for n in (1, 3)])
    batch = windows_from(agent, steps)

    def loss(agent):
        values = stepping(agent, rl.DQN.q_values, late, warm)[0]
        taken = jnp.take_along_axis(values, late.action[..., None], -1)[None, :6, :, 0]
        losses = ((taken - targets) ** 2 / 2).sum(0)
        return jnp.mean(losses.mean(0) * batch.weights), losses

    gradient, losses = eqx.filter_grad(loss, has_aux=True)(agent)
    new, info = update(agent, batch)
    assert_close(new.q_network, jax.tree.map(jnp.subtract, agent.q_network, gradient.q_network))
    assert_close(info.priorities, 0.9 * losses.max(0) + 0.1 * losses.mean(0))

    # Of windows that end in the burn-in, nothing is learned.
    new, info = update(agent, windows_from(agent, steps, real=4))
    assert_same(new.q_network, agent.q_network)
    # A window that is not whole yet keeps a high priority.
    cut = dataclasses.replace(batch, mask=batch.mask.at[losses.max(0).argmin(), 3:].set(False))
    priorities = update(agent, cut)[1].priorities
    assert priorities[losses.max(0).argmin()] == priorities.max() > 0


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.PrioritizedReplayBuffer])
@pytest.mark.parametrize("capacity, count", [(24, 5), (24, 40), (23, 29), (7, 30)])
def test_windows_begin_evenly_at_every_step_whose_memory_is_kept(kind, capacity, count):
    agent = rl.DQN(q_network(), sequence_length=3, stride=3)
    example = rl.example_transition(ENV, agent)
    numbers = jnp.arange(2.0 * count).reshape(count, 2)
    fill = lambda x: jnp.broadcast_to(numbers.T, (*x.shape, 2, count)).T.astype(x.dtype)  # noqa: E731
    steps = jax.tree.map(fill, example)
    buffer = kind(example, capacity, num_envs=2).extend(jax.tree.map(lambda x: x[:-1], steps))
    batch = buffer.add(jax.tree.map(lambda x: x[-1], steps)).sample(2000, window=2, key=KEY)
    starts = np.asarray(batch.items.reward[:, 0])
    assert (batch.items.extras.memory[0] == starts[:, None, None]).all()
    kept = range(max(2 * count - capacity, 0), 2 * count)
    drawn, counts = np.unique(starts, return_counts=True)
    assert drawn.tolist() == [i for i in kept if i % capacity // 2 % 3 == 0]
    assert counts.min() > 0.7 * counts.max()


def test_the_stored_memory_adds_a_fraction_to_the_smallest_buffer():
    def size(**settings):
        env = rl.GymnaxEnv("MemoryChain-bsuite")
        return tree_bytes(eqx.filter_eval_shape(rl.presets.dqn, env, **settings, key=KEY).buffer)

    assert size() < size(recurrent=True) < 1.5 * size()
    assert size(recurrent=True, stride=1) > 5 * size()


def test_recorded_steps_need_no_memory_and_another_stride_is_refused():
    agent = rl.DQN(q_network(), n_steps=1, sequence_length=4, burn_in=0)
    buffer = rl.ReplayBuffer(rl.example_transition(ENV, agent), 100)
    steps, _ = rl.rollout(lambda obs, key: 0, ENV, steps=20, key=KEY)
    assert update(agent, buffer.fill(steps).sample(4, window=4, key=KEY))[1].loss > 0
    with pytest.raises(ValueError, match="`stride` is 16, and its own 2"):
        rl.OffPolicyRun(rl.DQN(q_network()), ENV, buffer, batch_size=2, warmup_steps=0, key=KEY)


@pytest.mark.parametrize(
    "sizes, expected",
    [
        ({}, (32, 8)),
        ({"horizon": 128}, (128, 8)),
        ({"num_envs": 1, "horizon": 2048}, (256, 8)),
        ({"num_envs": 7}, (32, 7)),
        ({"num_envs": 2, "sequence_length": 16}, (16, 4)),
    ],
)
def test_a_preset_fits_its_sequences_to_its_minibatches(sizes, expected):
    agent = eqx.filter_eval_shape(rl.presets.ppo, ENV, recurrent=True, **sizes, key=KEY).agent
    assert (agent.sequence_length, agent.num_minibatches) == expected


def test_a_memory_changes_only_the_defaults_that_were_left_alone():
    def rates(**settings):
        agent = rl.presets.ppo(ENV, hidden=(), **settings, key=KEY).agent
        return pytest.approx((float(agent.learning_rate), float(agent.clip)))

    assert rates() == (1e-3, 0.2)
    assert rates(recurrent=True) == (2e-4, 0.1)
    assert rates(recurrent=True, learning_rate=1e-3) == (1e-3, 0.1)


class Whole(eqx.Module):
    """A user's network with a memory, dropout and batch norm, which returns a distribution."""

    encoder: rl.RecurrentEncoder
    head: eqx.nn.Linear

    def __init__(self):
        layers = [eqx.nn.Linear(2, 3, key=KEY), rl.BatchNorm(3), eqx.nn.Dropout(0.1)]
        self.encoder = memory(encoder=eqx.nn.Sequential(layers))
        self.head = eqx.nn.Linear(4, 3, key=KEY)

    def __call__(self, obs):
        return distrax.Categorical(self.head(self.encoder(obs)))


def test_a_users_network_has_a_memory_too():
    agent = rl.PPO(Whole(), rl.ValueNetwork(SPACES[0], hidden=(), key=KEY))
    agent.check_spaces(*SPACES)
    new = update(agent, collect(agent)[0])[0].actor.encoder
    assert differ(new.cell, agent.actor.encoder.cell)
    assert new.encoder.layers[1].statistics.count == 16


@pytest.mark.slow
def test_a_second_loss_trains_the_memory_unless_it_is_frozen():
    def quiet(networks, steps, key):
        return jnp.mean(jax.vmap(networks[1].encoder)(steps.next_obs) ** 2)

    def change(of_critic, **settings):
        agent = ppo(None, of_critic, value_weight=0.0, **settings)
        agent.check_spaces(*SPACES)
        return differ(update(agent, collect(agent)[0])[0].critic.encoder, of_critic)

    assert change(memory(), aux_loss=quiet)
    assert change(memory(), aux_loss=lambda networks, *_: networks[1].encoder.cell.bias.sum())
    assert not change(memory())
    assert not change(rl.Frozen(memory()), aux_loss=quiet)


def test_misuse_is_refused_with_the_remedy():
    agent, obs = rl.PQN(q_network(), num_minibatches=4), jnp.zeros(2)
    with pytest.raises(TypeError, match=r"memory = agent.start\(key=key\).*agent.step\(obs, mem"):
        rl.Normalized(agent, SPACES[0]).act(obs, key=KEY)
    with pytest.raises(TypeError, match=r"has a memory.*agent.start"):
        agent.q_values(obs)
    with pytest.raises(ValueError, match=r"`memory\[0\]` has shape \(5,\)"):
        agent.step(obs, (jnp.zeros(5),), key=KEY)
    with pytest.raises(ValueError, match="needs the `extras`"):
        agent.update(dataclasses.replace(collect(agent)[0], extras=None), key=KEY)
    with pytest.raises(ValueError, match=r"3 sequences of 8 steps into 4 .*`sequence_length`"):
        rl.OnPolicyRun(agent, ENV, num_envs=3, horizon=8, key=KEY)
    with pytest.raises(ValueError, match="`sequence_length` that divides `horizon`"):
        rl.presets.ppo(ENV, recurrent=True, horizon=8, sequence_length=3, key=KEY)
    with pytest.raises(ValueError, match="keep `stride` at most `sequence_length`"):
        rl.DQN(q_network(), sequence_length=4, stride=5)
    for preset, setting in (rl.presets.ppo, "sequence_length"), (rl.presets.dqn, "burn_in"):
        with pytest.raises(TypeError, match=f"`{setting}` is for a network with a memory"):
            preset(ENV, **{setting: 4}, key=KEY)
    with pytest.raises(ValueError, match=r"example_transition\(env, agent\)"):
        buffer = rl.ReplayBuffer(rl.example_transition(ENV), 100)
        rl.OffPolicyRun(rl.DQN(q_network()), ENV, buffer, batch_size=2, warmup_steps=0, key=KEY)


def test_a_memory_where_it_cannot_work_is_refused():
    with pytest.raises(TypeError, match="heads cannot have a `RecurrentEncoder`"):
        rl.BootstrappedDQN(rl.stack([q_network()] * 2))
    with pytest.raises(ValueError, match="Make it the `encoder`"):
        rl.QNetwork(*SPACES, body=memory(), key=KEY)
    spaces = Aim().observation_space, Aim().action_space
    actor = rl.GaussianActor(*spaces, encoder=memory(space=spaces[0]), key=KEY)
    with pytest.raises(TypeError, match="of PPO, PQN, DQN"):
        rl.APG(actor).check_spaces(*spaces)


SMALL = {"hidden": (4,), "recurrent": eqx.nn.GRUCell(4, 4, key=KEY)}
SIZES = {
    "ppo": SMALL | {"num_envs": 2, "horizon": 4},
    "pqn": SMALL | {"num_envs": 2, "horizon": 4},
    "dqn": SMALL
    | {"num_envs": 2, "capacity": 64, "batch_size": 2, "warmup_steps": 8, "update_period": 4}
    | {"sequence_length": 4, "burn_in": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_population_under_pbt_resumes_in_mid_episode_to_the_same_bits(name, tmp_path):
    env, preset = rl.GymnaxEnv("CartPole-v1"), getattr(rl.presets, name)
    runs = rl.stack([preset(env, **SIZES[name], normalize=True, key=key) for key in keys(2)])
    pbt = rl.PBT({"agent.learning_rate": (1e-4, 1e-2)}, every_steps=16, key=KEY)
    whole, _ = train(runs, 48, pbt=pbt)
    half, _ = train(runs, 24, pbt=pbt, checkpoints=rl.Checkpoints(tmp_path))
    assert half._source._carry.memory.inner[0].any()
    assert_same(train(runs, 48, pbt=pbt, checkpoints=rl.Checkpoints(tmp_path))[0], whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [rl.PQN, rl.QuantileDQN])
def test_each_agent_of_a_team_has_a_memory_of_its_own(kind):
    env = rl.ObservePrevious(Duet())
    spaces = env.observation_space, env.action_space
    atoms = {"num_atoms": 2} if kind is rl.QuantileDQN else {}
    settings = {"learning_rate": 0.05, "sequence_length": 4}
    agents = [
        kind(q_network(memory(seed=i, space=spaces[0]), spaces, **atoms), **settings)
        for i in (0, 1)
    ]
    team = rl.Normalized(rl.Team(rl.stack(agents)), spaces[0])
    if kind is rl.PQN:
        run = rl.OnPolicyRun(team, env, num_envs=4, horizon=4, key=KEY)
    else:
        buffers = rl.stack([rl.ReplayBuffer(rl.example_transition(env, team), 256, num_envs=4)] * 2)
        run = rl.OffPolicyRun(team, env, buffers, batch_size=8, warmup_steps=64, key=KEY)
    assert team.start(key=KEY)[0].shape == (2, 4)
    assert (rl.evaluate(train(run, 400)[0].agent, env, episodes=2, key=KEY) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_masks_are_kept_to_in_a_sweep(name):
    def make(key, learning_rate):
        return getattr(rl.presets, name)(
            Lock(), **SIZES[name], learning_rate=learning_rate, key=key
        )

    settings = rl.grid(learning_rate=[0.0, 0.01])
    _, history = rl.sweep(make, settings, steps=160, seeds=1, progress=False, key=KEY)
    assert 0 < np.nanmax(history.episode_return) <= 1


class Cue(gymnasium.Env):
    """Shows a sign once, and pays for naming it three steps later."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        ends = self.time == 4
        return np.float32([0]), float(ends and action == self.cue), ends, False, {}


@pytest.mark.parametrize("mode", slow_for(["sync", "async"], "async".__eq__))
def test_on_gymnasium_ppo_replays_its_own_probabilities(mode):
    env = rl.GymnasiumEnv("CartPole-v1", num_envs=2, vectorization=mode, observe_previous=True)
    run = rl.presets.ppo(env, **SMALL, learning_rate=0.0, clip=1e-4, horizon=32, key=KEY)
    weight = lambda run: run.agent.agent.actor.mlp.layers[-1].weight  # noqa: E731
    _, history = train(eqx.tree_at(weight, run, replace_fn=lambda x: 1000 * x), 256)
    env.close()
    assert len(run.agent.start(key=KEY)) == 1  # The preset's actor and critic share a memory.
    assert history.episodes.sum() > 4 and not history.metrics["clipped"].any()


@pytest.mark.slow
def test_on_gymnasium_the_memory_is_blank_just_after_an_end_also_one_that_pbt_makes():
    env, sizes = rl.GymnasiumEnv("CartPole-v1", num_envs=2), SIZES["dqn"] | {"stride": 1}
    runs = rl.stack([rl.presets.dqn(env, **sizes, key=key) for key in keys(2)])
    pbt = rl.PBT({}, every_steps=24, score=lambda runs, key: jnp.arange(2.0), key=KEY)
    steps = train(runs, 64, pbt=pbt)[0].buffer._ring.items
    assert steps.truncated.sum(1).tolist() == [2, 0]
    is_blank = ~steps.extras.memory[0].any(-1)
    np.testing.assert_array_equal(is_blank[:, 2:], (steps.terminated | steps.truncated)[:, :-2])


@pytest.mark.slow
@pytest.mark.parametrize("name, steps", [("ppo", 20_000), ("pqn", 30_000), ("dqn", 6_000)])
def test_a_population_on_gymnasium_learns_to_remember(name, steps, optimized):
    env = rl.GymnasiumEnv(Cue, num_envs=8)
    make = eqx.filter_vmap(lambda key: getattr(rl.presets, name)(env, recurrent=True, key=key))
    runs, _ = train(eqx.filter_jit(make)(keys(2)), steps)
    assert (rl.evaluate(runs.agent, env, episodes=16, key=KEY) == 1).all()
