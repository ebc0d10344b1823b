"""An executor that needs no model: the environment's own answers, with a set share of errors."""

from collections.abc import Sequence

from agent_rl import seeds
from agent_rl.config import DecisionConfig
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, Message, Tool, Turn
from agent_rl.methods.decisions.answer_key import DONE, AnswerKey
from agent_rl.methods.decisions.menu import Menu
from agent_rl.methods.decisions.mistakes import strayed, wrong_options
from agent_rl.rollout.policies import Agent, Asked, Job, Policy, expert_action
from agent_rl.rollout.scheduler import Play


class ScriptedExecutor(Policy):
    """An error is a random wrong option at a random one of the action's questions.

    Whether it errs depends on the episode's seed and the state, not on who led there.
    """

    def __init__(self, key: AnswerKey, config: DecisionConfig, error_rate: float):
        self.key, self.config, self.error_rate = key, config, error_rate

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return _ScriptedAgent(self, job, tools, session)


class _ScriptedAgent(Agent):
    def __init__(self, policy: ScriptedExecutor, job: Job, tools: Sequence[Tool], session: Session):
        self._policy, self._job, self._tools, self._session = policy, job, tools, session

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        key, menu = self._policy.key, Menu(messages, self._tools, self._policy.config)
        if key.has_expert:  # It writes free text too.
            action = yield from expert_action(self._session)
        else:
            action = (yield from key.action(self._session, menu, self._job.task)) or Action(DONE)
        random = seeds.generator(self._job.seed, "executor", menu.state)
        if random.random() < self._policy.error_rate:
            choices = [(q, wrong) for q in menu.path(action) if (wrong := wrong_options(q, action))]
            if choices:
                question, wrong = choices[random.integers(len(choices))]
                action = strayed(menu, action, question, wrong[random.integers(len(wrong))], random)
        return action, Turn()
