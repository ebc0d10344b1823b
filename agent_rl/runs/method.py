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
    """The base class of a training method. Override its hooks, and declare its needs as attributes.

    The constructor should check keys and load nothing. Every host calls the same hooks.
    """

    @dataclasses.dataclass(frozen=True)
    class Keys:
        """The method's own config keys, each with a type and a default. Set them in `method_kwargs`."""

    models: Mapping[str, str] = {}
    """The names of the frozen models that it uses, by role. A `teacher` needs the student's vocabulary."""
    snapshots: Sequence[str] = ()
    """Names for copies of the student. They are taken when the method's stage begins, and checkpointed."""
    signals: Sequence[str] = ()
    """The names of the signals that its batches have in `extra`."""
    hint_tokens = 0
    """The most tokens that a hint adds to a context."""
    has_teacher = False
    """Whether a teacher scores each batch, which takes one more forward pass."""
    supervised = False
    """Whether it learns from recorded episodes. It then runs the warm start too, with one step count."""
    ranks: Sequence[str] = ("success", "reward")
    """The measures from `evaluate` that choose the best checkpoint. Later ones break ties."""
    run: "Run"
    """The run's tasks, environments and models. It is available from `start` on."""

    def __init__(self, config: Config):
        self.config = config
        self.keys: Any = presets.section(self.Keys, config.method_kwargs, "method_kwargs.")

    def start(self) -> None:
        """Is called after the environments and tasks have loaded, and before the student loads."""

    def check_prompts(self, chat: Chat) -> None:
        """Refuses tasks that leave the student no room to reply."""
        self.run.envs.check_prompts(chat)

    def collect(self, step: int) -> Sequence[Sequence[Episode]]:
        """Returns the groups of episodes for a step, from 1. By default the student plays the next tasks."""
        return self.run.roll_out(self.run.next_tasks(self.config.rollout.tasks), step)

    def label(self, groups: Groups, step: int) -> Batch:
        """Returns the batch for these groups, with advantages and any teacher's scores."""
        raise NotImplementedError

    def loss(self, tokens: Tokens) -> PerToken:
        """Returns a loss for each token. It is compiled once, so pass values that change as signals."""
        raise NotImplementedError

    def review(self, batch: Batch, logp: np.ndarray, step: int) -> None:
        """Receives the student's log-probability of each token, just before the weights change."""

    def state(self) -> dict[str, Any]:
        """Returns the method's own state as JSON values, for a checkpoint to store."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Receives what `state` returned. It is called after `start` when a run resumes."""

    def documents(self, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Returns JSON files to write into the run folder, by name, whenever a checkpoint saves `state`."""
        return {}

    def close(self) -> None:
        """Is called when the run ends, also after an error."""

    def warm_start(self) -> "Method":
        """Returns the method that runs the warm start. Its `start` must have been called."""
        return self if self.supervised else self._sft()

    def vocabulary(self) -> tuple[Iterable[str], Sequence[str]]:
        """Returns texts to train the tokenizer of a model from scratch on, and words to keep whole."""
        return self._sft().vocabulary()

    def evaluate(self, model: Model, split: str, temperatures: Sequence[float]) -> Result:
        """Plays a split. Returns a row of measures for each temperature, and (temperature, episode) pairs."""
        jobs = evaluation_jobs(self.run.tasks[split], temperatures, self.config)
        with self.run.sampler(model) as sampler:
            return summarized(self.run.envs, jobs, sampler.play(self.run.envs, jobs))

    def baselines(self) -> dict[str, Callable[[str, Sequence[float]], Result]]:
        """Returns functions that test other players before training, each under the name of its stage."""
        return {}

    def fit(self, model: Model) -> dict[str, Any]:
        """Fits values on the validation tasks, and returns them for a checkpoint to store."""
        return {}

    def _sft(self) -> "Method":
        sft = plugins.load(METHODS["sft"], "method")
        return self.run.start(sft(dataclasses.replace(self.config, method_kwargs={})))
