"""The CEM workload's samples and iterations in pytorch-mppi, on the same pendulum."""

import math

import torch
from harness import serve
from pytorch_mppi import MPPI


def dynamics(state, torque):
    speed = (state[:, 1] + 0.05 * (15 * torch.sin(state[:, 0]) + 3 * torque[:, 0])).clamp(-8, 8)
    return torch.stack([state[:, 0] + 0.05 * speed, speed], 1)


def cost(state, torque):
    angle = (state[:, 0] + math.pi) % (2 * math.pi) - math.pi
    return angle**2 + 0.1 * state[:, 1] ** 2 + 0.001 * torque[:, 0] ** 2


def setup(plans, threads):
    torch.set_num_threads(threads)
    bound, state = torch.tensor(2.0), torch.tensor([3.0, 0.5])
    mppi = MPPI(dynamics, cost, 2, torch.tensor(4.0), 512, 30, u_min=-bound, u_max=bound)

    @torch.inference_mode()
    def work():
        for iteration in range(5 * plans):
            mppi.command(state, shift_nominal_trajectory=iteration % 5 == 0)
        return plans

    return work


serve(setup)
