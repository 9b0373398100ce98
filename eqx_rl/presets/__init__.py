"""Tuned runs, ready for `train`. Their default values may change between releases.

Each keyword means what it does in the constructor that it is passed on to. Map a preset with
`eqx.filter_vmap` for a population. A Gymnasium environment brings its own `num_envs`.
"""

from ._bootstrapped_dqn import bootstrapped_dqn as bootstrapped_dqn
from ._dqn import dqn as dqn
from ._muzero import muzero as muzero
from ._pathwise import apg as apg, shac as shac
from ._pets import pets as pets
from ._ppo import ppo as ppo
from ._pqn import pqn as pqn
from ._quantile_dqn import quantile_dqn as quantile_dqn
from ._rainbow import rainbow as rainbow
from ._sac import droq as droq, redq as redq, sac as sac
from ._td3 import td3 as td3
