"""The names that the annotations of agents and presets use."""

from .agents._base import Collect as Collect
from .agents._imitation import Imitator as Imitator
from .agents._learning import AuxLoss as AuxLoss
from .buffers._hindsight import RewardOf as RewardOf
from .core._data import Extras as Extras
from .core._env import State as State
from .core._learner import Optimizer as Optimizer, Schedule as Schedule
from .core._policy import Decision as Decision, Memory as Memory
from .core._spaces import Space as Space
from .core._weights import Remainders as Remainders
from .losses._critic_terms import (
    ActorTerm as ActorTerm,
    CriticLoss as CriticLoss,
    CriticTarget as CriticTarget,
)
from .losses._prediction import PredictionTerm as PredictionTerm
from .losses._rollout_terms import (
    Advantages as Advantages,
    PolicyTerm as PolicyTerm,
    RolloutTarget as RolloutTarget,
)
from .losses._td import Metrics as Metrics, QLoss as QLoss, QTarget as QTarget
from .networks._roles import Cell as Cell
from .presets._task import Curious as Curious, Wrap as Wrap
from .runs._environments import Env as Env
from .support._types import (
    Action as Action,
    Activation as Activation,
    Coefficient as Coefficient,
    ComputeDtype as ComputeDtype,
    Count as Count,
    Counts as Counts,
    Flag as Flag,
    Initializer as Initializer,
    Key as Key,
    Leaf as Leaf,
    Network as Network,
    Networks as Networks,
    Number as Number,
    Obs as Obs,
    Scalar as Scalar,
    Tree as Tree,
)
