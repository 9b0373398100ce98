"""The DQN workload in jaxnasium, on its own CartPole. It has no double targets."""

import jax.random as jr
import jaxnasium
from common.loops import training
from common.serving import serve
from common.sizes import DQN
from jaxnasium.algorithms import DQN as Trainer
from jaxnasium.algorithms.architectures import MLP
from jaxnasium.algorithms.core import TransitionBuffer

trainer = Trainer(
    learning_rate_start=DQN.rate,
    epsilon_start=DQN.epsilon,
    epsilon_end=None,
    max_grad_norm=None,
    update_every=DQN.envs,
    num_updates=1,
    replay_buffer_size=DQN.capacity,
    batch_size=DQN.batch,
    num_envs=DQN.envs,
    normalize_observations=False,
    critic_kwargs={"body": MLP.with_params(hidden_sizes=DQN.hidden)},
    log_function=None,
    reduce_metrics_fn=None,
)
env = trainer.__check_env__(jaxnasium.make(DQN.env, wrappers=[]), vectorized=True)


def begin(key):
    """What its `train` does before the loop, which would otherwise be timed in every round."""
    agent = trainer.init_agent(key, env)
    obs, state = env.reset(jr.split(key, DQN.envs))
    rollout, steps = trainer._collect_rollout(agent, (state, obs, key), env, length=DQN.batch)
    return agent, TransitionBuffer(DQN.capacity, DQN.batch, steps).insert(steps), *rollout


def step(state):
    return trainer.train_iteration(state, None, env=env)[0]


serve(lambda members, sharded: training(begin, step, members, length=25, sharded=sharded))
