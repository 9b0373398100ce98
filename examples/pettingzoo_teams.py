"""MAPPO, QMIX or VDN on a cooperative task of PettingZoo's.

Three agents have to cover three landmarks without colliding. It needs the extra `pettingzoo`, and
the package `mpe2`.
"""

import argparse
import functools

import equinox as eqx
import jax.random as jr

import eqx_rl as rl

PRESETS = {
    "mappo": rl.presets.mappo,
    "qmix": rl.presets.qmix,
    "vdn": functools.partial(rl.presets.qmix, mixer=rl.SumMixer()),
}


def play_by_hand(team, env, raw):
    """One episode in PettingZoo's own loop."""
    observations, infos = raw.reset(seed=0)
    total = 0.0
    while raw.agents:
        obs = env.encode(observations, infos, raw.agents)
        action = eqx.filter_jit(team.act)(obs, key=jr.key(0), explore=False)
        observations, rewards, _, _, infos = raw.step(env.decode(action, raw.agents))
        total += sum(rewards.values()) / env.num_agents
    return total


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="qmix")
    parser.add_argument("--steps", type=float, default=200_000, help="steps of the world")
    args = parser.parse_args()

    from mpe2 import simple_spread_v4

    env = rl.PettingZooEnv(simple_spread_v4.parallel_env, num_envs=8)
    run, history = rl.train(PRESETS[args.preset](env, key=jr.key(0)), args.steps)
    returns = rl.evaluate(run.agent, env, episodes=32, key=jr.key(1))  # [episodes, agents]
    print(f"return {returns.mean():.1f}")  # Random actions get about -27.
    print(f"by hand: return {play_by_hand(run.agent, env, simple_spread_v4.parallel_env()):.1f}")
