"""The sizes of the workloads, which their contenders and the counts of their FLOPs share."""

from types import SimpleNamespace

# One update for each step of all environments. The period counts updates.
DQN = SimpleNamespace(
    env="CartPole-v1",
    hidden=(64, 64),
    envs=8,
    capacity=50_000,
    batch=64,
    epsilon=0.1,
    rate=1e-3,
    target_period=50,
)
# One environment, and one update of the critics, the actor and the temperature for each step.
SAC = SimpleNamespace(env="Pendulum-v1", hidden=(256, 256), critics=2, capacity=100_000, batch=256)
PPO = SimpleNamespace(
    env="CartPole-v1", hidden=(64, 64), envs=32, horizon=32, epochs=4, minibatches=8
)
# One small agent, at the sizes of the two Pendulum benchmarks of rl-tools.
SMALL_PPO = SimpleNamespace(
    env="Pendulum-v1", hidden=(64, 64), envs=4, horizon=1_024, epochs=2, minibatches=16
)
SMALL_SAC = SimpleNamespace(**vars(SAC) | {"hidden": (64, 64), "capacity": 10_000, "batch": 100})
# One agent that can fill a GPU.
LARGE_PPO = SimpleNamespace(
    env="CartPole-v1", hidden=(128, 128), envs=4_096, horizon=64, epochs=1, minibatches=8
)
# PPO whose actor and critic share a layer and a cell of `size`, and have `hidden` layers after it.
RECURRENT = SimpleNamespace(**vars(PPO) | {"size": 64, "hidden": (64,)})
PQN = SimpleNamespace(
    env="Breakout-MinAtar",
    hidden=(128,),
    envs=128,
    horizon=32,
    epochs=2,
    minibatches=32,
    epsilon=0.1,
    rate=5e-4,
)
CEM = SimpleNamespace(env="Pendulum-v1", horizon=30, samples=512, elites=50, iterations=5)
# A cycle adds `add` items to a full prioritized buffer, samples `batch` and updates as many.
REPLAY = SimpleNamespace(
    capacity=2**20,
    add=16,
    batch=256,
    shapes={"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()},
)
# Solved means that the interquartile mean over the seeds of the mean greedy return reaches `goal`.
SOLVE = SimpleNamespace(
    env="CartPole-v1",
    seeds=16,
    goal=475,
    episodes=10,
    interval=5_000,
    max_steps=150_000,
    train_seed=2026,
    test_seed=2027,
)
# PPO with shared parameters, at the sizes of JaxMARL's `ippo_ff_mpe.yaml`.
IPPO = SimpleNamespace(
    env="MPE_simple_spread_v3", hidden=(64, 64), envs=16, horizon=128, epochs=4, minibatches=4
)
