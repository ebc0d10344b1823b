"""Puts a decision method's parts together for the loop."""

import contextlib
from collections.abc import Callable

from jax.sharding import Mesh

from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.methods.decisions.evaluation import ChooserEvaluator, Examination
from agent_rl.methods.decisions.rig import DecisionRollout
from agent_rl.methods.decisions.sources import PlayedDecisions, RecordedDecisions
from agent_rl.methods.decisions.visits import Store, Visits
from agent_rl.rollout.environments import Environments
from agent_rl.runs.evaluation import Evaluator
from agent_rl.runs.learner import Learner
from agent_rl.runs.store.folder import RunFolder


class Choosing:
    """Making it checks all that needs no student: the executor, the teacher and the user's files."""

    def __init__(
        self,
        config: Config,
        envs: Environments,
        mesh: Mesh,
        folder: RunFolder,
        say: Callable[[str], None],
        stack: contextlib.ExitStack,
    ):
        self._rig, store = DecisionRollout(config, envs, mesh, stack), Store(folder)
        self._rig.check_teacher()
        self._examination = Examination(self._rig, store)
        self.visits = Visits(self._rig, store, say)

    def check_prompts(self, chat: Chat) -> None:
        self._rig.prompts(chat)

    def parts(
        self, chat: Chat, learner: Learner
    ) -> tuple[RecordedDecisions, RecordedDecisions | PlayedDecisions, Evaluator]:
        """The sources of the warm start and of the method, and the evaluator."""
        config, prompts = self._rig.config, self._rig.prompts(chat)
        source = (
            RecordedDecisions(config, self.visits, prompts, learner, skipped=config.warm_start.steps)
            if config.is_supervised
            else PlayedDecisions(self._rig, chat, prompts, learner)
        )
        warm_start = RecordedDecisions(config, self.visits, prompts, learner)
        return warm_start, source, ChooserEvaluator(config, self._examination, prompts)
