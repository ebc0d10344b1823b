"""Who plays outside training: a local model, the environment's expert, or an endpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.sharding import Mesh

from agent_rl import hosts, runtime
from agent_rl.chat import Chat
from agent_rl.config import SCRATCH, Config
from agent_rl.data import datasets, storage
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.model import Model, make_mesh
from agent_rl.rollout.endpoint import Endpoint
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.outages import commonest_failure
from agent_rl.rollout.policies import ExpertPolicy, Job, Policy
from agent_rl.rollout.remote import EndpointPolicy
from agent_rl.rollout.sampler import Sampler
from agent_rl.runs import models
from agent_rl.runs.display import Display
from agent_rl.runs.evaluation import Result, evaluation_jobs, summarized
from agent_rl.runs.store import folder
from agent_rl.runs.store.checkpoints import Checkpoints
from agent_rl.runs.tasks import open_environments


class Inference:
    """`policy` is `model`, `expert` or `endpoint`. Nothing is loaded before `envs` and `playing`."""

    def __init__(self, policy: str, config: Config, step: str = "best"):
        runtime.start()
        self.policy, self.config = policy, config
        self.display = Display(stderr=True)  # A script may read the results.
        path = storage.absolute(config.model.name)
        self.run = path if policy == "model" and folder.is_run(path) else None
        self._mark = Checkpoints(path).choose(step) if self.run else None
        if step != "best" and not self.run:
            raise UsageError("--step chooses among a run's checkpoints. Name a run folder in --model.")
        if policy == "model" and config.model.name == SCRATCH:
            raise UsageError("A model from scratch has no weights before it trains. Name a run in --model.")
        # Nothing trains, so all devices sample. An endpoint has no batches that could depend on timing.
        lockstep = config.rollout.lockstep and policy != "endpoint"
        rollout = dataclasses.replace(config.rollout, devices=0, lockstep=lockstep)
        self.config = dataclasses.replace(config, rollout=rollout)

    @property
    def name(self) -> str:
        if self._mark:
            return f"{self.run} at step {self._mark.step} of {self._mark.stage}"
        names = {"model": self.config.model.name, "endpoint": f"{self.config.endpoint.model} (endpoint)"}
        return names.get(self.policy, "the expert")

    @contextlib.contextmanager
    def envs(self, *splits: str) -> Iterator[Environments]:
        with hosts.together(), open_environments(self.config, splits=splits) as envs:
            envs.rewards.configure(self.config)
            yield envs

    def evaluate(self, split: str, ready: Callable[[], None]) -> Result:
        """Plays a split at each of `eval.temperatures`. `ready` is called once all is loaded."""
        with (
            self.envs(split) as envs,
            self.playing(envs) as play,
            self.display.playing(split, envs),
        ):
            ready()
            jobs = evaluation_jobs(envs.tasks[split], self.config.eval.temperatures, self.config)
            return summarized(envs, jobs, play(jobs))

    @contextlib.contextmanager
    def playing(self, envs: Environments) -> Iterator[Callable[[Sequence[Job]], list[Episode]]]:
        """A function that plays jobs in `envs`."""
        if self.policy == "model":
            envs.check_prompts(chat := self.chat(self.config.model.thinking))
            sampler = Sampler(dataclasses.replace(self.model(), own_chat=chat), **self.config.rollout.limits)
            yield functools.partial(sampler.play, envs)
            return
        with contextlib.ExitStack() as stack:
            policy: Policy = ExpertPolicy()
            if self.policy == "endpoint":
                endpoint = stack.enter_context(contextlib.closing(Endpoint(self.config.endpoint)))
                endpoint.check()
                policy = EndpointPolicy(endpoint, self.config.rollout)
            elif not envs.has_expert():
                env = self.config.env.harness or self.config.env.name
                raise UsageError(f"{env} has no expert() method. Choose another --policy.")
            yield functools.partial(envs.play, policy=policy)

    def write(self, out: str, episodes: Callable[[], Iterable[Episode]], played: int) -> str:
        """Writes what `collect` keeps, and says what that was."""
        datasets.write(out, episodes)
        return f"Kept {sum(1 for _ in episodes())} of {played} episodes in {out}."

    def mesh(self) -> Mesh:
        return make_mesh(**dataclasses.asdict(self.config.mesh))

    def chat(self, thinking: bool | None) -> Chat:
        """Also refuses a model that does not fit the config."""
        name = self.config.model.name
        chat = Chat.load(described := models.description(name), thinking, self.config.model.tool_syntax)
        models.check_fit(name, described, self.config, self.mesh())
        return chat

    def model(self) -> Model:
        step = self._mark.step if self._mark else "best"
        dtype = models.acting_dtype(self.config, self.mesh())
        return models.load_model(self.config.model.name, dtype, step=step, mesh=self.mesh())


def warnings(episodes: Sequence[Episode], config: Config) -> Iterator[str]:
    """What would make a reader misjudge these episodes."""
    if failed := sum(episode.failed for episode in episodes):
        yield f"{failed} of {len(episodes)} episodes failed and are left out. {commonest_failure(episodes)}"
    turns = [turn for episode in episodes for turn in episode.turns]
    if cut := sum(turn.truncated for turn in turns):
        limit = config.rollout.max_reply_tokens
        yield f"{cut} of {len(turns)} replies were cut short. rollout.max_reply_tokens is {limit}."
