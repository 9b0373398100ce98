"""The small functions that our agents and presets are written with, for those of your own."""

from .agents._actor_critic import (
    ActorInfo as ActorInfo,
    CriticTerms as CriticTerms,
    td_terms as td_terms,
)
from .agents._base import check_method as check_method
from .agents._critic_outputs import (
    atoms_of as atoms_of,
    critic_outputs as critic_outputs,
    critic_values as critic_values,
)
from .agents._exploration import (
    chosen_exploration as chosen_exploration,
    explored_action as explored_action,
)
from .agents._imitation import (
    check_imitator as check_imitator,
    imitation_loss as imitation_loss,
    imitator_action as imitator_action,
)
from .agents._learning import (
    as_aux_loss as as_aux_loss,
    checked_loss as checked_loss,
    checked_term as checked_term,
    chosen_term as chosen_term,
    explained_variance as explained_variance,
    setting_at as setting_at,
    try_out as try_out,
    value_limit as value_limit,
)
from .agents._pathwise import PathwiseInfo as PathwiseInfo
from .agents._q_learning import (
    QInfo as QInfo,
    check_q_values as check_q_values,
    network_outputs as network_outputs,
)
from .agents._sequence_replay import (
    Losses as Losses,
    RecalledWindows as RecalledWindows,
    StepLoss as StepLoss,
)
from .agents._soft_actor_critic import default_target_entropy as default_target_entropy
from .backend._kernels import argmax as argmax, log_softmax as log_softmax, safe_sqrt as safe_sqrt
from .backend._random import fused as fused, random_index as random_index, split as split
from .core._calls import check_single as check_single, extra_key as extra_key
from .core._data import (
    first_steps as first_steps,
    flatten_steps as flatten_steps,
    unmask as unmask,
    with_finite_ends as with_finite_ends,
)
from .core._env import Position as Position
from .core._learner import as_schedule as as_schedule, polyak as polyak, value_at as value_at
from .core._masks import (
    check_mask as check_mask,
    mask_logits as mask_logits,
    sample_action as sample_action,
)
from .core._population import leading_size as leading_size
from .core._spaces import num_actions as num_actions, zeros as zeros
from .core._sums import mean_where as mean_where
from .core._weights import (
    detach as detach,
    in_training as in_training,
    zero_remainders as zero_remainders,
)
from .losses._td import (
    NStep as NStep,
    greedy as greedy,
    multi_n_step as multi_n_step,
    take_action as take_action,
)
from .losses._two_hot import (
    from_symlog_logits as from_symlog_logits,
    from_two_hot as from_two_hot,
    symlog_loss as symlog_loss,
    two_hot_loss as two_hot_loss,
)
from .losses._unroll import in_first_episode as in_first_episode, unroll_targets as unroll_targets
from .networks._action_vectors import refuse_without_actions as refuse_without_actions
from .networks._actors import squared_distance as squared_distance
from .networks._densities import (
    categorical_entropy as categorical_entropy,
    draw_category as draw_category,
)
from .networks._distribution_actor import (
    check_actor as check_actor,
    check_choices as check_choices,
    with_method as with_method,
)
from .networks._encoder import network_inputs as network_inputs
from .networks._mlp import shares_noise as shares_noise
from .networks._network import encoded_once as encoded_once, raw_value as raw_value
from .networks._parts import shared_parts as shared_parts, with_parts as with_parts
from .networks._recall import (
    has_memory as has_memory,
    refuse_without_memory as refuse_without_memory,
    seen_by as seen_by,
    with_readers as with_readers,
    without_features as without_features,
)
from .planners._codes import (
    plan_on_codes as plan_on_codes,
)
from .planners._mpc import check_is_planner as check_is_planner
from .planners._tree_search import SearchResult as SearchResult, check_is_search as check_is_search
from .support._arguments import (
    as_coefficient as as_coefficient,
    as_count as as_count,
    as_counts as as_counts,
    as_int32_leaf as as_int32_leaf,
    as_n_steps as as_n_steps,
)
from .support._tracing import concrete_values as concrete_values, is_traced as is_traced
from .support._tree import (
    concatenate as concatenate,
    conform as conform,
    copy as copy,
    describe as describe,
    replace as replace,
    select as select,
)
