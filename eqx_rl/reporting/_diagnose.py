"""Reading a history for the usual ways in which learning fails."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import NamedTuple, final

import numpy as np

from ..training._history import History
from ..training._notes import is_retired

_LEAST_RECORDS = 8  # With fewer, a trend cannot be told from noise.
_LEAST_EPISODES = 20
_MOST_LISTED = 8
_LEAST_ENTROPY_CHANGE = 0.05
_LEAST_KL = 1e-6


class _Finding(NamedTuple):
    """`symptom` and `advice` are the same for every member. `evidence` has one member's figures."""

    symptom: str
    evidence: str
    advice: str


@final
@dataclasses.dataclass(frozen=True)
class _Member:
    """One member's records."""

    history: History
    index: tuple[int, ...]

    def column(self, values: np.ndarray | None) -> np.ndarray:
        """The finite entries of one of the history's arrays, which may be absent."""
        if values is None:
            own = np.zeros(0)
        else:
            own = np.asarray(values[self.index], float)
        return own[np.isfinite(own)]

    def metric(self, name: str) -> np.ndarray:
        return self.column(self.history.metrics.get(name))

    def late(self, name: str) -> float:
        """A metric's median in the last quarter. Without it, NaN, which fails every comparison."""
        values = self.metric(name)
        if values.size:
            return float(np.median(_last_quarter(values)))
        return np.nan

    @property
    def returns(self) -> np.ndarray:
        """The training returns, without the records that only repeat an earlier one."""
        has_episodes = (self.history.episodes > 0) & (not self.plays_matches)
        return self.column(np.where(has_episodes, self.history.episode_return, np.nan))

    @property
    def scores(self) -> np.ndarray:
        """The evaluation or, of several, the first."""
        history = self.history
        named = [
            x for name, x in history.evaluations.items() if not is_retired(f"evaluations.{name}")
        ]
        if history.evaluation is None and named:
            return self.column(named[0])
        return self.column(history.evaluation)

    @property
    def plays_matches(self) -> bool:
        """Then its training returns are those of self-play, which say nothing of its strength."""
        return any(name.rpartition(".")[2] == "wins" for name in self.history.evaluation_info)

    @property
    def is_from_the_start(self) -> bool:
        """A later call of `train` may begin with a solved task, and so have nothing to gain."""
        steps = self.history.steps[self.index]
        return len(steps) > 1 and bool(steps[0] <= 2 * np.diff(steps).max())


def diagnose(history: History) -> str:
    """Says what looks wrong in a history, and what to try. For a healthy one the text is empty.

    It reads the returns, any `evaluation`, and the metrics that the library's agents report. Trends
    need 8 records or more. The guide "My agent does not learn" lists what it looks for.

    Args:
        history: What `train` or `sweep` gave, for one run or a population.

    Example:
        ```python
        run, history = rl.train(rl.presets.ppo(env, key=key), 2_048, progress=False)
        print(rl.diagnose(history))
        ```
    """
    if not isinstance(history, History):
        raise TypeError(
            f"`diagnose` takes a history, got a {type(history).__name__}. That is the second "
            "result of `run, history = rl.train(...)`."
        )
    shape = history.steps.shape[:-1]
    by_symptom: dict[str, dict[tuple[int, ...], _Finding]] = {}
    if history.steps.size:
        for index in np.ndindex(shape):
            for finding in _findings(_Member(history, index)):
                by_symptom.setdefault(finding.symptom, {})[index] = finding
    return "\n\n".join(_paragraph(findings, shape) for findings in by_symptom.values())


def _paragraph(findings: dict[tuple[int, ...], _Finding], shape: tuple[int, ...]) -> str:
    names = [str(index[0] if len(index) == 1 else index) for index in findings]
    first = next(iter(findings.values()))
    text = f"{first.symptom}: {first.evidence}."
    if shape:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        members = f"{len(names)} of {np.prod(shape)} members ({listed})"
        text = f"{first.symptom} in {members}. In member {names[0]}, {first.evidence}."
    advice = textwrap.fill(first.advice, 100, initial_indent="  ", subsequent_indent="  ")
    return f"{textwrap.fill(text, 100)}\n{advice}"


def _findings(member: _Member) -> Iterator[_Finding]:
    history = member.history
    if history.diverged[member.index].any():
        step = history.steps[member.index][history.diverged[member.index].argmax()]
        yield _Finding(
            "Learning diverged",
            f"a weight was NaN or infinite by step {step:,}",
            "Run `rl.check_env`, since one NaN observation or reward is enough. Then lower "
            "`learning_rate`, and set `max_grad_norm`.",
        )
        return
    if history.metrics and not any(member.metric(name).size for name in history.metrics):
        yield _Finding(
            "No update was made",
            f"all {history.steps[member.index][-1]:,} steps were spent in warming up",
            "Train for longer, or lower `warmup_steps`.",
        )
        return
    yield from _missing_episodes(member)
    yield from _faults_of_updates(member)
    yield from _greedy_gap(member)
    if setbacks := list(_setbacks(member)):
        yield from setbacks
        yield from _likely_causes(member)


def _missing_episodes(member: _Member) -> Iterator[_Finding]:
    history = member.history
    if member.column(history.step_reward).size and not member.column(history.episode_return).size:
        yield _Finding(
            "No episode has ended",
            f"there is no return after {history.steps[member.index][-1]:,} steps",
            "If the task has no end of its own, wrap it in `rl.TimeLimit`, so that the agent also "
            "starts afresh. Until then, `history.step_reward` shows any progress.",
        )


def _faults_of_updates(member: _Member) -> Iterator[_Finding]:
    """What is wrong whatever the returns are."""
    value = np.fmax(abs(member.late("q_value")), abs(member.late("value")))
    limits = member.metric("value_limit")
    limit = limits.max(initial=0)
    if limits.min(initial=np.inf) < 0.99 * limit:  # Some batches lack a reward that returns have.
        limit = max(limit, np.abs(member.returns).max(initial=0))
    if len(limits) >= _LEAST_RECORDS and 0 < 1.25 * limit < value:
        yield _Finding(
            "The values are too large to be true",
            f"their size is {value:.3g}, and these rewards allow at most {limit:.3g}",
            "Bootstrapping is feeding on its own errors. Normalise the observations "
            "(`rl.Normalized`) and scale the rewards (`rl.ScaledRewards`), as the presets do. Then "
            "lower `learning_rate`, move the target more slowly, or raise `n_steps`.",
        )
    kl = member.late("kl")
    clipped = member.late("clipped")
    if kl > 0.2 or clipped > 0.5:
        yield _Finding(
            "The policy changes too much in one update",
            f"its KL divergence is {kl:.2g}, and {clipped:.0%} of the ratios are clipped",
            "Lower `learning_rate` or `num_epochs`, or set `max_kl=0.05`.",
        )
    if (skipped := member.late("skipped")) > 0.2:
        yield _Finding(
            "Gradients are not finite",
            f"{skipped:.0%} of the updates are skipped",
            "Shorten `horizon`, and look for a root or a norm of 0 in the environment's step.",
        )
    norms = member.metric("grad_norm")
    if len(norms) >= _LEAST_RECORDS:
        early = np.median(norms[: len(norms) // 4])
        if 0 < 1_000 * early < member.late("grad_norm"):
            yield _Finding(
                "The gradient is exploding",
                f"its norm has grown from {early:.3g} to {member.late('grad_norm'):.3g}",
                "Lower `learning_rate`, set `max_grad_norm`, and scale the rewards.",
            )


def _greedy_gap(member: _Member) -> Iterator[_Finding]:
    """Only a score that was once as high as today's training return is sure to be comparable."""
    returns = member.returns
    scores = member.scores
    if min(len(returns), len(scores)) < _LEAST_RECORDS:
        return
    trained = _last_quarter(returns).mean()
    scored = _last_quarter(scores).mean()
    gain = trained - returns[0]
    if gain > 4 * _noise(returns) and scores.max() >= trained - gain / 4 > scored + gain / 2:
        yield _Finding(
            "The greedy policy is far worse than the one that explores",
            f"evaluation gives {scored:.4g}, and training {trained:.4g}",
            "Without noise it may walk in a circle, or the task may hide part of its state. "
            "Evaluate with `explore=True`, lower `gamma`, or give the agent a memory.",
        )


def _setbacks(member: _Member) -> Iterator[_Finding]:
    """Whether the returns have stood still, or fallen back."""
    history = member.history
    scores = member.returns
    if history.episodes[member.index].sum() < _LEAST_EPISODES or len(scores) < _LEAST_RECORDS:
        scores = member.scores
    if len(scores) < _LEAST_RECORDS:
        scores = member.column(None if member.plays_matches else history.step_reward)
        # The rewards of a few long episodes follow their course, and not the learning.
        if len(scores) < _LEAST_RECORDS or member.returns.size:
            return
    width = max(len(scores) // 10, 2)
    smooth = np.convolve(scores, np.ones(width) / width, "valid")
    best = smooth.max()
    last = np.median(scores[-max(width, 3) :])
    # A quick learner has gained most by its second record, and a noisy one may start with luck.
    first = min(scores[0], smooth[0])
    noise = _noise(scores)
    if np.ptp(scores) <= 1e-6 * np.abs(scores).max():
        # Every episode may reach the prize from the first record on, and only get there sooner.
        lengths = member.column(history.episode_length)
        always_wins = last > 0 and lengths.size and np.ptp(lengths) > lengths.max() / 10
        if member.is_from_the_start and not always_wins:
            yield _Finding(
                "The return never changes",
                f"it is {last:.4g} throughout",
                "The agent has found no reward that depends on its actions, so it has nothing to "
                "learn from. Check that the task can pay. Then explore more: raise `hold_noise`, "
                "train for longer, or try `rl.presets.bootstrapped_dqn`.",
            )
    elif best - last > max((best - first) / 2, 4 * noise, _least_fall(member, best)):
        yield _Finding(
            "The return has collapsed",
            f"it reached {best:.4g}, and has fallen to {last:.4g}",
            "Lower `learning_rate`, or let it fall with an `rl.LinearSchedule`. Keep "
            "`rl.Checkpoints`, so that you have the best agent all the same.",
        )
    elif member.is_from_the_start and _is_frozen(member):
        yield _not_improving("the policy is still the one that it began with")
    elif member.is_from_the_start and not _has_risen(scores, noise):
        yield _not_improving(f"it began at {scores[0]:.4g}, and is {last:.4g} now")


def _not_improving(evidence: str) -> _Finding:
    return _Finding(
        "The return is not improving",
        evidence,
        "Unless the first record had solved the task, train for longer and `rl.sweep` the "
        "`learning_rate`. Check that the observation shows all that the reward depends on, and "
        "that `gamma` reaches as far as the rewards.",
    )


def _is_frozen(member: _Member) -> bool:
    """Whether the policy has never changed. Its return may still rise when held noise ends."""
    divergences = member.metric("kl")
    return bool(divergences.size and divergences.max() < _LEAST_KL) and _shows_in_kl(member)


def _shows_in_kl(member: _Member) -> bool:
    """Whether a change of the policy would show in its KL divergence.

    With one gradient step in an update, that is measured before the step, and so is always 0.
    """
    entropies = member.metric("entropy")
    has_moved = entropies.size and np.ptp(entropies) > _LEAST_ENTROPY_CHANGE
    return not has_moved or bool((member.metric("kl") >= _LEAST_KL).any())


def _least_fall(member: _Member, best: float) -> float:
    """A history that begins with a trained agent does not show how large a fall matters."""
    return 0.0 if member.is_from_the_start else abs(best) / 2


def _has_risen(scores: np.ndarray, noise: float) -> bool:
    """Whether the last quarter beats the start, beyond the noise.

    The start is any number of first records, up to a quarter, since the rise may be over quickly.
    """
    late = _last_quarter(scores)
    counts = np.arange(1, len(late) + 1)
    starts = np.cumsum(scores[: len(late)]) / counts
    errors = noise * np.sqrt(1 / counts + 1 / len(late))
    return bool((late.mean() - starts > 3 * errors).any())


def _likely_causes(member: _Member) -> Iterator[_Finding]:
    """Signs that also occur in runs that do well, and so count only beside a setback."""
    entropies = member.metric("entropy")
    is_discrete = entropies.size and entropies.min() >= 0 and not member.metric("temperature").size
    if is_discrete and member.late("entropy") < 0.05:
        yield _Finding(
            "The policy has stopped exploring",
            f"its entropy has fallen to {member.late('entropy'):.2g}",
            "Raise `entropy_weight`, or lower `learning_rate`.",
        )
    if member.late("kl") < _LEAST_KL and _shows_in_kl(member):
        yield _Finding(
            "The policy hardly changes",
            f"its KL divergence in an update is {member.late('kl'):.1g}",
            "If the rewards do vary, raise `learning_rate`.",
        )
    if (share := member.late("explained_variance")) < 0.05:
        yield _Finding(
            "The values do not predict the returns",
            f"their explained variance is {share:.2f}",
            "The observation may lack what the reward depends on: add it, or pass "
            "`recurrent=True`. Without `normalize`, its units may be to blame.",
        )
    if member.late("grad_norm") == 0:
        yield _Finding(
            "The gradient is zero",
            "no weight is learning",
            "The rewards may all be 0, or the network's units may be saturated or frozen.",
        )


def _last_quarter(values: np.ndarray) -> np.ndarray:
    return values[-max(len(values) // 4, 1) :]


def _noise(values: np.ndarray) -> float:
    """The deviation of a record around the trend, from the median step, which a jump leaves be."""
    return float(np.median(np.abs(np.diff(values)))) / 0.954  # That median for a deviation of 1.
