"""The scripts that wrote the folders beside this file. Each stands for a user's: never edit one.

A script is called with its folder, and trains to the end. `__main__.py` keeps what a job that was
killed after `STOP` steps would have left.
"""

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import eqx_rl as rl

STOP, STEPS = 32, 48  # Records come every 24 steps, so the stop is in the middle of one.
REPLAY = {"hidden": (4,), "capacity": 24, "num_envs": 2, "batch_size": 4, "warmup_steps": 8}
ON_POLICY = {"hidden": (4,), "num_envs": 2, "horizon": 4}
MINIBATCHES = {"num_epochs": 1, "num_minibatches": 2}


def cartpole():
    return rl.GymnaxEnv("CartPole-v1", params={"max_steps_in_episode": 7})


def pendulum():
    return rl.GymnaxEnv("Pendulum-v1", params={"max_steps_in_episode": 7})


class Pair(rl.AbstractEnv):
    """Two walkers on a line, each of which pays for its distance from a goal of its own."""

    goals: jax.Array
    stride: float

    observation_space = property(lambda self: rl.Box(-9, 9, (1,)))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        places = jr.uniform(key, (2, 1))
        return places, places

    def step(self, state, action, *, key):
        places = state + self.stride * (2 * action[:, None] - 1)
        return places, rl.Step(places, -abs(places[:, 0] - self.goals), False, False)


def pair():
    return rl.TimeLimit(Pair(jnp.array([1.0, -1.0]), 0.25), 7)


def train(run, folder, **settings):
    checkpoints = rl.Checkpoints(folder, every_steps=STOP)
    return rl.train(run, STEPS, progress=False, records=2, checkpoints=checkpoints, **settings)


def preset(name, env, **settings):
    def script(folder):
        build = getattr(rl.presets, name)
        return train(build(env(), learning_rate=0.02, **settings, key=jr.key(1)), folder)

    return script


def dqn(key, learning_rate):
    return rl.presets.dqn(
        cartpole(), **REPLAY, learning_rate=learning_rate, target_period=5, key=key
    )


def logged_population(folder):
    runs = eqx.filter_vmap(dqn)(jr.split(jr.key(1)), jnp.array([0.02, 0.01]))
    loggers = [rl.CSVLogger(folder / "log.csv", labels={"task": "CartPole"})]
    return train(runs, folder, callbacks=loggers)


def pbt(folder):
    def score(runs, key=None):
        return runs.agent.learning_rate

    runs = eqx.filter_vmap(dqn)(jr.split(jr.key(1)), jnp.array([0.02, 0.01]))
    rule = rl.PBT({"agent.learning_rate": (1e-3, 0.1)}, every_steps=20, score=score, key=jr.key(2))
    return train(runs, folder, pbt=rule, evaluate=score)


def sweep(folder):
    return rl.sweep(
        dqn,
        {"learning_rate": [0.02, 0.01]},
        STEPS,
        seeds=2,
        key=jr.key(1),
        progress=False,
        records=2,
        checkpoints=rl.Checkpoints(folder, every_steps=STOP),
        block_size=2,
    )


def networks_of_a_team(env):
    spaces = env.observation_space, env.action_space
    make = eqx.filter_vmap(lambda key: rl.QNetwork(*spaces, hidden=(4,), key=key))
    return make(jr.split(jr.key(1)))


def replay_team(folder):
    env = pair()

    @eqx.filter_vmap
    def make(network):
        agent = rl.DQN(network, learning_rate=0.02, target_period=5)
        buffer = rl.ReplayBuffer(rl.example_transition(env), 24, num_envs=2)
        return rl.Normalized(agent, env.observation_space), buffer

    agents, buffers = make(networks_of_a_team(env))
    sizes = {"batch_size": 4, "warmup_steps": 8}
    return train(rl.OffPolicyRun(rl.Team(agents), env, buffers, **sizes, key=jr.key(2)), folder)


def on_policy_team(folder):
    env = pair()
    make = eqx.filter_vmap(lambda network: rl.PQN(network, learning_rate=0.02, **MINIBATCHES))
    team = rl.Team(make(networks_of_a_team(env)))
    return train(rl.OnPolicyRun(team, env, num_envs=2, horizon=4, key=jr.key(2)), folder)


def on_gymnasium(folder):
    env = gymnasium.wrappers.ClipReward(gymnasium.make("Pendulum-v1", max_episode_steps=7), -5, 0)
    sizes = REPLAY | {"num_envs": 1}
    return train(rl.presets.td3(env, **sizes, normalize=True, key=jr.key(1)), folder)


def own_optimizer(folder):
    """A schedule of optax's, and an optimiser that keeps its rate in its state."""
    env = cartpole()
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(4,), key=jr.key(1))
    agent = rl.PQN(
        network,
        learning_rate=optax.linear_schedule(0.02, 0.01, 10),
        optimizer=lambda rate: optax.inject_hyperparams(optax.adamw)(rate),
        **MINIBATCHES,
    )
    return train(rl.OnPolicyRun(agent, env, num_envs=2, horizon=4, key=jr.key(2)), folder)


class Counts(rl.AbstractEnv):
    """Shows large integers, in a shape that reads as an image in more than one way."""

    observation_space = property(lambda self: rl.Box(0, 1000, (3, 4, 4), jnp.int32))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        return 0, jr.randint(key, (3, 4, 4), 0, 3)

    def step(self, state, action, *, key):
        return state, rl.Step(self.reset(key=key)[1], 1.0 * action, False, False)


def bfloat16(folder):
    env = rl.TimeLimit(Counts(), 7)
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(5,), key=jr.key(1))
    network = jax.tree.map(lambda x: x.astype(jnp.bfloat16), network)
    agent = rl.DQN(network, learning_rate=0.02, tau=0.1, target_period=1)
    agent = rl.Normalized(agent, env.observation_space)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 24, num_envs=2)
    run = rl.OffPolicyRun(agent, env, buffer, batch_size=4, warmup_steps=8, key=jr.key(2))
    return train(run, folder, callbacks=rl.TensorBoardLogger(folder / "events"))


def rprop(folder):
    env = cartpole()
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(4,), key=jr.key(1))
    agent = rl.PQN(network, learning_rate=0.02, optimizer=optax.rprop, **MINIBATCHES)
    return train(rl.OnPolicyRun(agent, env, num_envs=2, horizon=4, key=jr.key(2)), folder)


def damped_adam(rate):
    """A bias before a batch norm has rounding errors for a gradient, which Adam would follow."""
    return optax.adam(rate, eps=1e-2)


def random_play(env):
    """Not from `rl.rollout`, whose keys are no part of what a checkpoint promises."""
    numbers = np.sin(np.arange(16 * 8, dtype=np.float32)).reshape(16, 8)
    obs, action, reward, next_obs = np.split(numbers, [3, 4, 5], 1)
    steps = rl.Transition(obs, action, reward[:, 0], next_obs, np.zeros(16, bool), action[:, 0] > 0)
    return rl.ReplayBuffer(rl.example_transition(env), 16).fill(steps)


def offline(folder):
    sizes = {"hidden": (4,), "batch_size": 4, "learning_rate": 0.02, "tau": 0.1}
    return train(
        rl.presets.iql(pendulum(), random_play(pendulum()), **sizes, key=jr.key(1)), folder
    )


def with_data(folder):
    env = pendulum()
    data = random_play(env)
    agent = rl.presets.td3_bc(env, data, hidden=(4,), batch_size=4, key=jr.key(1)).agent
    buffer = rl.ReplayBuffer(rl.example_transition(env), 24, num_envs=2)
    sizes = {"batch_size": 4, "warmup_steps": 8}
    return train(rl.OffPolicyRun(agent, env, buffer, **sizes, data=data, key=jr.key(2)), folder)


def nearness(achieved, desired):
    return -abs(achieved - desired), False


def with_goals(obs):
    return {"observation": obs, "achieved_goal": obs[0], "desired_goal": obs[2]}


def goal_cartpole():
    obs, place = rl.Box(-9, 9, (4,)), rl.Box(-9, 9, ())
    space = {"observation": obs, "achieved_goal": place, "desired_goal": place}
    return rl.MapObs(cartpole(), with_goals, space)


def stacked_cartpole():
    return rl.FrameStack(cartpole(), 3)


class Stones(rl.AbstractEnv):
    """Each player takes one or two stones, and whoever takes the last wins."""

    takes_turns = True
    observation_space = property(lambda self: rl.Box(-1, 7, (1,)))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        return jnp.array([7.0]), jnp.array([7.0])

    def step(self, state, action, *, key):
        left = state - 1 - action
        return left, rl.Step(left, 1.0 * (left[0] <= 0), left[0] <= 0, False)


class Shelf(rl.AbstractEnv):
    """Take one of eight items, each of which has a row of the observation."""

    observation_space = property(
        lambda self: rl.Masked(rl.Box(-1, 1, (8,)), rl.Box(False, True, (8,), bool))
    )
    action_space = property(lambda self: rl.Discrete(8))

    def reset(self, *, key):
        worths = jr.uniform(key, (8,))
        return worths, rl.Masked(worths, jnp.ones(8, bool))

    def step(self, worths, action, *, key):
        obs = rl.Masked(worths, jnp.ones(8, bool))
        return worths, rl.Step(obs, worths[action], True, False)


class Gears(rl.AbstractEnv):
    """One step, with a choice and a number."""

    observation_space = property(lambda self: rl.Box(-1, 1, (1,)))
    action_space = property(lambda self: (rl.Discrete(2), rl.Box(-1, 1, ())))

    def reset(self, *, key):
        return 0, jr.uniform(key, (1,))

    def step(self, state, action, *, key):
        return state, rl.Step(jnp.zeros(1), action[0] + action[1], True, False)


PLANNING = {"horizon": 2, "num_samples": 10, "num_elites": 3, "num_iterations": 1}
SCRIPTS = {
    "dqn": logged_population,
    "rainbow": preset("rainbow", cartpole, **REPLAY, num_atoms=3, target_period=5),
    "quantile_dqn": preset("quantile_dqn", cartpole, **REPLAY, num_atoms=3, target_period=5),
    "bootstrapped_dqn": preset("bootstrapped_dqn", cartpole, **REPLAY, num_heads=2),
    "sac": preset("sac", pendulum, **REPLAY, tau=0.1, normalize=True),
    "redq": preset("redq", pendulum, **REPLAY, num_critics=3, updates_per_step=2, actor_period=2),
    "droq": preset("droq", pendulum, **REPLAY, updates_per_step=2, actor_period=2),
    "td3": preset("td3", pendulum, **REPLAY, tau=0.1),
    "pets": preset("pets", pendulum, **REPLAY, **PLANNING, num_models=2, updates_per_step=1),
    "muzero": preset(
        "muzero", cartpole, **REPLAY, latent_size=3, num_simulations=2, unroll_steps=1, n_steps=1
    ),
    "ppo": preset("ppo", pendulum, **ON_POLICY, **MINIBATCHES),
    "discrete_ppo": preset("ppo", cartpole, **ON_POLICY, **MINIBATCHES),
    "pqn": preset("pqn", cartpole, **ON_POLICY, **MINIBATCHES),
    "apg": preset("apg", pendulum, **ON_POLICY),
    "shac": preset("shac", pendulum, **ON_POLICY, **MINIBATCHES),
    "pbt": pbt,
    "sweep": sweep,
    "replay_team": replay_team,
    "on_policy_team": on_policy_team,
    "gymnasium": on_gymnasium,
    "own_optimizer": own_optimizer,
    "bfloat16": bfloat16,
    "rprop": rprop,
    # From here on, the folders are in version 2 of the format.
    "xqc": preset("xqc", pendulum, **REPLAY, num_atoms=5, tau=0.1, optimizer=damped_adam),
    "items": preset("dqn", Shelf, **REPLAY, target_period=5),
    "mixed_actions": preset("ppo", Gears, **ON_POLICY, **MINIBATCHES),
    "offline": offline,
    "with_data": with_data,
    "hindsight": preset("dqn", goal_cartpole, **REPLAY, target_period=5, hindsight=nearness),
    "frames": preset("dqn", stacked_cartpole, **REPLAY, frame_axis=0, spare_frames=0.5),
    "recurrent_ppo": preset("ppo", cartpole, **ON_POLICY, **MINIBATCHES, recurrent=True),
    "mappo": preset("mappo", pair, **ON_POLICY, **MINIBATCHES),
    "alphazero": preset("alphazero", Stones, **ON_POLICY, **MINIBATCHES, num_simulations=2),
}


class Sides(rl.AbstractEnv):
    """Two cats that choose, and a mouse that steers."""

    has_sides = True
    observation_space = property(
        lambda self: {"cats": rl.Box(-9, 9, (1,)), "mice": rl.Box(-9, 9, (2,))}
    )
    action_space = property(lambda self: {"cats": rl.Discrete(2), "mice": rl.Box(-1, 1, (1,))})

    def reset(self, *, key):
        places = jr.uniform(key, (2,))
        return places, {"cats": places[:, None], "mice": places[None]}

    def step(self, state, action, *, key):
        places = state + 0.25 * (2 * action["cats"] - 1) - 0.1 * action["mice"][0, 0]
        obs = {"cats": places[:, None], "mice": places[None]}
        reward = {"cats": -abs(places), "mice": abs(places).sum()[None]}
        return places, rl.Step(obs, reward, False, False)


class Doors(gymnasium.Env):
    """One of three doors is locked, which the info says."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def show(self):
        mask = (np.arange(3) != self.time % 3).astype(np.int8)
        return np.float32([self.time, self.time % 3]), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show()

    def step(self, action):
        self.time += 1
        obs, info = self.show()
        return obs, float(action), False, self.time == 7, info


class ShownDoors(Doors):
    """The observation says it."""

    observation_space = gymnasium.spaces.Dict(
        {"observation": Doors.observation_space, "action_mask": gymnasium.spaces.MultiBinary(3)}
    )

    def show(self):
        obs, info = Doors.show(self)
        return {"observation": obs} | info, {}


class Dial(gymnasium.Env):
    """Its positions are 1 to 3, and its actions -1 to 1."""

    observation_space = gymnasium.spaces.Discrete(3, start=1)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.position, self.time = 2, 0
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position, self.time = int(np.clip(self.position + action, 1, 3)), self.time + 1
        return self.position, float(self.position), False, self.time == 7, {}


def population_on_gymnasium(folder):
    env = rl.GymnasiumEnv("CartPole-v1", num_envs=2, options={"max_episode_steps": 7})
    make = eqx.filter_vmap(lambda key: rl.presets.ppo(env, **ON_POLICY, **MINIBATCHES, key=key))
    return train(make(jr.split(jr.key(1))), folder)


def hosted(make):
    return lambda: rl.GymnasiumEnv(make, num_envs=2)


def normalized_cartpole():
    env = gymnasium.make("CartPole-v1", max_episode_steps=7)
    return gymnasium.wrappers.NormalizeObservation(env)


def cast_torso(folder):
    """The networks are given one torso, and are then changed."""
    env = cartpole()
    torso = rl.MLP(4, 3, hidden=(), key=jr.key(0))
    sizes = {"encoder": torso, "hidden": (), "key": jr.key(1)}
    actor = rl.CategoricalActor(env.observation_space, env.action_space, **sizes)
    critic = rl.ValueNetwork(env.observation_space, **sizes)
    agent = rl.PPO(*jax.tree.map(lambda x: 2 * x, (actor, critic)), **MINIBATCHES)
    return train(rl.OnPolicyRun(agent, env, num_envs=2, horizon=4, key=jr.key(2)), folder)


SEQUENCES = {"recurrent": lambda size, _, key: eqx.nn.GRUCell(size, 3, key=key), "burn_in": 1}
SCRIPTS |= {
    "sweep_2": sweep,
    "pbt_2": pbt,
    "log_2": logged_population,
    "gymnasium_population": population_on_gymnasium,
    "teams": preset("ppo", lambda: rl.TimeLimit(Sides(), 7), **ON_POLICY, **MINIBATCHES),
    "recurrent_dqn": preset("dqn", cartpole, **REPLAY, **SEQUENCES, sequence_length=2),
    "unmasked": preset("dqn", hosted(Doors), **REPLAY, target_period=5, normalize=True),
    "mask_as_input": preset("ppo", hosted(ShownDoors), **ON_POLICY, **MINIBATCHES),
    "shifted": preset("dqn", hosted(Dial), **REPLAY, target_period=5),
    "wrapper_statistics": preset("dqn", hosted(normalized_cartpole), **REPLAY, target_period=5),
    "counts": preset("ppo", lambda: rl.TimeLimit(Counts(), 7), **ON_POLICY, **MINIBATCHES),
    "cast_torso": cast_torso,
    "spent_schedule": preset("ppo_mujoco", pendulum, steps=16, **ON_POLICY, **MINIBATCHES),
}


def attention(size, _, key):
    return rl.AttentionCell(size, 4, window=3, num_heads=1, latent_size=2, key=key)


# From here on, the checkpoints are in version 3 of the format.
SCRIPTS |= {
    "mrq": preset("mrq", pendulum, **REPLAY, unroll_steps=2, n_steps=2),
    "qmix": preset("qmix", pair, **REPLAY),
    "curious": preset("dqn", cartpole, **REPLAY, curiosity=[rl.RND, rl.E3B]),
    "attention": preset(
        "sac", pendulum, **REPLAY, recurrent=attention, burn_in=1, sequence_length=2
    ),
}
