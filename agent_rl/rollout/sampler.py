"""A local model that plays episodes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax

from agent_rl import runtime, seeds
from agent_rl.config import RolloutConfig
from agent_rl.episode import Episode, Task
from agent_rl.errors import UsageError
from agent_rl.learning.speed import meter
from agent_rl.learning.state import State
from agent_rl.model import Model
from agent_rl.rollout.environments import Environments, checked_limits
from agent_rl.rollout.policies import Job, ModelPolicy
from agent_rl.rollout.recorded import tokenized
from agent_rl.sampling import Engine
from agent_rl.sampling.weights import host_mesh


class Plays(Protocol):
    def play(self, envs: Environments, jobs: Sequence[Job], spare: bool = False) -> list[Episode]: ...


def make_engine(model: Model, stop_ids: Sequence[int], limits: RolloutConfig, hint_tokens: int = 0) -> Engine:
    sizes = (limits.max_tokens + hint_tokens, limits.concurrency, limits.cache_tokens)
    return Engine(model.architecture, host_mesh(model.mesh, limits.devices), model.dtype, stop_ids, *sizes)


class Sampler:
    """Generates replies with its own copy of the weights, so that training can go on meanwhile.

    Every host must make the same calls.

    Args:
        model: A model, or a state.
        hint_tokens: The most tokens in a hint of `roll_out`. They come on top of `max_tokens`.
        train_on_hints: Whether episodes keep their hints as context, so that an update sees them too.
        limits: The config's `rollout` keys for one episode, such as `max_tokens` and `max_turns`.
    """

    def __init__(
        self, model: Model | State, *, hint_tokens: int = 0, train_on_hints: bool = False, **limits: Any
    ):
        runtime.start()
        model, checked = (
            model.model if isinstance(model, State) else model,
            checked_limits(limits),
        )
        self._limits = {name: getattr(checked, name) for name in limits}
        if "max_tokens" not in limits:
            self._limits["max_tokens"] = min(checked.max_tokens, model.architecture.context - hint_tokens)
        checked = dataclasses.replace(checked, **self._limits)
        if (needed := checked.max_tokens + hint_tokens) > model.architecture.context:
            raise UsageError(f"{needed} tokens are more than the model's context. Lower max_tokens.")
        self._chat, self._hint_tokens, self._train_on_hints = model.chat, hint_tokens, train_on_hints
        self._engine = make_engine(model, self._chat.stop_ids, checked, hint_tokens)
        self.set_weights(model)

    def set_weights(self, model: Model | State) -> None:
        """Samples with these weights from now on. They must have the same architecture and dtype."""
        model, engine = model.model if isinstance(model, State) else model, self._engine
        model.check_alive()
        if (model.architecture, model.dtype) != (engine.arch, engine.dtype):
            raise UsageError("These weights are of another model, adapter or type. Make a Sampler from them.")
        engine.load(model.variables, own=model.changing)
        self._version, self._loaded = model.version, True

    def release(self) -> None:
        """Frees the sampler's weights until the next `set_weights`, to make room for an update."""
        self._engine.unload()
        self._loaded = False

    def play(self, envs: Environments, jobs: Sequence[Job], spare: bool = False) -> list[Episode]:
        if not self._loaded:
            raise UsageError("The sampler has released its weights. Call set_weights first.")
        for hint in {job.hint for job in jobs} - {""}:
            if hint != self._chat.fitted(hint, self._hint_tokens):
                raise UsageError(f"The hint {hint!r:.60} does not fit hint_tokens={self._hint_tokens}.")
        engine, limits = self._engine, dataclasses.replace(envs.limits, **self._limits)
        engine.computed_tokens = engine.computed_slots = 0

        @contextlib.contextmanager
        def policy() -> Iterator[ModelPolicy]:
            with engine.playing():
                yield ModelPolicy(self._chat, engine, limits, self._train_on_hints)

        episodes = envs.play(jobs, policy, spare, limits)
        for episode in episodes:
            episode.weights_version = self._version
        hosts, sampled = jax.process_count(), sum(len(t.tokens) for e in episodes for t in e.turns)
        meter.count(engine.arch, hosts * engine.computed_tokens, sampled, slots=hosts * engine.computed_slots)
        return episodes


def roll_out(
    sampler: Sampler,
    env: Environments | str | Callable[..., Any],
    tasks: Sequence[Task],
    *,
    group_size: int | Sequence[int] = 1,
    temperature: float = 1.0,
    seed: int = 0,
    hints: Sequence[str] | None = None,
) -> list[list[Episode]]:
    """Plays a group of episodes for each task, and returns the groups. Every host gets all of them.

    Args:
        sampler: The sampler that generates the replies.
        env: An `Environments`, an environment's class, a built-in name or a harness.
        tasks: The tasks to play. A task may occur more than once.
        group_size: The number of episodes for each task, or a list with a number for each.
        temperature: The sampling temperature. 0 is greedy.
        seed: The same seed, tasks and weights give the same episodes.
        hints: For each task, text that the model sees before its prompt.
    """
    with contextlib.nullcontext(env) if isinstance(env, Environments) else Environments(env) as envs:
        return play_groups(sampler, envs, tasks, group_size, temperature, hints, (seed,))


def play_groups(
    player: Plays,
    envs: Environments,
    tasks: Sequence[Task],
    group_size: int | Sequence[int],
    temperature: float,
    hints: Sequence[str] | None,
    seed: tuple,
    first: int = 0,
    spare: bool = False,
) -> list[list[Episode]]:
    """`first` is the number of the first group, from which its seeds derive."""
    sizes = list(group_size) if isinstance(group_size, Sequence) else [group_size] * len(tasks)
    hints = [""] * len(tasks) if hints is None else hints
    if not all(isinstance(task, Task) for task in tasks):
        raise UsageError("Each task must be an agent_rl.Task.")
    if not len(tasks) == len(sizes) == len(hints) or min(sizes, default=1) < 1 or not temperature >= 0:
        raise UsageError("Each task needs one hint, a group of 1 or more, and a temperature of 0 or more.")
    jobs = [
        Job(
            task,
            sibling,
            seeds.derive(*seed, first + group, task.id, sibling),
            temperature,
            group,
            hints[group],
        )
        for group, task in enumerate(tasks)
        for sibling in range(sizes[group])
    ]
    episodes = iter(player.play(envs, jobs, spare) if jobs else ())
    return [[next(episodes) for _ in range(size)] for size in sizes]


def tokenize(model: Model, episode: Episode, hint: str = "", **limits: Any) -> Episode:
    """Returns a copy of a recorded episode with the tokens that `model` would have seen and sampled.

    `hint` is put before the prompt. `limits` are `rollout` keys, such as the `max_tokens` at which the
    episode is cut.
    """
    return tokenized(episode, model.chat, checked_limits(limits), hint)
