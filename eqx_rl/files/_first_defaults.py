"""The defaults of the agents and presets that the first release had, where today's are others.

A file does not say what its script passed. So a setting counts as a default that has moved if the
file has an earlier default, and the script has today's.
"""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ..agents._normalized import Normalized
from ..agents._scaled_rewards import ScaledRewards
from ..agents._task_units import InRawRewards, OnRawObservations
from ..backend._processes import to_host
from ..core._policy import HeldMemory
from ..support._tree import holds, replace
from ..support._types import Node, Tree
from ._names import Outline, class_name, join_names, outline, segments
from ._table import Table


class Change(NamedTuple):
    """A default that differs, and a pattern for the segments of the names that it affects.

    Attributes:
        redraws: Whether the networks then begin with other weights.
    """

    description: str
    pattern: str
    redraws: bool = False


class _Moved(NamedTuple):
    """In a tree with one of these `agents`, a name that ends so had one of the `old` values.

    Attributes:
        changes_last_layer: Whether it is a network's, whose last layer alone then starts otherwise.
    """

    agents: str
    ending: str
    old: tuple[Tree, ...]
    new: Tree
    changes_last_layer: bool = False


_VIEWS = OnRawObservations | InRawRewards
_Q_AGENTS = "DQN CategoricalDQN QuantileDQN"
_HOLDING_NOISE = f"{_Q_AGENTS} PQN PPO SAC TD3 XQC"
_NEWLY_NORMALIZED = f"{_Q_AGENTS} BootstrappedDQN SAC TD3 XQC"
_NEWLY_SCALED = f"{_NEWLY_NORMALIZED} PQN IQL MuZero APG"

_STATIC = [
    _Moved(_HOLDING_NOISE, "hold_noise", ("1",), "64"),
    _Moved(_Q_AGENTS, "n_steps", ("(1)", "(3)", "(1, 3)"), "(6)"),
    _Moved("SAC TD3 IQL", "n_steps", ("(1)",), "(3)"),
    _Moved("XQC", "n_steps", ("(1)",), "(2)"),
    _Moved("XQC", "by", ("'deviation'",), "'largest'"),
    _Moved("SAC TD3", "batch_size", ("256",), "128"),
    _Moved("PPO PQN", "num_minibatches", ("4",), "8"),
    _Moved("PPO", "mlp.activation", ("relu",), "tanh"),
    _Moved("PPO", "std_gain", ("1.0",), "0.1", changes_last_layer=True),
    _Moved("DQN PQN", "dueling", ("False",), "True", changes_last_layer=True),
    _Moved("MuZero", "unroll_steps", ("5",), "3"),
    _Moved("MuZero", "fresh_values", ("False",), "True"),
]
_COEFFICIENTS = [
    _Moved("DQN", "learning_rate", (1e-3,), 5e-4),
    _Moved("DQN BootstrappedDQN", "huber_delta", (1,), np.inf),
    _Moved("CategoricalDQN QuantileDQN", "learning_rate", (5e-3, 6e-3), 1e-3),
    _Moved("PPO PQN SAC TD3 IQL APG", "learning_rate", (3e-4, 2e-3), 1e-3),
    _Moved("PETS SHAC", "learning_rate", (1e-3, 2e-3), 3e-3),
    _Moved("MuZero", "learning_rate", (1e-3,), 2e-3),
    _Moved(_Q_AGENTS, "epsilon.end", (0.05,), 0.01),
    _Moved("PQN", "epsilon.end", (0.05,), 0.1),
    _Moved("CategoricalDQN QuantileDQN", "target.period", (20,), 50),
    _Moved("BootstrappedDQN", "target.period", (50,), 4),
    _Moved("PQN", "lambda_", (0.65, 0.95), 0.85),
    _Moved("SAC TD3 XQC", "target.tau", (0.005,), 0.01),
    _Moved("XQC", "warmup_steps", (2_000,), 4_000),
    _Moved("XQC", "pessimism", (1,), 0.3),
    _Moved("SHAC", "gamma", (0.99,), 0.97),
    _Moved("MuZero", "value_weight", (0.25,), 1),
    _Moved("MuZero", "consistency_weight", (0,), 1),
    _Moved("MuZero", "entropy_weight", (0,), 0.01),
    _Moved("MuZero", "max_reward", (20,), 100),
    _Moved("MuZero", "max_value", (1_000,), 200),
]
_NOW_SCHEDULES = [
    _Moved("CategoricalDQN", "epsilon", (), "LinearSchedule"),
    _Moved("TD3", "exploration_noise", (), "LinearSchedule"),
    _Moved("XQC", "learning_rate", (), "LinearSchedule"),
]
# Without these arrays an agent does as it did.
_NEW_ARRAYS = "informed_updates", "is_needed", "advantage_floor"


def _places(rules: list[_Moved], today: Outline) -> Iterator[tuple[str, _Moved]]:
    kinds = set(today.static.values())
    for rule in rules:
        if not kinds.isdisjoint(rule.agents.split()):
            for name in [*today.static, *today.leaves]:
                if f".{name}".endswith(f".{rule.ending}"):
                    yield name, rule


def moved_settings(table: Table, today: Outline) -> Iterator[Change]:
    """The changes that show in a file's header."""
    for name, rule in _places(_STATIC, today):
        saved = table.static.get(name)
        if saved not in rule.old or today.static.get(name) != rule.new:
            continue
        description = f"`{segments(name)[-1]}` is {saved}"
        yield Change(description, re.escape(name))
        if rule.changes_last_layer:
            layers = join_names(name.rpartition(".")[0], "mlp.layers")
            last = sum(x.rpartition(".")[0] == layers for x in today.static) - 1
            yield Change(description, rf"mlp\.layers\.{last}\.(weight|bias|narrows)")
    for name, rule in _places(_NOW_SCHEDULES, today):
        if name in table.arrays and today.static.get(name) == rule.new:
            yield Change(f"`{rule.ending}` is constant", re.escape(name))
    for name, kind in today.static.items():
        if kind == "ItemHead" and name not in table.static:
            yield Change("no action is scored from its own row", re.escape(name))
    for name in today.leaves:
        if name.rpartition(".")[2] in _NEW_ARRAYS and name not in table.arrays:
            yield Change("", re.escape(name))
    if "1e-08" in table.static.values():
        yield Change("", "floor")


def moved_coefficients(
    today: Outline, began_with: Callable[[str, np.ndarray], bool]
) -> Iterator[Change]:
    """Those that show only in how an experiment began: `began_with(name, array)` knows that."""
    for name, rule in _places(_COEFFICIENTS, today):
        if not isinstance(today.leaves.get(name), jax.Array | np.ndarray):
            continue
        given = to_host(today.leaves[name])
        if (given != np.asarray(rule.new, given.dtype)).any():
            continue
        if any(began_with(name, np.full_like(given, old)) for old in rule.old):
            # `optax.inject_hyperparams` keeps a copy of the rate.
            copies = r"|hyperparams\.learning_rate" * (rule.ending == "learning_rate")
            yield Change("", re.escape(name) + copies)


def without_new_wrappers(like: Tree, table: Table) -> tuple[Tree, list[Change]]:
    """`like` without the wrappers that its preset has come to add, if the file lacks them."""
    saved = collections.Counter(table.static.values())
    changes = []
    if not {"OnRawObservations", "InRawRewards"} & saved.keys():
        if holds(like, _VIEWS):
            changes.append(Change("the network takes and gives the task's units by itself", ""))
        like = _without_views(like)
    given = collections.Counter(outline(like).static.values())
    for kind, agents, description in (
        (ScaledRewards, _NEWLY_SCALED, "rewards are not scaled"),
        (Normalized, _NEWLY_NORMALIZED, "observations are not normalised"),
    ):
        if given[class_name(kind)] > saved[class_name(kind)]:
            bare = _without(like, kind, agents.split())
            if jax.tree.structure(bare) != jax.tree.structure(like):
                like = bare
                changes.append(Change(description, ""))
    if "HeldMemory" not in saved:
        like = jax.tree.map(
            lambda x: x.inner if isinstance(x, HeldMemory) else x,
            like,
            is_leaf=lambda x: isinstance(x, HeldMemory),
        )
    return like, changes


def _without_views(tree: Tree) -> Tree:
    def strip(node: Node) -> Node:
        if isinstance(node, _VIEWS):
            return _without_views(node._inner)
        return node

    return jax.tree.map(strip, tree, is_leaf=lambda x: isinstance(x, _VIEWS))


def _without(tree: Tree, kind: type[Normalized | ScaledRewards], agents: list[str]) -> Tree:
    """A preset's wrapper is the innermost. Any that is further out is the script's own."""

    def strip(node: Node) -> Node:
        if not isinstance(node, kind):
            return node
        if isinstance(node.agent, ScaledRewards):
            inner = node.agent.agent
        else:
            inner = node.agent
        if class_name(type(inner)) in agents and not isinstance(node.agent, kind):
            return node.agent
        return replace(node, agent=_without(node.agent, kind, agents))

    return jax.tree.map(strip, tree, is_leaf=lambda x: isinstance(x, kind))
