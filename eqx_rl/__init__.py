"""Reinforcement-learning components as Equinox modules. Use it as `import eqx_rl as rl`."""

from . import presets as presets, toolkit as toolkit, typing as typing
from .agents._action_noise import ActionNoise as ActionNoise
from .agents._actor_critic import AbstractActorCritic as AbstractActorCritic
from .agents._alphazero import AlphaZero as AlphaZero
from .agents._apg import APG as APG
from .agents._base import (
    AbstractAgent as AbstractAgent,
    AbstractOnPolicyAgent as AbstractOnPolicyAgent,
    AbstractPathwiseAgent as AbstractPathwiseAgent,
    AbstractReplayAgent as AbstractReplayAgent,
)
from .agents._bc import BC as BC
from .agents._bootstrapped_dqn import BootstrappedDQN as BootstrappedDQN
from .agents._categorical_dqn import CategoricalDQN as CategoricalDQN
from .agents._dqn import DQN as DQN
from .agents._epochs import Epochs as Epochs, replayed as replayed
from .agents._exploration import (
    AbstractExploration as AbstractExploration,
    EpsilonGreedy as EpsilonGreedy,
    NoiseHold as NoiseHold,
    epsilon_greedy as epsilon_greedy,
)
from .agents._iql import IQL as IQL
from .agents._learned_model import DynamicsEnsemble as DynamicsEnsemble
from .agents._learning import (
    AbstractLearningAgent as AbstractLearningAgent,
    UpdateMetrics as UpdateMetrics,
    ValueMetrics as ValueMetrics,
)
from .agents._mrq import MRQ as MRQ
from .agents._muzero import MuZero as MuZero
from .agents._normalized import Normalized as Normalized
from .agents._pathwise import AbstractPathwiseActor as AbstractPathwiseActor
from .agents._pets import PETS as PETS
from .agents._ppo import PPO as PPO
from .agents._pqn import PQN as PQN
from .agents._q_learning import AbstractQAgent as AbstractQAgent
from .agents._qmix import QMIX as QMIX
from .agents._quantile_dqn import QuantileDQN as QuantileDQN
from .agents._sac import SAC as SAC
from .agents._scaled_rewards import ScaledRewards as ScaledRewards
from .agents._sequence_replay import SequenceReplay as SequenceReplay
from .agents._shac import SHAC as SHAC
from .agents._soft_actor_critic import (
    AbstractSoftActorCritic as AbstractSoftActorCritic,
    EntropyTuner as EntropyTuner,
)
from .agents._td3 import TD3 as TD3
from .agents._wrapper import AbstractAgentWrapper as AbstractAgentWrapper
from .agents._xqc import XQC as XQC
from .backend._loops import scan as scan
from .buffers._base import AbstractBuffer as AbstractBuffer
from .buffers._hindsight import HindsightBuffer as HindsightBuffer
from .buffers._prioritized import PrioritizedReplayBuffer as PrioritizedReplayBuffer
from .buffers._uniform import ReplayBuffer as ReplayBuffer
from .core._calls import call as call, map_batch as map_batch
from .core._data import (
    Batch as Batch,
    Masked as Masked,
    Step as Step,
    Transition as Transition,
    windows_of as windows_of,
)
from .core._env import AbstractEnv as AbstractEnv
from .core._learner import (
    Learner as Learner,
    LinearSchedule as LinearSchedule,
    Target as Target,
)
from .core._policy import (
    AbstractPolicy as AbstractPolicy,
    HeldNoise as HeldNoise,
    Needs as Needs,
    OpenLoop as OpenLoop,
)
from .core._population import member as member, stack as stack
from .core._rollout import (
    Carry as Carry,
    example_transition as example_transition,
    rollout as rollout,
)
from .core._spaces import Box as Box, Discrete as Discrete
from .core._sums import Moments as Moments
from .core._weights import Frozen as Frozen
from .core._world import critic_space as critic_space
from .curiosity._bonus import AbstractBonus as AbstractBonus
from .curiosity._curiosity import Curiosity as Curiosity
from .curiosity._e3b import E3B as E3B
from .curiosity._rnd import RND as RND
from .envs._action_repeat import ActionRepeat as ActionRepeat
from .envs._against import Against as Against
from .envs._brax import BraxEnv as BraxEnv
from .envs._check import check_env as check_env
from .envs._craftax import CraftaxEnv as CraftaxEnv
from .envs._frame_stack import FrameStack as FrameStack
from .envs._gymnax import GymnaxEnv as GymnaxEnv
from .envs._jaxmarl import JaxMARLEnv as JaxMARLEnv
from .envs._jumanji import JumanjiEnv as JumanjiEnv
from .envs._maps import MapAction as MapAction, MapObs as MapObs, MapReward as MapReward
from .envs._navix import NavixEnv as NavixEnv
from .envs._observe_previous import ObservePrevious as ObservePrevious
from .envs._observe_state import ObserveState as ObserveState
from .envs._pgx import PgxEnv as PgxEnv
from .envs._playground import PlaygroundEnv as PlaygroundEnv
from .envs._randomized import Randomized as Randomized
from .envs._time_limit import TimeLimit as TimeLimit
from .envs._video import write_video as write_video
from .envs._wrapper import AbstractWrapper as AbstractWrapper
from .experiments._compare import (
    compare as compare,
    load_agents as load_agents,
    load_comparison as load_comparison,
)
from .experiments._comparison import Comparison as Comparison
from .experiments._ranges import (
    Choice as Choice,
    Integers as Integers,
    LogUniform as LogUniform,
    Uniform as Uniform,
)
from .experiments._tasks import make_env as make_env
from .experiments._tune import tune as tune
from .files._arrays import from_arrays as from_arrays
from .files._checkpoints import Checkpoints as Checkpoints
from .files._export import export as export, load_policy as load_policy
from .files._minari import from_minari as from_minari, to_minari as to_minari
from .files._save import load as load, load_metadata as load_metadata, save as save
from .host._gymnasium import GymnasiumEnv as GymnasiumEnv
from .host._pettingzoo import PettingZooEnv as PettingZooEnv
from .losses._critic_terms import (
    ActorSample as ActorSample,
    AdvantageWeightedLoss as AdvantageWeightedLoss,
    CriticHuberLoss as CriticHuberLoss,
    CriticRegression as CriticRegression,
    CriticSample as CriticSample,
    DeterministicPolicyLoss as DeterministicPolicyLoss,
    ExpectileLoss as ExpectileLoss,
    MinimumTarget as MinimumTarget,
    MixtureTarget as MixtureTarget,
    SoftPolicyLoss as SoftPolicyLoss,
)
from .losses._distributional import (
    CategoricalLoss as CategoricalLoss,
    QuantileLoss as QuantileLoss,
    categorical_loss as categorical_loss,
    quantile_loss as quantile_loss,
)
from .losses._lambda_returns import lambda_returns as lambda_returns
from .losses._prediction import (
    PredictionBatch as PredictionBatch,
    PredictionLoss as PredictionLoss,
    info_nce as info_nce,
)
from .losses._preference import preference_loss as preference_loss
from .losses._rollout_terms import (
    ClippedSurrogate as ClippedSurrogate,
    LambdaReturns as LambdaReturns,
    PolicySample as PolicySample,
    ReturnsMinusValues as ReturnsMinusValues,
    SquaredValueLoss as SquaredValueLoss,
    ValuedRollout as ValuedRollout,
)
from .losses._td import (
    GreedyTarget as GreedyTarget,
    HuberLoss as HuberLoss,
    QSample as QSample,
    ReturnDistribution as ReturnDistribution,
    double_q_value as double_q_value,
    n_step as n_step,
    td_loss as td_loss,
    td_target as td_target,
)
from .losses._two_hot import two_hot as two_hot
from .networks._action_vectors import ActionVectors as ActionVectors
from .networks._actors import (
    CategoricalActor as CategoricalActor,
    DeterministicActor as DeterministicActor,
    GaussianActor as GaussianActor,
)
from .networks._attention import AttentionCell as AttentionCell
from .networks._batch_norm import BatchNorm as BatchNorm
from .networks._cells import MinGRUCell as MinGRUCell
from .networks._composite_actor import CompositeActor as CompositeActor
from .networks._critics import CriticEnsemble as CriticEnsemble
from .networks._encoder import Encoder as Encoder
from .networks._latent import (
    LatentDynamics as LatentDynamics,
    Prediction as Prediction,
    Representation as Representation,
)
from .networks._mixers import (
    AbstractMixer as AbstractMixer,
    MonotonicMixer as MonotonicMixer,
    SumMixer as SumMixer,
)
from .networks._mlp import MLP as MLP
from .networks._network import (
    PolicyValueNetwork as PolicyValueNetwork,
    QNetwork as QNetwork,
    ValueNetwork as ValueNetwork,
)
from .networks._predictive_encoder import PredictiveEncoder as PredictiveEncoder
from .networks._recall import (
    first_memory as first_memory,
    recall as recall,
)
from .networks._recurrent import RecurrentEncoder as RecurrentEncoder
from .networks._roles import (
    BodyFunction as BodyFunction,
    Critics as Critics,
    DensityActor as DensityActor,
    DistributionFunction as DistributionFunction,
    DynamicsFunction as DynamicsFunction,
    EncoderFunction as EncoderFunction,
    LikelihoodActor as LikelihoodActor,
    PerturbableActor as PerturbableActor,
    PolicyValueFunction as PolicyValueFunction,
    PredictionFunction as PredictionFunction,
    ReparameterizedActor as ReparameterizedActor,
    ValueFunction as ValueFunction,
)
from .planners._base import AbstractPlanner as AbstractPlanner
from .planners._cem import CEM as CEM
from .planners._icem import iCEM as iCEM
from .planners._mpc import MPC as MPC
from .planners._mppi import MPPI as MPPI
from .planners._score import model_score as model_score
from .planners._search_policy import SearchPolicy as SearchPolicy
from .planners._tree_search import TreeSearch as TreeSearch
from .presets._settings import with_defaults as with_defaults
from .presets._task import Task as Task
from .reporting._csv import CSVLogger as CSVLogger
from .reporting._diagnose import diagnose as diagnose
from .reporting._plots import (
    plot_curves as plot_curves,
    plot_iqm as plot_iqm,
    plot_profiles as plot_profiles,
    plot_sweep as plot_sweep,
)
from .reporting._render import render as render
from .reporting._statistics import (
    bootstrap_interval as bootstrap_interval,
    improvement_interval as improvement_interval,
    interquartile_mean as interquartile_mean,
    performance_profile as performance_profile,
    probability_of_improvement as probability_of_improvement,
)
from .reporting._tensorboard import TensorBoardLogger as TensorBoardLogger
from .reporting._wandb import WandbLogger as WandbLogger
from .runs._off_policy import OffPolicyRun as OffPolicyRun
from .runs._offline import OfflineRun as OfflineRun
from .runs._on_policy import OnPolicyRun as OnPolicyRun
from .teams._shared_team import SharedTeam as SharedTeam
from .teams._team import Team as Team
from .teams._teams import Teams as Teams
from .training._cache import use_disk_cache as use_disk_cache
from .training._devices import use_cpu_cores as use_cpu_cores
from .training._evaluate import evaluate as evaluate
from .training._history import History as History
from .training._match import match as match
from .training._notes import load_history as load_history
from .training._train import train as train
from .tuning._pbt import PBT as PBT
from .tuning._settings import grid as grid, random_draw as random_draw
from .tuning._sweep import sweep as sweep
