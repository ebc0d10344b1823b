"""The likelihood of recorded actions: those of a file, or the environment's expert."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterable, Sequence

from agent_rl import Batch, End, Episode, Method, UsageError, make_batch, seeds
from agent_rl.chat import compact_texts
from agent_rl.config import Config
from agent_rl.data.skills import Skill
from agent_rl.losses import LossWeights, Mixture
from agent_rl.methods import terms
from agent_rl.methods.routes.practice import route_practice
from agent_rl.methods.sft.recorded import Tally, has_targets, lost_thoughts, read_recorded
from agent_rl.methods.skill_sd import builtin
from agent_rl.text import printable

_BATCHES_TRIED = 16
_ERROR_FREE_ROUNDS = 8
_VOCABULARY_TASKS = 128
_log = logging.getLogger(__name__)


class Sft(Method):
    """It has no state, since the step says where in the data a run is."""

    supervised = True

    def __init__(self, config: Config):
        super().__init__(config)
        self.hint_tokens = config.teacher.max_hint_tokens * bool(
            config.sft.skill_share or config.sft.route_share
        )
        self.ignored = (*terms.ON_POLICY, *terms.TEACHING, *terms.SKILLS, "routes.", "decision.")
        self._warned: set[str] = set()

    @property
    def loss(self) -> Mixture:
        return terms.mixture(self.config, LossWeights(likelihood=1.0))

    def start(self) -> None:
        is_used = self.run.method is self or self.config.warm_start.steps
        self.use(read_recorded(self.config, self.run.envs) if is_used else [])
        self.has_data = bool(self._records) or (is_used and self.run.envs.has_expert())
        if self._records:
            self.run.depend_on(json.dumps([episode.messages, episode.tools]) for episode in self._records)

    def use(self, records: list[Episode]) -> None:
        """Without records, the expert plays the training tasks."""
        self._records, self._tasks = records, self.run.order(self.run.tasks["train"], "supervised")
        self._recorded = self.run.order(records, "supervised") if records else None

    def collect(self, step: int) -> list[list[Episode]]:
        """A step's episodes. If none of them fits the token cap, a later step's stand in."""
        for ahead in range(_BATCHES_TRIED):
            whole = self.episodes(step + ahead)
            episodes = self.with_tokens(whole, step + ahead)
            self._warn(whole, episodes)
            if counted := sum(map(has_targets, episodes)):
                break
        else:
            if errors := [episode.error for episode in episodes if episode.failed]:
                raise UsageError(f"No recorded episode of step {step} can be taught. {errors[0]}")
            if any(episode.turns for episode in episodes) and not self._recorded:
                raise UsageError(f"Every reply of the expert in step {step} is masked. See agent-rl preview.")
            raise UsageError(
                f"No recorded episode of step {step} has a reply within rollout.max_tokens="
                f"{self.config.rollout.max_tokens}. Raise that."
            )
        cut = sum(len(a.turns) < len(b.turns) and not a.failed for a, b in zip(episodes, whole, strict=True))
        self.run.log(episodes=counted, failed=sum(e.failed for e in episodes), cut_episodes=cut)
        return [episodes]

    def label(self, groups: Sequence[Sequence[Episode]], step: int) -> Batch:
        if share := self.config.sft.route_share:
            practice = route_practice(
                [episode for group in groups for episode in group],
                share,
                seeds.generator(self.config.seed, "routes", step),
                lambda ids, text: self.run.chat.noted(ids, self.run.fitted(text)),
            )
            groups = [*groups, *([episode] for episode in practice)]
        return make_batch(groups, keep=has_targets)

    def vocabulary(self) -> tuple[Iterable[str], Sequence[str]]:
        """Training tasks only. Bytes cover whatever these do not show."""
        tasks, episodes, texts = self.run.tasks["train"], self._records[:_VOCABULARY_TASKS], []
        tasks = tasks[:: -(-len(tasks) // _VOCABULARY_TASKS)]
        if self.run.envs.has_expert():
            episodes += self.run.demonstrate(tasks)
        else:
            for _, start in self.run.envs.openings(tasks[: _VOCABULARY_TASKS // 8]):
                texts += compact_texts(start.messages, start.tools)
        for episode in episodes:
            texts += compact_texts(episode.messages, episode.tools)
            texts.append(Skill.from_fields("", builtin.write(episode)).text)
        return texts, ()

    def episodes(self, step: int) -> list[Episode]:
        """A step's episodes as they were recorded."""
        if self._recorded:
            return [self._recorded[position] for position in self._positions(step - 1)]
        return self._error_free(step) if self.config.sft.error_free else self._demonstrations(step - 1)

    def with_tokens(self, whole: Sequence[Episode], step: int) -> list[Episode]:
        """An episode that the model's template refuses has failed."""
        config, episodes = self.config, []
        draws = seeds.generator(config.seed, "skill share", step).random(len(whole))
        for episode, draw in zip(whole, draws, strict=True):
            skill = self._skill(episode) if draw < config.sft.skill_share else ""
            try:
                episodes.append(self.run.tokenize(episode, skill))
            except UsageError as error:
                episodes.append(
                    dataclasses.replace(episode, turns=[], end=End.POLICY_ERROR, error=str(error))
                )
        return episodes

    def _warn(self, whole: Sequence[Episode], episodes: Sequence[Episode]) -> None:
        """A file's masked replies were counted when it was read, and the expert's are counted here."""
        tally = Tally()
        for before, episode in zip(whole, episodes, strict=True):
            if episode.failed and not before.failed and self._first_time("refused"):
                _log.warning("Skipped the episode %r. %s", episode.task.id, printable(str(episode.error)))
            if lost_thoughts(episode, self.run.chat) and self._first_time("thoughts"):
                cause = "the chat template has no place for it, or thinking is off"
                _log.warning("The reasoning in %r is not taught: %s.", episode.task.id, cause)
            if not self._recorded:
                tally.admits(before, error_free=False)
        if tally.masked and self._first_time("masked"):
            tally.warn_of_masks()

    def _first_time(self, kind: str) -> bool:
        new = kind not in self._warned
        self._warned.add(kind)
        return new

    def _positions(self, batch: int) -> range:
        return range(batch * self.config.sft.batch_size, (batch + 1) * self.config.sft.batch_size)

    def _demonstrations(self, batch: int) -> list[Episode]:
        return self.run.demonstrate([self._tasks[position] for position in self._positions(batch)])

    def _error_free(self, step: int) -> list[Episode]:
        """Each step has its own stretch of tasks, and plays as much of it as fills a batch."""
        batches = range((step - 1) * _ERROR_FREE_ROUNDS, step * _ERROR_FREE_ROUNDS)
        played = (episode for batch in batches for episode in self._demonstrations(batch))
        found = list(itertools.islice(filter(builtin.is_error_free, played), self.config.sft.batch_size))
        if not found:
            raise UsageError(f"The expert met an error in every task of step {step}. Unset sft.error_free.")
        return found

    def _skill(self, episode: Episode) -> str:
        fields = builtin.write(episode, arguments=self.config.skills.per == "task")
        return self.run.fitted(Skill.from_fields("", fields).text)
