"""What a method declares, and what the loop asks of it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from agent_rl import plugins, presets
from agent_rl.chat import Chat
from agent_rl.config import METHODS, Config
from agent_rl.episode import Episode
from agent_rl.learning.batch import Batch, Groups
from agent_rl.losses import PerToken, Tokens
from agent_rl.model import Model
from agent_rl.runs.evaluation import Result, evaluation_jobs, summarized

if TYPE_CHECKING:
    from agent_rl.runs.run import Run


class Method:
    """A way to learn. Making one checks its keys and loads nothing. Every host makes the same calls."""

    @dataclasses.dataclass(frozen=True)
    class Keys:
        """The method's own config keys, each with a type and a default. Set them in `method_kwargs`."""

    models: Mapping[str, str] = {}
    """The frozen models that it uses, by role. A `teacher` must have the student's vocabulary."""
    snapshots: Sequence[str] = ()
    """The copies of the student that it keeps. They are taken when its stage begins, and checkpointed."""
    signals: Sequence[str] = ()
    """The names that its batches have in `extra`."""
    hint_tokens = 0
    """The most that a hint adds to a context."""
    has_teacher = False
    """Whether it scores each batch once more."""
    supervised = False
    """Whether it learns from records. It is then its own warm start, and its steps count on from that."""
    ranks: Sequence[str] = ("success", "reward")
    """The figures of `evaluate` that checkpoints are ranked by."""
    run: "Run"
    """It is there from `start` on."""

    def __init__(self, config: Config):
        self.config = config
        self.keys: Any = presets.section(self.Keys, config.method_kwargs, "method_kwargs.")

    def start(self) -> None:
        """Is called once the environments and tasks are there, and before the student loads."""

    def check_prompts(self, chat: Chat) -> None:
        """Refuses tasks that leave the student no room to reply."""
        self.run.envs.check_prompts(chat)

    def collect(self, step: int) -> Sequence[Sequence[Episode]]:
        """The groups of a step, which counts from 1. By default the student plays the next tasks."""
        return self.run.roll_out(self.run.next_tasks(self.config.rollout.tasks), step)

    def label(self, groups: Groups, step: int) -> Batch:
        """Their batch, with advantages and teachers' scores."""
        raise NotImplementedError

    def loss(self, tokens: Tokens) -> PerToken:
        """A value for each token. It is compiled once, so what changes must come as a signal."""
        raise NotImplementedError

    def review(self, batch: Batch, logp: np.ndarray, step: int) -> None:
        """Sees the student's log-probability of each token, just before the update changes the weights."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint stores for it, as JSON values."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes that back, after `start`, when a run resumes."""

    def documents(self, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """JSON files for the run folder, by name, from a state that is being saved."""
        return {}

    def close(self) -> None:
        """Is called however the run ends."""

    def warm_start(self) -> "Method":
        """The method of the stage before this one's, started."""
        return self if self.supervised else self._sft()

    def vocabulary(self) -> tuple[Iterable[str], Sequence[str]]:
        """Texts for the tokenizer of a model from scratch, and words to keep whole."""
        return self._sft().vocabulary()

    def evaluate(self, model: Model, split: str, temperatures: Sequence[float]) -> Result:
        """A row for each temperature, and each episode with its temperature."""
        jobs = evaluation_jobs(self.run.tasks[split], temperatures, self.config)
        with self.run.sampler(model) as sampler:
            return summarized(self.run.envs, jobs, sampler.play(self.run.envs, jobs))

    def baselines(self) -> dict[str, Callable[[str, Sequence[float]], Result]]:
        """Who else is tested before training, by stage."""
        return {}

    def fit(self, model: Model) -> dict[str, Any]:
        """What is fitted on validation tasks, and stored with a checkpoint."""
        return {}

    def _sft(self) -> "Method":
        sft = plugins.load(METHODS["sft"], "method")
        return self.run.start(sft(dataclasses.replace(self.config, method_kwargs={})))
