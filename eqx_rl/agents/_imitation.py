"""Cloning recorded actions, with any kind of actor."""

from typing import TypeAlias

from ..core._calls import call
from ..core._data import Transition
from ..networks._actors import squared_distance
from ..networks._distribution_actor import check_actor, with_method
from ..networks._recall import has_memory
from ..networks._roles import DensityActor, DistributionFunction, PerturbableActor
from ..support._tree import describe
from ..support._types import Action, Key, Network, Obs, Scalar

Imitator: TypeAlias = DensityActor | DistributionFunction | PerturbableActor
"""An actor that can clone actions."""


def _offers(actor: Network, method: str) -> bool:
    return callable(getattr(actor, method, None))


def _is_deterministic(actor: Network) -> bool:
    return _offers(actor, "perturb") and not _offers(actor, "log_prob")


def check_imitator(actor: object, agent: str) -> None:
    """Refuses an actor that `agent`, a name, could not teach to clone single steps."""
    if not _is_deterministic(actor):
        check_actor(actor, ("log_prob",), "rl.GaussianActor")
    if has_memory(actor):
        raise TypeError(
            f"{agent} learns from single steps, so its actor, {describe(actor)}, cannot have a "
            "`RecurrentEncoder`. Put a history into the observations instead."
        )


def imitation_loss(actor: Network, step: Transition, key: Key) -> Scalar:
    """`-log_prob` of the step's action or, for a deterministic actor, the squared error."""
    if _is_deterministic(actor):
        return squared_distance(actor, call(actor, step.obs, key=key), step.action)
    return -call(with_method(actor, "log_prob"), step.obs, step.action, key=key, method="log_prob")


def imitator_action(actor: Network, obs: Obs, key: Key, explore: bool) -> Action:
    """To explore, it draws from the actor's distribution, if the actor can."""
    if not _is_deterministic(actor):
        actor = with_method(actor, "log_prob")
    draws = [name for name in ("sample", "propose") if explore and _offers(actor, name)]
    if draws:
        return getattr(actor, draws[0])(obs, key=key)[0]
    return call(actor, obs)
