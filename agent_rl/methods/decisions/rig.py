"""All that a chooser plays with: the environments, their answer key, the executor and the teacher."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from agent_rl import stopping
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Decision, Episode
from agent_rl.errors import UsageError
from agent_rl.learning.speed import Meter
from agent_rl.methods.decisions import harness, teachers
from agent_rl.methods.decisions.answer_key import AnswerKey
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.chooser import load_chooser
from agent_rl.methods.decisions.harness import Cast, ChooserPolicy
from agent_rl.methods.decisions.knockout import Score
from agent_rl.methods.decisions.menu import Menu
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.methods.decisions.scripted import ScriptedExecutor
from agent_rl.model import Model
from agent_rl.rollout.endpoint import Endpoint
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Job, ModelPolicy, Policy, too_long
from agent_rl.rollout.remote import EndpointPolicy
from agent_rl.rollout.scheduler import Clock
from agent_rl.runs import actor, models

_RECORDS = (".jsonl", ".json", ".gz")


def local_models(config: Config) -> list[str]:
    """The executor and the teacher, where they are models to load."""
    names = (config.decision.executor, config.decision.teacher)
    return [n for n in names if n and n != "scripted" and not _is_endpoint(n) and not n.endswith(_RECORDS)]


def _is_endpoint(name: str) -> bool:
    return name.partition(":")[0] == "endpoint"


class DecisionRollout:
    """What must be closed afterwards goes on `stack`."""

    def __init__(self, config: Config, envs: Environments, mesh: Mesh, stack: contextlib.ExitStack):
        self.config, self.envs, self._mesh, self._stack = config, envs, mesh, stack
        self._openings = envs.largest_openings()
        if any(not start.tools for _, start in self._openings):
            raise UsageError(f"{config.method} chooses among tools, and {config.env.name} offers none.")
        self.key = AnswerKey.of(envs.runner)
        self._executor: Policy | None = None
        self._local: tuple[Model, Chat] | None = None
        if (name := config.decision.executor) == "scripted":
            if not self.key:
                raise UsageError(
                    f"The scripted executor needs gold() or expert(), and {config.env.name} has neither. "
                    "Name a model or an endpoint in decision.executor, which then labels the states too."
                )
            self._executor = ScriptedExecutor(self.key, config.decision, config.decision.error_rate)
        elif _is_endpoint(name):
            self._executor = EndpointPolicy(self._endpoint(name), config.rollout)
        else:
            described = models.description(name)
            models.check_fit(name, described, config, mesh)
            envs.check_prompts(chat := Chat.load(described, config.model.thinking, config.model.tool_syntax))
            self._local = models.load_model(name, models.compute_dtype(config), mesh=mesh), chat

    def prompts(self, chat: Chat) -> Prompts:
        """The chooser's prompts. Refuses a model without letters, and a first question past the token cap."""
        rollout = self.config.rollout
        prompts, unbounded = (
            Prompts(chat, self.config.model.name, cap) for cap in (rollout.max_tokens, 2**62)
        )
        for task, start in self._openings:
            menu = Menu(start.messages, start.tools, self.config.decision)
            first = Decision(menu.state, menu.tools().text, [*menu.tools().values][: len(prompts.letters)])
            if prompts.ids(first) is None:
                raise UsageError(f"In task {task.id!r} {too_long(len(unbounded.ids(first) or ()), rollout)}.")
        return prompts

    def play(
        self,
        jobs: Sequence[Job],
        cast: Cast,
        meter: Meter | None = None,
        spare: bool = False,
        flawless: bool = False,
    ) -> list[Episode]:
        """Episodes with their costs and rewards. If `flawless`, an answer key stands in for the executor."""
        config, clock = self.config, Clock()

        @contextlib.contextmanager
        def policy() -> Iterator[Policy]:
            with self._executing(flawless) as executor:
                yield ChooserPolicy(executor, self.key, config.decision, cast)

        episodes = self.envs.play(jobs, policy, clock, spare)
        for episode in episodes:
            if not (
                config.env.reward or episode.failed or (episode.capped and config.rollout.capped == "zero")
            ):
                episode.reward = harness.reward(episode, config.decision)
        if meter:
            meter.seconds["sampling"] += clock.sampling
            meter.seconds["environments"] += clock.environments
        return episodes

    def check_teacher(self) -> None:
        """One that cannot be loaded, or gives no probabilities, shows before anything is played."""
        self.teach([Decision("", "Which is a number?", ["one", "red"])])

    def teach(self, decisions: Sequence[Decision]) -> None:
        """Gives the teacher's probabilities to the decisions that have none."""
        if self._teacher and (untaught := [decision for decision in decisions if not decision.teacher]):
            with stopping.interruptible():
                answers = self._teacher(untaught)
            for decision, logits in zip(untaught, answers, strict=True):
                decision.teacher = None if logits is None else Calibration().probabilities(logits).tolist()

    @functools.cached_property
    def _teacher(self) -> Score | None:
        if not (name := self.config.decision.teacher):
            return None
        if _is_endpoint(name):
            return teachers.endpoint_teacher(self._endpoint(name))
        if name.endswith(_RECORDS):
            return teachers.file_teacher(name)
        chooser = load_chooser(name, models.compute_dtype(self.config), mesh=self._mesh)
        temperature = chooser.calibration.temperature
        return lambda decisions: [x if x is None else x / temperature for x in chooser.score(decisions)]

    def _endpoint(self, name: str) -> Endpoint:
        config = self.config.endpoint
        config = dataclasses.replace(config, model=name.partition(":")[2] or config.model)
        endpoint = self._stack.enter_context(contextlib.closing(Endpoint(config)))
        endpoint.check()
        return endpoint

    @contextlib.contextmanager
    def _executing(self, flawless: bool) -> Iterator[Policy]:
        if flawless and self.key:
            yield ScriptedExecutor(self.key, self.config.decision, 0.0)
        elif self._executor:
            yield self._executor
        elif self._local:
            model, chat = self._local
            with actor.make_sampler(model, chat, self.config).using(model.variables) as sampler:
                yield ModelPolicy(chat, sampler, self.config.rollout)
