"""What a method is given of its run."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import optax
from jax.sharding import Mesh

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Episode, Task
from agent_rl.errors import UsageError, unknown
from agent_rl.learning import overlap, speed
from agent_rl.learning.batch import Batch
from agent_rl.learning.contexts import score, teach
from agent_rl.learning.state import trainable, with_weights
from agent_rl.model import Model
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.rollout.recorded import tokenized
from agent_rl.rollout.sampler import Plays, Sampler, play_groups
from agent_rl.runs import models
from agent_rl.runs.display import Display
from agent_rl.runs.method import Method
from agent_rl.runs.store.folder import RunFolder
from agent_rl.runs.student import Student
from agent_rl.runs.tasks import Stream

T = TypeVar("T")
_ROW_MULTIPLE = 128
"""Keeps the full row one that a TPU's attention kernel takes."""


def hinted_pack_tokens(config: Config, hint_tokens: int) -> int:
    """A teacher's micro-batch has room for a hint, so that what fits one of the student's fits it too."""
    return config.optimizer.pack_tokens + -(-hint_tokens // _ROW_MULTIPLE) * _ROW_MULTIPLE


class Run:
    """The tasks, environments and models of a run, which a method has as `self.run`.

    `student` and `chat` are available only after the method's `start` has returned.
    """

    folder: RunFolder
    mesh: Mesh
    chat: Chat
    weights: Student

    def __init__(self, method: Method, envs: Environments, display: Display, stack: contextlib.ExitStack):
        self.config, self.envs, self.tasks = method.config, envs, envs.tasks
        self.method, self.display, self.stack = method, display, stack
        self.row: dict[str, Any] = {}
        self._later_row: dict[str, Any] | None = None
        self.data_digest: str | None = None
        self.counts = {"tasks": 0, "groups": 0}
        """How many have been drawn and played."""
        self._stream = self.order(envs.tasks["train"], "tasks")
        self._models: dict[str, Model] = {}
        self._samplers: dict[tuple, Sampler] = {}

    def start(self, method: Method) -> Method:
        method.run = self
        self.stack.callback(method.close)
        method.start()
        return method

    @property
    def student(self) -> Model:
        """The student's current weights. The next update reuses their memory."""
        if not hasattr(self, "weights"):
            raise UsageError("The student loads after a method's start(). Use it from collect() on.")
        return self.weights.state.model

    def model(self, name: str) -> Model:
        """Returns a model that the method declared in `models` or `snapshots`."""
        if name in self.method.snapshots:
            return self.student and self.weights.snapshots[name]
        if name not in self.method.models:
            raise unknown("declared model or snapshot", name, [*self.method.models, *self.method.snapshots])
        if name not in self._models:
            chat = self.student.chat if name == "teacher" else None
            model = models.load_model(self.method.models[name], self.config.model.dtype, mesh=self.mesh)
            self._models[name] = dataclasses.replace(model, own_chat=chat)
        return self._models[name]

    def snapshot(self, name: str, keep: float = 0.0) -> None:
        """Copies the student into the snapshot `name`, at most once a step.

        With `keep`, the snapshot becomes `keep` times its old weights plus `1 - keep` times the student's.
        """
        if name not in self.method.snapshots:
            raise unknown("declared snapshot", name, self.method.snapshots)
        if (old := self.weights.snapshots[name]).version == self.student.version:
            return
        if keep:
            own = {part: old.variables[part] for part in self.student.changing}
            moved = optax.incremental_update(trainable(self.student), own, 1 - keep)
            self.weights.snapshots[name] = with_weights(old, moved, version=self.student.version)  # type: ignore
            return
        del old, self.weights.snapshots[name]  # The old copy and the new one need not fit together.
        self.weights.snapshots[name] = self.weights.state.snapshot()

    def order(self, items: Sequence[T], name: str) -> Stream[T]:
        """Returns the items in endless passes, indexed from 0. The seed and `name` shuffle each pass."""
        return Stream(items, seeds.derive(self.config.seed, name), self.config.env.shuffle)

    def next_tasks(self, count: int) -> list[Task]:
        """Returns the next `count` training tasks. Checkpoints store the position."""
        self.counts["tasks"] += count
        return [self._stream[at] for at in range(self.counts["tasks"] - count, self.counts["tasks"])]

    def roll_out(
        self,
        tasks: Sequence[Task],
        step: int,
        *,
        group_size: int | Sequence[int] | None = None,
        hints: Sequence[str] | None = None,
        player: Model | Plays | None = None,
    ) -> list[list[Episode]]:
        """As `agent_rl.roll_out`, with the config's settings. By default the student plays."""
        rollout, first, player = self.config.rollout, self.counts["groups"], player or self.student
        self.counts["groups"] += len(tasks)
        size = rollout.group_size if group_size is None else group_size
        seed, hinted = (self.config.seed, "rollout", step), any(hints or ())
        with (
            self.sampler(player, hinted) if isinstance(player, Model) else contextlib.nullcontext(player) as p
        ):
            return play_groups(p, self.envs, tasks, size, rollout.temperature, hints, seed, first, spare=True)

    @contextlib.contextmanager
    def sampler(self, model: Model, hinted: bool = False) -> Iterator[Sampler]:
        """Yields the run's sampler with this model's weights, which it shares and releases on exit."""
        overlap.pause()
        model, key = dataclasses.replace(model, changing=()), (model.architecture, model.folder, hinted)
        if key in self._samplers:
            self._samplers[key].set_weights(model)
        else:
            room, learns = self.method.hint_tokens * hinted, self.config.skills.in_student_prompt
            self._samplers[key] = Sampler(
                model, hint_tokens=room, train_on_hints=learns, **self.config.rollout.limits
            )
        try:
            yield self._samplers[key]
        finally:
            self._samplers[key].release()

    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        """Returns the expert's episodes. They have no tokens yet, and only the environment's own rewards."""
        jobs = [Job(task, group=number) for number, task in enumerate(tasks)]
        return self.envs.play(jobs, ExpertPolicy(), graded=False)

    def tokenize(self, episode: Episode, hint: str = "") -> Episode:
        """As `agent_rl.tokenize`, for the student."""
        return tokenized(episode, self.chat, self.config.rollout, hint)

    def fitted(self, hint: str) -> str:
        """Returns the hint cut to `teacher.max_hint_tokens`, so that it takes no room from the episode."""
        return self.chat.fitted(hint, self.config.teacher.max_hint_tokens)

    def score(self, model: Model, batch: Batch, **options: Any) -> np.ndarray:
        """As `agent_rl.score`, in the config's micro-batches."""
        return score(model, batch, pack_tokens=self._pack_tokens(options), **options)

    def teach(self, model: Model, batch: Batch, divergence: str = "forward_kl", **options: Any) -> Batch:
        """As `agent_rl.teach`, in the config's micro-batches."""
        return teach(model, batch, divergence, pack_tokens=self._pack_tokens(options), **options)

    def _pack_tokens(self, options: dict[str, Any]) -> int:
        return hinted_pack_tokens(
            self.config, self.method.hint_tokens * bool({"hint", "context"} & {*options})
        )

    def log(self, **metrics: Any) -> None:
        """Adds numbers to this step's row of `metrics.jsonl`."""
        row = self.row if self._later_row is None or overlap.is_beside() else self._later_row
        row |= {k: v.item() if isinstance(v, np.generic) else v for k, v in metrics.items()}

    @contextlib.contextmanager
    def logging_ahead(self) -> Iterator[dict[str, Any]]:
        """What is logged while a later step is collected belongs in that step's row."""
        self._later_row = {}
        try:
            yield self._later_row
        finally:
            self._later_row = None

    def warn(self, text: str) -> None:
        """Prints a warning, but only the first time that this text is given."""
        self.display.warn(text, text)

    def timing(self, part: str) -> contextlib.AbstractContextManager:
        return speed.meter.timing(part)

    def depend_on(self, lines: Iterable[str]) -> None:
        """Call it in `start` with data that the results depend on. The run will not resume on other data."""
        digest = hashlib.sha256((self.data_digest or "").encode())
        for line in lines:
            digest.update(line.encode(errors="surrogatepass"))
        self.data_digest = digest.hexdigest()[:16]
