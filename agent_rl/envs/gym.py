"""An adapter for text environments with Gymnasium's interface, such as GEM's."""

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from agent_rl import plugins, seeds
from agent_rl.envs import adapting
from agent_rl.envs.generators import GLOBALS, OwnGenerators
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError, missing_extra, unknown


class GymEnv:
    """Plays an environment with `reset(seed=) -> (text, info)` and `step(text) ->` five values.

    Args:
        id: The environment's id: in GEM, unless `make` is given.
        make: A class or function that makes the environment, or its `module:name`, such as
            `gymnasium:make`. It is called with `id`, if there is one, and `kwargs`.
        kwargs: For the environment.
        instructions: A system message.
        success_reward: The summed reward that counts as success.
        train_seeds, validation_seeds, test_seeds: How many tasks each split has.
        random_expert: Whether the game's `sample_random_action` is the expert. It teaches only the format.
    """

    def __init__(
        self,
        id: str | None = None,
        make: str | Callable[..., Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        instructions: str | None = None,
        success_reward: float = 1.0,
        train_seeds: int = 1000,
        validation_seeds: int = 64,
        test_seeds: int = 128,
        random_expert: bool = False,
    ) -> None:
        if isinstance(make, str):
            make = plugins.load(make, "Gymnasium-style environment")
        self._make = make or _gem_make(id)
        self._arguments = () if id is None else (id,)
        self._kwargs = kwargs or {}
        self._instructions = instructions
        self._score = adapting.Score(success_reward)
        self._counts = {"train": train_seeds, "validation": validation_seeds, "test": test_seeds}
        self._env: Any = None
        if random_expert:
            self.expert = self._random_action

    def tasks(self, split: str) -> list[Task]:
        return adapting.seed_tasks(split, self._counts)

    def reset(self, task: Task) -> Start:
        """Fields of the task other than `seed` are passed as `options`."""
        self.close()
        seed = adapting.seed_of(task)
        options = {key: value for key, value in task.data.items() if key != "seed"}
        self._generators = OwnGenerators(seed)
        self._expert_generators = OwnGenerators(seeds.derive(seed, "expert") % 2**32)
        self._score.total = 0.0
        with self._generators:
            self._env = self._make(*self._arguments, **self._kwargs)
            result = self._env.reset(seed=seed, **({"options": options} if options else {}))
        observation, info = _unpack(result, "reset", "observation", "info")
        return adapting.opening(self._instructions, _prompt(observation, info), [])

    def step(self, action: Action) -> Step:
        with self._generators:
            result = self._env.step(action.text)
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = _unpack(result, "step", *names)
        done = bool(terminated or truncated)
        return self._score.step(_prompt(observation, {} if done else info), float(reward), done, info)

    def close(self) -> None:
        env, self._env = self._env, None
        if hasattr(env, "close"):
            env.close()

    def _random_action(self) -> Action:
        if not hasattr(self._env, "sample_random_action"):
            raise UsageError("random_expert needs an environment with sample_random_action(), as in GEM.")
        with self._expert_generators:
            return Action(str(self._env.sample_random_action()))


def _gem_make(id: str | None) -> Callable[..., Any]:
    if id is None:
        raise UsageError(
            "Give the gym environment a GEM `id`, such as game:GuessTheNumber-v0-easy, or `make`, such as "
            "package.module:Class, in its kwargs."
        )
    with GLOBALS:
        # Importing GEM would switch on every library's INFO logs, unless the root logger has a handler.
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            registration = importlib.import_module("gem.envs.registration")
        except ImportError as error:
            raise missing_extra(f"GEM ({error})", "gym") from error
        finally:
            logging.root.removeHandler(handler)
    if id not in registration.ENV_REGISTRY:
        raise unknown("GEM environment", id, registration.ENV_REGISTRY)
    return registration.make


def _unpack(result: Any, method: str, *names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names):
        raise UsageError(f"The environment's {method} must return ({', '.join(names)}), as in Gymnasium.")
    if not isinstance(result[0], str):
        raise UsageError(
            f"The environment's observations must be text, not {type(result[0]).__name__}. Wrap it so that "
            "it takes and gives text."
        )
    return result


def _prompt(observation: str, info: Mapping[str, Any]) -> str:
    """GEM keeps part of the prompt, such as the board, in `info`. The rest of `info` may hold the answer."""
    parts = info.get("prefix"), observation, info.get("suffix")
    return "\n".join(part.strip("\n") for part in parts if part)
