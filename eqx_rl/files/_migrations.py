"""For each file format, a function from its table of names to the next one's.

`_first_defaults` and the `_older_*` modules know how earlier releases built their runs.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ._names import join_names, segments
from ._table import Table
from ._tensors import Json

FIRST_RELEASE = "0.1.0"  # It wrote formats 1 and 2.

_RUNS = "OffPolicyRun", "GymnasiumRun", "OnPolicyRun", "OfflineRun"
_RATE = "learning_rate", "max_grad_norm"
# For the agents whose rate stood beside their main learner: that learner's name.
_LEARNERS = dict.fromkeys(["PPO", "PQN", "AlphaZero", "MuZero"], "learner")
_LEARNERS |= dict.fromkeys(["SAC", "TD3", "XQC", "IQL"], "critics")
_LEARNERS |= dict.fromkeys(["APG", "SHAC"], "actor")
# By class, what the static fields that format 1 lacks amounted to.
_STATIC_IN_FORMAT_1 = {
    "Box": {"layout": "None", "byte_limit": "None"},
    "Critic": {"body_takes_action": "False"},
    "GaussianActor": {"min_std": "2e-09"},
    "GymnaxEnv": {"instance": "None", "checks_params": "False"},
    "PPO": {"sequence_length": "None", "shared": "()"},
    "PQN": {"sequence_length": "None"},
    "SAC": {"shared": "()"},
    "SHAC": {"sequence_length": "None", "shared": "()"},
    "TD3": {"shared": "()", "normalize_bc": "False"},
    "TreeSearch": {"num_candidates": "None", "raw_values": "False"},
}


class _Parts(NamedTuple):
    """How an agent's fields have gone into its parts.

    Attributes:
        marks: Fields that it had in every format. A user's class of its name will lack one.
        classes: The class of each new part.
        moves: The new place of each field.
    """

    marks: str
    classes: dict[str, str]
    moves: dict[str, str]

    def __or__(self, other: "_Parts") -> "_Parts":
        marks = f"{self.marks} {other.marks}"
        return _Parts(marks, self.classes | other.classes, self.moves | other.moves)


def _part(name: str, kind: str, fields: str = "") -> _Parts:
    return _Parts("", {name: kind}, {field: f"{name}.{field}" for field in fields.split()})


_HOLD = _part("noise_hold", "NoiseHold")
_EPSILON = _part("exploration", "EpsilonGreedy", "epsilon")
_HUBER = _part("td_loss", "HuberLoss", "huber_delta")
_Q = (
    _Parts("learner target gamma epsilon n_steps double", {}, {})
    | _part("td_target", "GreedyTarget", "double")
    | _EPSILON
    | _HOLD
)
_EPOCHS = (
    _Parts("learning_rate updates gamma lambda_ num_epochs", {}, {"scale": "return_moments"})
    | _part("epochs", "Epochs", "num_epochs num_minibatches sequence_length")
    | _part("td_target", "LambdaReturns", "lambda_")
)
_CRITICS = (
    _Parts("critics actor since_actor n_steps", {}, {"actor": "actor_learner"})
    | _part("td_target", "MinimumTarget")
    | _part("td_loss", "CriticRegression")
    | _HOLD
)
_SOFT = (
    _CRITICS
    | _Parts("", {}, {"_temperature": "entropy_tuner.learner"})
    | _part("entropy_tuner", "EntropyTuner", "temperature target_entropy")
    | _part("policy_loss", "SoftPolicyLoss", "pessimistic_actor")
)
_PARTS = {
    "DQN": _Q | _HUBER | _Parts("huber_delta", {}, {}),
    "BootstrappedDQN": _Q | _HUBER,
    "QuantileDQN": _Q | _part("td_loss", "QuantileLoss", "huber_delta"),
    "CategoricalDQN": _Q | _part("td_loss", "CategoricalLoss"),
    "PQN": _EPOCHS | _EPSILON | _HOLD,
    "AlphaZero": _EPOCHS,
    "SHAC": _EPOCHS | _Parts("", {}, {"critic": "critic_learner"}),
    "PPO": _EPOCHS
    | _HOLD
    | _part("advantages", "ReturnsMinusValues")
    | _part("policy_loss", "ClippedSurrogate", "clip")
    | _part("value_loss", "SquaredValueLoss", "value_clip"),
    "SAC": _SOFT,
    "XQC": _SOFT | _part("td_target", "MixtureTarget", "pessimism"),
    "TD3": _CRITICS | _part("policy_loss", "DeterministicPolicyLoss", "bc_alpha normalize_bc"),
    "IQL": _CRITICS
    | _Parts("", {}, {"value": "value_learner"})
    | _part("value_loss", "ExpectileLoss", "expectile")
    | _part("policy_loss", "AdvantageWeightedLoss", "beta max_weight"),
}


def migrate(table: Table) -> Table:
    """`table` in today's names."""
    for version, step in enumerate([_from_format_1, _from_format_2], start=1):
        if table.version <= version:
            table = step(table)
    return table


def _from_format_1(table: Table) -> Table:
    """Format 2 adds the rounding errors of running sums, and some static fields."""
    arrays = dict(table.arrays)
    static = dict(table.static)
    assumed = {}
    for node, kind in table.static.items():
        at = functools.partial(join_names, node)
        assumed |= {at(k): text for k, text in _STATIC_IN_FORMAT_1.get(kind, {}).items()}
        sums = ["mean", "variance", "count"] if kind == "Moments" else []
        if kind in _RUNS and at("carry") in static:
            sums = ["returns"]
        for name in map(at, sums):
            if name in arrays:
                arrays[f"{name}_error"] = arrays[name] | {"tensor": None}
        if kind == "ConvEncoder" and at("channels_first") in static:
            if static[at("channels_first")] == "True":
                static[at("layout")] = "'CHW'"
            else:
                static[at("layout")] = "'HWC'"
        if kind == "Bounds" and at("shape") in static:
            sizes = static[at("shape")][1:-1]
            assumed[at("parts")] = f"({static.get(at('dtype'))}[{sizes}])"
            assumed[at("structure")] = "None"
    return dataclasses.replace(table, arrays=arrays, static=static, assumed=assumed)


def _from_format_2(table: Table) -> Table:
    """Format 3 names each field as its class does, and has some more counts and settings."""
    leaves = {*table.arrays, *table.values}
    gone = set()
    rename = renamer(table.static, leaves)
    arrays = {}
    static = {}
    for node, kind in table.static.items():
        at = functools.partial(join_names, node)
        if _is_run(node, kind, table.static):
            if at("carry") in table.static:
                source = "JaxSource"
            else:
                source = "HostSource"
            if kind == "OfflineRun":
                static[join_names(rename(node), "source")] = "NoSource"
            else:
                static[join_names(rename(node), "source")] = source
        if kind == "Normalized" and at("leaves") in table.static:
            static[join_names(rename(node), "obs")] = "Statistics"
        if kind == "Ring" and at("laps") in table.arrays and at("size") in table.arrays:
            arrays[rename(at("num_mended"))] = table.arrays[at("size")] | {"tensor": None}
        if _is_run(node, kind, table.static) and at("carry") in table.static:
            axes = len(table.arrays[at("made.words")]["shape"])  # The members', and one more.
            shape = table.arrays[at("returns")]["shape"][:axes]
            unknown = {"dtype": "int32", "shape": shape, "tensor": None}
            arrays[join_names(rename(node), "source.step_numbers")] = unknown
        if kind == "Moments" and at("variance") in table.arrays:
            static[join_names(rename(node), "floor")] = "1e-08"
        if kind == "ScaledRewards" and at("largest") in table.arrays:
            static[join_names(rename(node), "by")] = "'deviation'"
        if parts := _parts_of(node, kind, table.static, leaves):
            static |= {join_names(rename(node), name): x for name, x in parts.classes.items()}
            if "noise_hold" in parts.classes:
                static[join_names(rename(node), "noise_hold.hold_noise")] = "1"
        is_gaussian = kind == "GaussianActor" and table.static.get(at("bounds")) == "Bounds"
        if is_gaussian or (kind == "CompositeActor" and at("min_std") in table.static):
            static[join_names(rename(node), "std_gain")] = "1.0"
        if kind == "ConvEncoder":
            gone.add(at("channels_first"))
        if _has_rate_apart(node, kind, table.static, leaves):  # Format 1 has placeholders there.
            gone |= {at(f"{_LEARNERS[kind]}.{name}") for name in _RATE}
    # A module without fields was spelled with a marker of Equinox's.
    kept = {k: x.removesuffix("((Missing))") for k, x in table.static.items() if k not in gone}
    kept = {name: with_todays_run(text) for name, text in kept.items()}
    return dataclasses.replace(
        table,
        built_by=FIRST_RELEASE,
        arrays={_rename_note(k, rename): x for k, x in table.arrays.items()} | arrays,
        values={rename(name): x for name, x in table.values.items()},
        static={rename(k): x for k, x in kept.items()} | static,
        assumed={rename(name): x for name, x in table.assumed.items()},
    )


def with_todays_run(text: Json) -> Json:
    """An `OffPolicyRun` on Gymnasium had a class of its own."""
    if not isinstance(text, str):
        return text
    return re.sub(r"^(a )?GymnasiumRun$", r"\1OffPolicyRun", text)


def _is_run(node: str, kind: object, static: Mapping[str, Json]) -> bool:
    return kind in _RUNS and static.get(join_names(node, "made")) == "Counter"


def _has_rate_apart(
    node: str, kind: object, static: Mapping[str, Json], arrays: Collection[str]
) -> bool:
    """A user's own class may have the name of one of ours, but not its fields."""
    if not isinstance(kind, str) or kind not in _LEARNERS:
        return False
    learner = join_names(node, _LEARNERS[kind])
    has_rate = f"{learner}.learning_rate" in arrays
    has_schedule = static.get(f"{learner}.learning_rate", "None") != "None"
    return static.get(learner) == "Learner" and not has_rate and not has_schedule


def _parts_of(
    node: str, kind: object, static: Mapping[str, Json], arrays: Collection[str]
) -> _Parts | None:
    if not isinstance(kind, str) or kind not in _PARTS:
        return None
    marks = [join_names(node, name) for name in _PARTS[kind].marks.split()]
    if all(name in static or name in arrays for name in marks):
        return _PARTS[kind]
    return None


def renamer(static: Mapping[str, Json], arrays: Collection[str]) -> Callable[[str], str]:
    """The function from a name of format 2 to today's, in a tree with these classes and arrays."""
    moves: dict[str, str] = {}  # By its old name, what takes the place of a last segment.
    for node, kind in static.items():
        at = functools.partial(join_names, node)
        new = {}
        if _is_run(node, kind, static):
            new = {"made": "steps_done", "asked": "steps_requested"}
            new |= {name: f"source.{name}" for name in ("carry", "returns", "returns_error")}
            if at("carry") not in static:
                new["returns"] = "source.token"
        elif kind == "Normalized" and at("leaves") in static:
            new = {name: f"obs.{name}" for name in ("moments", "leaves", "structure")}
            new["clip"] = "obs_clip"
        elif _has_rate_apart(node, kind, static, arrays):
            new = {name: f"learner.{name}" for name in _RATE}
            new[_LEARNERS[kind]] = "learner"
        if parts := _parts_of(node, kind, static, arrays):
            new |= parts.moves
        moves |= {at(old): segment for old, segment in new.items()}

    def rename(name: str) -> str:
        old = ""
        renamed = []
        for segment in segments(name):
            old = join_names(old, segment)
            renamed.append(moves.get(old, segment))
        return ".".join(renamed) if renamed != segments(name) else name

    return rename


def _rename_note(name: str, rename: Callable[[str], str]) -> str:
    """The notes of format 1 are named after the run's leaves."""
    prefix = re.match(r"(@start\.(magnitude\.)?)?", name)
    assert prefix is not None
    return prefix[0] + rename(name[prefix.end() :])


def part_name(header: Table, name: str) -> str:
    """Today's name for a part as the unmigrated `header` has it."""
    if header.version > 2:
        return name
    return renamer(header.static, {*header.arrays, *header.values})(name)
