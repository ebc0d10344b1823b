"""All that a chooser plays with: the environments, their answer key, the executor and the teacher."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence

from jax.sharding import Mesh

from agent_rl import stopping
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Decision, Episode
from agent_rl.errors import UsageError
from agent_rl.methods.decisions import chooser_policy, teachers
from agent_rl.methods.decisions.answer_key import AnswerKey
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.chooser_policy import Cast, ChooserPolicy
from agent_rl.methods.decisions.knockout import Score
from agent_rl.methods.decisions.menu import Menu
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.methods.decisions.scripted import ScriptedExecutor
from agent_rl.model import Model
from agent_rl.rollout.endpoint import Endpoint
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Job, ModelPolicy, Policy, too_long
from agent_rl.rollout.remote import EndpointPolicy
from agent_rl.rollout.sampler import make_engine
from agent_rl.runs import models

EXECUTOR, OPTION_TEACHER = "executor", "option teacher"
_RECORDS = (".jsonl", ".json", ".gz")


def local_models(config: Config) -> dict[str, str]:
    """The executor and the teacher, where they are models to load. It also checks the config."""
    refusals = {
        "A decision method has a harness of its own. Use env.name, and load_chooser in your agent.": (
            config.env.harness is not None
        ),
        "The gate needs validation tasks. Raise eval.max_validation_tasks, or set decision.threshold.": (
            not config.eval.max_validation_tasks and config.decision.threshold is None
        ),
        "A decision model draws from all of its options. Unset eval.top_k, eval.top_p and eval.min_p.": (
            (config.eval.top_k, config.eval.top_p, config.eval.min_p) != (0, 1, 0)
        ),
        "A decision method reads decisions from decision.data, and no episodes from sft.data.": (
            config.sft.data is not None
        ),
    }
    if message := next(filter(refusals.get, refusals), None):
        raise UsageError(message)
    try:
        re.compile(config.decision.spans or "")
    except re.error as error:
        raise UsageError(f"decision.spans is no regular expression: {error}.") from None
    names = {EXECUTOR: config.decision.executor, OPTION_TEACHER: config.decision.teacher}
    kinds = {role: n for role, n in names.items() if n and n != "scripted" and not n.endswith(_RECORDS)}
    return {role: name for role, name in kinds.items() if not _is_endpoint(name)}


def _is_endpoint(name: str) -> bool:
    return name.partition(":")[0] == "endpoint"


@dataclasses.dataclass(frozen=True)
class Choosing:
    """Plays a run's rollouts with a chooser."""

    rollout: "DecisionRollout"
    cast: Cast

    def play(self, envs: Environments, jobs: Sequence[Job], spare: bool = False) -> list[Episode]:
        return self.rollout.play(jobs, self.cast, spare)


class DecisionRollout:
    """`load` gives one of `local_models` by its role. What must be closed afterwards goes on `stack`."""

    def __init__(
        self,
        config: Config,
        envs: Environments,
        mesh: Mesh,
        load: Callable[[str], Model],
        stack: contextlib.ExitStack,
    ):
        self.config, self.envs, self._load, self._stack = config, envs, load, stack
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
            self._local = load(EXECUTOR), chat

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
        spare: bool = False,
        flawless: bool = False,
    ) -> list[Episode]:
        """Episodes with their costs and rewards. If `flawless`, an answer key stands in for the executor."""
        config = self.config

        @contextlib.contextmanager
        def policy() -> Iterator[Policy]:
            with self._executing(flawless) as executor:
                yield ChooserPolicy(executor, self.key, config.decision, cast)

        episodes = self.envs.play(jobs, policy, spare)
        for episode in episodes:
            if not (
                config.env.reward or episode.failed or (episode.capped and config.rollout.capped == "zero")
            ):
                episode.reward = chooser_policy.reward(episode, config.decision)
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
        return teachers.model_teacher(self._load(OPTION_TEACHER), name, self.config.optimizer.pack_tokens)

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
            with make_engine(model, chat.stop_ids, self.config.rollout).using(model.variables) as sampler:
                yield ModelPolicy(chat, sampler, self.config.rollout)
