"""The published figures that go beside the experiments, and how their tasks differ from ours."""


def zoo(agent, score, steps):
    """From `benchmark.md` of DLR-RM/rl-baselines3-zoo, which has one run of each on Gym's task."""
    return f"{score} at {steps:,} steps: {agent}, one run (RL Baselines3 Zoo)"


PUBLISHED = {
    "dqn-cartpole": zoo("DQN", 500, 50_000),
    "dqn-acrobot": zoo("DQN", -76.6, 100_000),
    "dqn-breakout": "about 9 at 1,000,000 steps, with sticky actions, which gymnax lacks (MinAtar)",
    "quantile-cartpole": zoo("QR-DQN", 500, 50_000),
    "bootstrapped-mountaincar": zoo("plain DQN", -100.8, 120_000),
    "sac-pendulum": zoo("SAC", -157, 20_000),
    "td3-pendulum": zoo("TD3", -151.9, 20_000),
    "pets-pendulum": "another task: 200 of 200 on a continuous cart-pole from the fifth trial, "
    "one run (mbrl-lib)",
    "ppo-cartpole": zoo("PPO", 500, 100_000),
    "recurrent-ppo-cartpole": zoo("PPO with an LSTM", 500, 100_000),
    "recurrent-ppo-pendulum": zoo("PPO with an LSTM", -218, 100_000),
    "ppo-breakout": "28 (gymnax) and about 40 (PureJaxRL), each with its own settings and steps",
}
