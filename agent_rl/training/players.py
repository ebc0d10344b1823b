"""Who plays outside training: a local model, the environment's expert, or an endpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from agent_rl import hosts, runtime
from agent_rl.chat import Chat
from agent_rl.config import SCRATCH, Config
from agent_rl.endpoint import Endpoint, EndpointError
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.model import Model, make_mesh
from agent_rl.rollout.arena import commonest_failure
from agent_rl.rollout.policies import ExpertPolicy, Job, Policy
from agent_rl.rollout.remote import EndpointPolicy
from agent_rl.training import actor, folder, models, storage
from agent_rl.training.checkpoints import Checkpoints
from agent_rl.training.setup import check_fit
from agent_rl.training.world import World


class Player:
    """`policy` is `model`, `expert` or `endpoint`. Nothing is loaded before `world` and `playing`."""

    def __init__(self, policy: str, config: Config, step: str = "best"):
        runtime.start()
        self.policy, self.config = policy, config
        path = storage.absolute(config.model.name)
        self.run = path if policy == "model" and folder.is_run(path) else None
        self._mark = Checkpoints(path).choose(step) if self.run else None
        if step != "best" and not self.run:
            raise UsageError("--step chooses among a run's checkpoints. Name a run folder in --model.")
        if policy == "model" and config.model.name == SCRATCH:
            raise UsageError("A model from scratch has no weights before it trains. Name a run in --model.")
        if policy == "endpoint":  # No batch depends on timing here, so no episode need wait for another.
            self.config = dataclasses.replace(
                config, rollout=dataclasses.replace(config.rollout, lockstep=False)
            )

    @property
    def name(self) -> str:
        if self._mark:
            return f"{self.run} at step {self._mark.step} of {self._mark.stage}"
        names = {"model": self.config.model.name, "endpoint": f"{self.config.endpoint.model} (endpoint)"}
        return names.get(self.policy, "the expert")

    @contextlib.contextmanager
    def world(self, split: str) -> Iterator[World]:
        with hosts.together(), contextlib.closing(World(self.config, splits=[split])) as world:
            yield world

    @contextlib.contextmanager
    def playing(self, world: World) -> Iterator[Callable[[Sequence[Job]], list[Episode]]]:
        """A function that plays jobs in `world`."""
        if self.policy == "model":
            model, chat = self._load(world)
            yield lambda jobs: actor.play(world.arena, jobs, model, chat, self.config)
            return
        with contextlib.ExitStack() as stack:
            policy: Policy = ExpertPolicy()
            if self.policy == "endpoint":
                endpoint = stack.enter_context(contextlib.closing(Endpoint(self.config.endpoint)))
                _check_answers(endpoint)
                policy = EndpointPolicy(endpoint, self.config.rollout)
            elif not world.arena.has_expert():
                env = self.config.env.harness or self.config.env.name
                raise UsageError(f"{env} has no expert() method. Choose another --policy.")
            yield functools.partial(world.arena.play, policy=policy)

    def _load(self, world: World) -> tuple[Model, Chat]:
        config, name = self.config, self.config.model.name
        mesh, dtype = make_mesh(**dataclasses.asdict(config.mesh)), models.compute_dtype(config)
        described = models.description(name)
        chat = Chat.load(described, config.model.thinking)
        check_fit(name, described, config, mesh)
        world.check_prompts(chat)
        if self.run and self._mark:  # With the weights as stored, it repeats the run's own test exactly.
            return models.restored(self.run, self._mark, mesh, dtype), chat
        return models.load_model(name, dtype, mesh=mesh), chat


def _check_answers(endpoint: Endpoint) -> None:
    """A wrong address, key or model shows after one request, and not after those of every episode."""
    try:
        endpoint.submit([{"role": "user", "content": "Say OK."}], max_tokens=16, temperature=1.0).result()
    except EndpointError as error:
        raise UsageError(f"The endpoint does not work: {error}.") from None


def warnings(episodes: Sequence[Episode], config: Config) -> Iterator[str]:
    """What would make a reader misjudge these episodes."""
    if failed := sum(episode.failed for episode in episodes):
        yield f"{failed} of {len(episodes)} episodes failed and are left out. {commonest_failure(episodes)}"
    turns = [turn for episode in episodes for turn in episode.turns]
    if cut := sum(turn.truncated for turn in turns):
        limit = config.rollout.max_reply_tokens
        yield f"{cut} of {len(turns)} replies were cut short. rollout.max_reply_tokens is {limit}."
