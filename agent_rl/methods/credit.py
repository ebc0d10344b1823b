"""From a step's rewards to an advantage for each action token."""

from collections.abc import Callable, Sequence

import numpy as np

from agent_rl import advantages, plugins
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.errors import UsageError, describe, unknown
from agent_rl.learning.batch import Batch

_BUILT_IN = {
    f.__name__: f for f in (advantages.group_relative, advantages.centered, advantages.leave_one_out)
}


def has_outcome(episode: Episode, config: Config) -> bool:
    """Whether an episode takes part in its group's baseline and in the loss."""
    return (
        bool(episode.turns)
        and not episode.failed
        and not (episode.capped and config.rollout.capped == "mask")
    )


def is_flat(group: Sequence[Episode], config: Config) -> bool:
    return len({episode.reward for episode in group if has_outcome(episode, config)}) < 2


def advantage_function(name: str) -> Callable[[np.ndarray], np.ndarray]:
    if ":" not in name:
        if name not in _BUILT_IN:
            raise unknown("grpo.advantage", name, [*_BUILT_IN, "module:function"])
        return _BUILT_IN[name]
    function = plugins.load(name, "advantage")

    def checked(rewards: np.ndarray) -> np.ndarray:
        try:
            values = np.asarray(function(rewards.copy()), np.float64)
        except Exception as error:
            raise UsageError(f"The advantage {name} raised {describe(error)}") from error
        if values.shape != rewards.shape or not np.isfinite(values[~np.isnan(rewards)]).all():
            raise UsageError(
                f"The advantage {name} must return a finite number for each of its [groups, siblings] "
                "rewards. A reward of NaN marks an episode without an outcome."
            )
        return values

    return checked


def assign(batch: Batch, counted: Sequence[int], function: Callable, config: Config) -> None:
    """Sets the advantage of the `counted` episodes and of their tokens."""
    size, grpo = config.rollout.group_size, config.grpo
    rewards = np.full(len(batch.episodes), np.nan)
    rewards[counted] = [batch.episodes[index].reward for index in counted]
    values = function(rewards.reshape(-1, size)).ravel()
    for index in counted:
        batch.advantage[batch.spans[index]] = batch.episodes[index].advantage = float(values[index])
    for group in sorted({index // size for index in counted}) if config.step_weight else ():
        members = [index for index in counted if index // size == group]
        episodes = [batch.episodes[index] for index in members]
        states = [[turn.state_key for turn in episode.turns] for episode in episodes]
        steps = advantages.step_relative(
            [_turn_rewards(episode) for episode in episodes], states, grpo.discount
        )
        for (_, span), value in zip(batch.turns(members), np.concatenate(steps), strict=True):
            batch.advantage[span] += config.step_weight * value


def _turn_rewards(episode: Episode) -> list[float]:
    """Whatever of the episode's reward no turn earned comes with the last."""
    earned = [turn.reward or 0.0 for turn in episode.turns]
    earned[-1] += episode.reward - sum(earned)
    return earned
