"""Tuned runs, ready for `train`.

Each keyword means what it does in the constructor that it is passed on to, and those that a preset
does not name go to its agent. Map a preset with `eqx.filter_vmap` for a population.
A Gymnasium or PettingZoo environment brings its own `num_envs`. In a world of several agents, a
preset's agent plays for all of them, in a `SharedTeam`.
"""

from ._actor_critic import (
    crossq as crossq,
    droq as droq,
    redq as redq,
    sac as sac,
    td3 as td3,
    xqc as xqc,
)
from ._model_based import mrq as mrq, muzero as muzero, pets as pets
from ._offline import bc as bc, iql as iql, td3_bc as td3_bc
from ._on_policy import apg as apg, ppo as ppo, pqn as pqn, shac as shac
from ._q_learning import (
    bootstrapped_dqn as bootstrapped_dqn,
    dqn as dqn,
    quantile_dqn as quantile_dqn,
    rainbow as rainbow,
)
from ._recipes import (
    ppo_minatar as ppo_minatar,
    ppo_mujoco as ppo_mujoco,
    pqn_minatar as pqn_minatar,
)
from ._several_agents import alphazero as alphazero, mappo as mappo, qmix as qmix
