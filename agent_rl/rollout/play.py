"""One episode, from `reset` to its named end."""

import contextlib
from collections.abc import Callable

from agent_rl.config import RolloutConfig
from agent_rl.envs.faults import EnvError, EnvTimeout
from agent_rl.envs.runners import Runner, Session
from agent_rl.episode import End, Episode
from agent_rl.rollout import history, prefix
from agent_rl.rollout.policies import Job, Policy, PolicyError
from agent_rl.rollout.scheduler import Play

Turns = Callable[[Episode, Job, Policy, Session, RolloutConfig], Play[End]]
"""Fills an episode in, and returns how it ended."""


def play(
    job: Job, policy: Policy, runner: Runner, config: RolloutConfig, turns: Turns | None = None
) -> Play[Episode]:
    """Plays `job`. Whatever breaks outside the agent ends the episode by name, and raises nothing."""
    episode = Episode(job.task, job.sibling, temperature=job.temperature)
    with contextlib.closing(runner.open()) as session:
        try:
            episode.end = yield from (turns or _turns)(episode, job, policy, session, config)
        except EnvError as error:
            episode.end = End.ENV_TIMEOUT if isinstance(error, EnvTimeout) else End.ENV_ERROR
            episode.error = str(error)
        except PolicyError as error:
            episode.end, episode.error = End.POLICY_ERROR, str(error)
        except prefix.Diverged as error:
            episode.end, episode.error = End.DIVERGED, str(error)
    # A harness that asked for fewer tokens wanted no more.
    cut = (turn.truncated and len(turn.tokens) in (0, config.max_reply_tokens) for turn in episode.turns)
    if config.cut_is_capped and episode.end == End.DONE and any(cut):
        episode.end = End.TOKEN_CAP
    rewards = [turn.reward for turn in episode.turns if turn.reward is not None]
    episode.reward = sum(rewards) if rewards else episode.completion
    return episode


def _turns(episode: Episode, job: Job, policy: Policy, session: Session, config: RolloutConfig) -> Play[End]:
    start = yield session.call("reset", job.task)
    episode.messages, episode.tools = list(start.messages), list(start.tools)
    state_key, completion = start.state_key, None
    recorded = prefix.exchanges(job.task)
    for index, (action, observations) in enumerate(recorded):
        reply = action.to_message(index)
        step = yield session.call("step", action)
        answers = history.answers(reply, step.observation, step.done, config.max_observation_chars)
        episode.messages += [reply, *answers]
        prefix.check(index, observations, None if step.done else answers, config.max_observation_chars)
        state_key = step.state_key
        if step.completion is not None:
            episode.completion = completion = step.completion

    with contextlib.closing(policy.agent(job, start.tools, session)) as agent:
        for index in range(len(recorded), len(recorded) + config.max_turns):
            acted = yield from agent.act(
                history.window(episode.messages, len(start.messages), config.history_turns)
            )
            if acted is None:
                return End.TOKEN_CAP
            action, turn = acted
            reply = action.to_message(index)
            turn.state_key = state_key
            episode.messages.append(reply)
            episode.turns.append(turn)
            if turn.truncated and 0 < len(turn.tokens) < config.max_reply_tokens:
                return End.TOKEN_CAP  # Half an action must not be carried out for lack of context.

            step = yield session.call("step", action)
            episode.messages += history.answers(
                reply, step.observation, step.done, config.max_observation_chars
            )
            turn.reward, state_key = step.reward, step.state_key
            episode.metrics |= step.metrics
            if step.completion is not None:
                episode.completion = completion = step.completion
            if step.done:
                episode.success = completion == 1 if step.success is None else step.success
                if completion is None:
                    episode.completion = float(episode.success)
                return End.DONE
    return End.TURN_CAP
