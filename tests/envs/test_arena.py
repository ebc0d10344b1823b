import random

import pytest

from agent_rl import Action, Task, UsageError, envs
from agent_rl.envs.arena import TextArena

textarena = pytest.importorskip("textarena", reason="pip install '.[textarena]' in the checkout")


def started(id="GuessTheNumber-v0", seed=3, **kwargs):
    env = TextArena(id, **kwargs)
    return env, env.reset(Task("a", {"seed": seed}))


@pytest.mark.parametrize("id", ["GuessTheNumber-v0", "GuessTheNumber-v0-train", "GuessTheNumber-v0-raw"])
def test_the_agent_sees_only_what_is_new_and_earns_the_games_reward(id):
    game = textarena.make("GuessTheNumber-v0-raw")
    game.reset(num_players=1, seed=3)
    env, start = started(id)
    assert start.messages[0]["content"].startswith("You are Player 0.")
    step = env.step(Action(f"I say [{game.game_number + 1}]"))
    assert (step.observation, step.done, step.reward) == ("The target number is lower.", False, None)
    step = env.step(Action(f"[{game.game_number}]"))
    assert (step.done, step.reward, step.success) == (True, 1, True) and "Congratulations" in step.observation


def test_a_second_invalid_move_loses():
    env, _ = started()
    assert "invalid move" in env.step(Action("Hello.")).observation
    step = env.step(Action("Hello."))
    assert (step.done, step.reward, step.success) == (True, 0, False)


def test_games_of_chance_do_not_disturb_each_other():
    state, (one, _), (other, _) = random.getstate(), started("2048-v0"), started("2048-v0")
    for move in ["[left]", "[up]", "[right]", "[down]"] * 2:
        assert one.step(Action(move)) == other.step(Action(move))
    assert random.getstate() == state


@pytest.mark.parametrize("id", ["TowerOfHanoi-v0", "Minesweeper-v0", "FrozenLake-v0", "Mastermind-v0"])
def test_games_keep_the_contract(id, caplog):
    envs.check("textarena", kwargs={"id": id})
    assert not caplog.text


@pytest.mark.parametrize(
    ("id", "message"),
    [("TicTacToe-v0", "games of one player"), ("GuessTheNumber", "Did you mean 'GuessTheNumber-v0'")],
)
def test_a_game_that_cannot_be_played_is_refused(id, message):
    with pytest.raises(UsageError, match=message):
        started(id)
