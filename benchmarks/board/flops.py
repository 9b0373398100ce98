"""The FLOPs of the matrix products that one update of one member cannot do without."""

import itertools

from common.sizes import DQN, PPO, PQN, RECURRENT, SAC


def forward(widths):
    """For one sample: a multiplication and an addition for each weight."""
    return sum(2 * a * b for a, b in itertools.pairwise(widths))


def learn(widths):
    """The forward pass, the gradients of the weights, and those of the hidden layers."""
    return 2 * forward(widths) + forward(widths[1:])


def dqn():
    network = (4, *DQN.hidden, 2)
    double_target = 2 * forward(network)
    return DQN.envs * forward(network) + DQN.batch * (double_target + learn(network))


def sac(sizes=SAC):
    actor, critic = (3, *sizes.hidden, 2), (4, *sizes.hidden, 1)
    target = forward(actor) + sizes.critics * forward(critic)
    action_gradient = sizes.critics * 2 * forward(critic)
    sample = target + sizes.critics * learn(critic) + action_gradient + learn(actor)
    return forward(actor) + sizes.batch * sample


def ppo(sizes=PPO, inputs=4):
    networks = (inputs, *sizes.hidden, 2), (inputs, *sizes.hidden, 1)
    return sizes.envs * sizes.horizon * sum(forward(n) + sizes.epochs * learn(n) for n in networks)


def recurrent_ppo(gates):
    size, hidden = RECURRENT.size, RECURRENT.hidden
    later = [(size, gates * size)] * 2 + [(size, *hidden, 2), (size, *hidden, 1)]
    first, later = forward((4, size)), sum(map(forward, later))
    epoch = 2 * first + 3 * later
    return RECURRENT.envs * RECURRENT.horizon * (first + later + RECURRENT.epochs * epoch)


def pqn():
    convolution, dense = 8 * 8 * forward((3 * 3 * 4, 16)), (8 * 8 * 16, *PQN.hidden, 3)
    epoch = 2 * convolution + 3 * forward(dense)
    return PQN.envs * PQN.horizon * (convolution + forward(dense) + PQN.epochs * epoch)
