"""A model behind an endpoint that plays episodes."""

from collections.abc import Sequence

from agent_rl import seeds
from agent_rl.config import RolloutConfig
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, Message, Tool, Turn
from agent_rl.rollout.endpoint import ContextFull, Endpoint, EndpointError
from agent_rl.rollout.policies import Agent, Asked, Job, Policy, PolicyError, PromptTooLong, reply_limit
from agent_rl.rollout.scheduler import Play


class EndpointPolicy(Policy):
    """The server counts its own tokens, so its context stands in for `rollout.max_tokens`."""

    def __init__(self, endpoint: Endpoint, config: RolloutConfig):
        self.endpoint, self.config = endpoint, config

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return _EndpointAgent(self, job, tools)


class _EndpointAgent(Agent):
    def __init__(self, policy: EndpointPolicy, job: Job, tools: Sequence[Tool]):
        self._policy, self._job, self._tools = policy, job, tools
        self._turns = 0

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        config = self._policy.config
        try:
            reply = yield self._policy.endpoint.submit(
                messages,
                max_tokens=reply_limit(asked, config),
                temperature=self._job.temperature,
                cutoffs=self._job.cutoffs,
                seed=seeds.derive(self._job.seed, self._turns),
                tools=asked.tools if asked else self._tools,
                stop=[*config.stop, *(asked.stop if asked else ())],
                must_call=asked.must_call if asked else False,
                template=asked.template if asked else None,
            )
        except ContextFull as error:
            if self._turns:
                return None
            raise PromptTooLong(str(error)) from None
        except EndpointError as error:
            raise PolicyError(str(error)) from None
        self._turns += 1
        return reply.action, Turn(truncated=reply.truncated)
