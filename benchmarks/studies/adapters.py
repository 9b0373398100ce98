"""What each adapter adds to its suite's own vmapped step.

Both sides take the same actions and keys in one compiled scan, and keep each step's observation,
mask, reward, ends and metrics. MiniGrid is stepped on the host, beside a `SyncVectorEnv`, and
PettingZoo beside a bare loop that also reads the state. The sides take turns,
and the ratio is the median over the turns.
"""

import argparse
import importlib
import statistics
import time

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from common.machine import print_machine
from common.markdown_table import markdown_table

import eqx_rl as rl


def playground(name):
    from mujoco_playground import registry

    raw = registry.load(name, config_overrides={"impl": "jax"})

    def step(state, action, key):
        state = raw.step(state, action)
        return state, (state.obs, state.reward, state.done, state.metrics)

    return rl.PlaygroundEnv(name), raw.reset, step, lambda action: action


def pgx(name):
    import pgx

    raw = pgx.make(name)

    def step(state, action, key):
        state = raw.step(state, action, key)
        ends = state.terminated, state.truncated
        return state, (state.observation, state.legal_action_mask, state.rewards, ends)

    return rl.PgxEnv(name), raw.init, step, lambda action: action


def jumanji(name):
    import jumanji

    raw = jumanji.make(name)
    return (
        rl.JumanjiEnv(name),
        lambda key: raw.reset(key)[0],
        lambda state, action, key: raw.step(state, action),
        lambda action: jnp.stack(action, -1) if isinstance(action, tuple) else action,
    )


def jaxmarl(name):
    env = rl.JaxMARLEnv(name)
    import jaxmarl

    raw = jaxmarl.make(name)

    def step(state, action, key):
        obs, state, rewards, dones, info = raw.step_env(key, state, action)
        masks = raw.get_avail_actions(state) if "SMAX" in name else None
        return state, ([obs[agent] for agent in raw.agents], masks, rewards, dones["__all__"], info)

    def by_name(action):
        return {agent: action[..., i] for i, agent in enumerate(raw.agents)}

    return env, lambda key: raw.reset(key)[1], step, by_name


def navix(name):
    import navix

    raw = navix.make(name)

    def step(timestep, action, key):
        timestep = raw._step(timestep, action)  # Its `step` would also compute a reset.
        return timestep, (timestep.observation, timestep.reward, timestep.step_type)

    return rl.NavixEnv(name), raw.reset, step, lambda action: action


def craftax(name):
    from craftax.craftax_env import make_craftax_env_from_name

    raw = make_craftax_env_from_name(name, auto_reset=False)

    def step(state, action, key):
        obs, state, *rest = raw.step(key, state, action)
        return state, (obs, rest)

    return rl.CraftaxEnv(name), lambda key: raw.reset(key)[1], step, lambda action: action


HOST_ENVS = 8
TASKS = {
    "CartpoleBalance": playground,
    "PointMass": playground,
    "2048": pgx,
    "minatar-breakout": pgx,
    "Knapsack-v1": jumanji,
    "Snake-v1": jumanji,
    "RobotWarehouse-v0": jumanji,
    "MPE_simple_spread_v3": jaxmarl,
    "HeuristicEnemySMAX": jaxmarl,
    "Navix-DoorKey-8x8-v0": navix,
    "Craftax-Classic-Symbolic-v1": craftax,
}


def player(reset, step, actions, keys):
    @jax.jit
    def play(state, actions, keys):
        return jax.lax.scan(lambda state, x: jax.vmap(step)(state, *x), state, (actions, keys))

    first = jax.jit(jax.vmap(reset))(keys[0])
    return lambda: jax.block_until_ready(play(first, actions, keys))


def seconds(play):
    began = time.perf_counter()
    play()
    return time.perf_counter() - began


def players_on_host(name, args):
    import gymnasium

    env = rl.GymnasiumEnv(name, num_envs=HOST_ENVS)
    pool = env._pool(1)
    pool.reset([0])
    raw = gymnasium.make_vec(name, HOST_ENVS, "sync", disable_env_checker=True)
    raw.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(args.steps, HOST_ENVS))

    def player(step):
        return lambda: [step(row) for row in actions]

    return env, player(raw.step), player(pool.step), actions.size


def players_in_a_world(name, args):
    make = importlib.import_module(f"mpe2.{name}").parallel_env
    env = rl.PettingZooEnv(make, num_envs=HOST_ENVS)
    pool = env._pool(1)
    pool.reset([0], reads_state=True)
    raws = [make() for _ in range(HOST_ENVS)]
    for seed, raw in enumerate(raws):
        raw.reset(seed=seed)
    shape = args.steps, HOST_ENVS, env.num_agents
    actions = np.random.default_rng(0).integers(env.action_space.n, size=shape)

    def step_by_hand(actions):
        for raw, own in zip(raws, actions):
            raw.step(dict(zip(raw.agents, own)))
            raw.state()
            if not raw.agents:
                raw.reset()
                raw.state()

    def player(step):
        return lambda: [step(row) for row in actions]

    return env, player(step_by_hand), player(pool.step), args.steps * HOST_ENVS


def compiled_players(name, args):
    env, reset, step, convert = TASKS[name](name)
    keys = jr.split(jr.key(0), (args.steps, args.envs))
    agents = (env.num_agents,) if isinstance(env, rl.JaxMARLEnv) else ()

    def draw(part):
        shape = *keys.shape, *agents
        drawn = jax.vmap(lambda key: part.sample(key=key))(jr.split(jr.key(1), shape).ravel())
        return drawn.reshape(*shape, *part.shape)

    space = env.action_space
    actions = tuple(map(draw, space)) if isinstance(space, tuple) else draw(space)
    theirs = player(reset, step, convert(actions), keys)
    ours = player(
        lambda key: env.reset(key=key)[0],
        lambda state, action, key: env.step(state, action, key=key),
        actions,
        keys,
    )
    return env, theirs, ours, keys.size


ON_HOST = {"MiniGrid-DoorKey-8x8-v0": players_on_host, "simple_spread_v4": players_in_a_world}


def measure(name, args):
    players = ON_HOST.get(name, compiled_players)
    env, theirs, ours, steps = players(name, args)
    theirs(), ours()
    turns, end = [], time.monotonic() + args.seconds
    while time.monotonic() < end or len(turns) < 5:
        order = 1 if len(turns) % 2 else -1
        turns.append([seconds(play) for play in [theirs, ours][::order]][::order])
    costs = (f"{1e6 * statistics.median(x) / steps:.3g}" for x in zip(*turns))
    ratio = statistics.median(adapter / suite for suite, adapter in turns)
    return [type(env).__name__, name, *costs, f"{ratio - 1:+.1%}"]


if __name__ == "__main__":
    names = [*TASKS, *ON_HOST]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(names)}")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=6, help="of turns, for each task")
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"no task {sorted(unknown)}; see --help")
    print_machine()
    rows = [measure(name, args) for name in args.names or names]
    print(markdown_table(["Adapter", "Task", "Suite, µs a step", "Ours", "Added"], rows))
