"""An adapter for TextArena's games of one player."""

from collections.abc import Mapping
from typing import Any

from agent_rl.envs import adapting
from agent_rl.envs.generators import OwnGenerators
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError, missing_extra, unknown


class TextArena:
    """Plays a game, whose final reward is the episode's.

    Args:
        id: The game, such as `GuessTheNumber-v0`.
        kwargs: For the game.
        instructions: A system message.
        success_reward: The reward that counts as success.
        train_seeds, validation_seeds, test_seeds: How many tasks each split has.
    """

    def __init__(
        self,
        id: str,
        kwargs: Mapping[str, Any] | None = None,
        instructions: str | None = None,
        success_reward: float = 1.0,
        train_seeds: int = 1000,
        validation_seeds: int = 64,
        test_seeds: int = 128,
    ) -> None:
        try:
            from textarena.envs import registration
        except ImportError as error:
            raise missing_extra(f"TextArena ({error})", "textarena") from error
        if id not in registration.ENV_REGISTRY:
            raise unknown("TextArena game", id, registration.ENV_REGISTRY)
        self._make = lambda: registration.make(id, **kwargs or {})
        self._instructions, self._score = instructions, adapting.Score(success_reward)
        self._counts = {"train": train_seeds, "validation": validation_seeds, "test": test_seeds}

    def tasks(self, split: str) -> list[Task]:
        return adapting.seed_tasks(split, self._counts)

    def reset(self, task: Task) -> Start:
        seed = adapting.seed_of(task)
        self._generators, self._score.total = OwnGenerators(seed), 0.0
        with self._generators:
            self._game = self._make()
            try:
                self._game.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise UsageError(f"Only TextArena's games of one player can be played: {error}") from error
        return adapting.opening(self._instructions, self._news(), [])

    def step(self, action: Action) -> Step:
        with self._generators:
            done, _ = self._game.step(action.text)
            news = self._news()
            if not done:
                return Step(news)
            rewards, info = self._game.close()
        ending = "\n".join(filter(None, [news, info[0].get("reason")]))
        return self._score.step(ending, float(rewards[0]), True, {})

    def _news(self) -> str:
        """What the game has said since the last move. Its wrappers would repeat the whole history."""
        game = self._game
        while hasattr(type(game), "is_wrapped_with"):
            game = game.env
        return "\n".join(text for _, text, kind in game.get_observation()[1] if kind.name != "PLAYER_ACTION")
