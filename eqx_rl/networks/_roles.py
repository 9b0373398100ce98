"""What agents call on their networks. A module with these methods can replace one of ours.

Each call is for one sample. It may also have a parameter `key`, which is then given one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from jaxtyping import Array

from ..support._types import Action, Key, Obs, Tree

if TYPE_CHECKING:
    from distrax import Distribution

    Distributions = Distribution | Mapping[Any, "Distributions"] | Sequence["Distributions"]
else:
    Distributions = object


@runtime_checkable
class EncoderFunction(Protocol):
    """The role of an `encoder=`."""

    def __call__(self, obs: Obs, /, *args: Any, **kwargs: Any) -> Array:
        """The features of an observation, as a vector."""
        ...


Cell: TypeAlias = Callable[..., Tree]
"""A module `cell(x, state) -> state`, or what makes one from `(input_size, hidden_size, key=)`."""


@runtime_checkable
class BodyFunction(Protocol):
    """The role of a `body=`."""

    def __call__(self, features: Array, /, *args: Any, **kwargs: Any) -> Array:
        """Another vector."""
        ...


@runtime_checkable
class ValueFunction(Protocol):
    """The role of a Q-network, or of a critic of observations."""

    def __call__(self, obs: Obs, /, *args: Any, **kwargs: Any) -> Array:
        """A scalar for a critic; `[actions]` or `[actions, atoms]` for a Q-network."""
        ...


@runtime_checkable
class PolicyValueFunction(Protocol):
    """The role of AlphaZero's network."""

    def __call__(self, obs: Obs, /, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        """The logits of the actions, and a scalar value."""
        ...


@runtime_checkable
class Critics(Protocol):
    """The role of the critics of SAC, XQC, TD3 and IQL."""

    def __call__(self, obs: Obs, action: Action, /, *args: Any, **kwargs: Any) -> Array:
        """Each critic's value of a continuous action, `[critics]`."""
        ...


class Actor(Protocol):
    def __call__(self, obs: Obs, /, *args: Any, **kwargs: Any) -> Action:
        """The action without exploration."""


@runtime_checkable
class DistributionFunction(Protocol):
    """The role of an actor that returns a distribution."""

    def __call__(self, obs: Obs, /, *args: Any, **kwargs: Any) -> Distributions:
        """A distrax distribution of the action, or a dict or tuple with one for each part."""
        ...


@runtime_checkable
class ReparameterizedActor(Actor, Protocol):
    """The role of the actor of SAC, XQC, APG and SHAC."""

    def sample(self, obs: Obs, /, *, key: Key) -> tuple[Action, Array]:
        """An action through which gradients flow, and its log-density."""
        ...


@runtime_checkable
class LikelihoodActor(Actor, Protocol):
    """The role of PPO's actor."""

    def propose(self, obs: Obs, /, *, key: Key) -> tuple[Action, Tree, Array]:
        """An action, the draw that it was made from, and that draw's log-probability."""
        ...

    def assess(self, obs: Obs, draw: Tree, /, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        """The log-probability of an earlier draw, and the entropy."""
        ...


@runtime_checkable
class DensityActor(Actor, Protocol):
    """The role of the actor of BC and IQL."""

    def log_prob(self, obs: Obs, action: Action, /, *args: Any, **kwargs: Any) -> Array:
        """The log-probability of a given action."""
        ...


@runtime_checkable
class PerturbableActor(Actor, Protocol):
    """The role of TD3's actor."""

    def perturb(self, action: Action, noise: Array, /) -> Action:
        """The action with noise, within its bounds."""
        ...


@runtime_checkable
class DynamicsFunction(Protocol):
    """The role of MuZero's dynamics."""

    def __call__(
        self, latent: Array, action: Action, /, *args: Any, **kwargs: Any
    ) -> tuple[Array, Array]:
        """The next latent state, and the logits of the reward."""
        ...


@runtime_checkable
class PredictionFunction(Protocol):
    """The role of MuZero's prediction."""

    def __call__(self, latent: Array, /, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        """The logits of the policy and of the value."""
        ...
