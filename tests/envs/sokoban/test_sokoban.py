import itertools
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl.envs.sokoban import Sokoban, solver
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError

DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
SPLITS = ("train", "validation", "test")
OPEN_ROOM = "7#|#5-#|#-$@--#|#3-.-#|7#"


def started(board):
    env = Sokoban()
    return env, env.reset(Task("level", {"board": board}))


def reference_move(board, move):
    """The rules again, on characters."""
    grid = [list(row) for row in board.split("\n")]
    r, c = next((r, c) for r, row in enumerate(grid) for c, symbol in enumerate(row) if symbol in "@+")
    dr, dc = DIRECTIONS[move]
    ahead = grid[r + dr][c + dc]
    if ahead == "#" or (ahead in "$*" and grid[r + 2 * dr][c + 2 * dc] not in "_."):
        return board
    if ahead in "$*":
        grid[r + 2 * dr][c + 2 * dc] = "*" if grid[r + 2 * dr][c + 2 * dc] == "." else "$"
    grid[r + dr][c + dc] = "+" if ahead in ".*" else "@"
    grid[r][c] = "." if grid[r][c] == "+" else "_"
    return "\n".join(map("".join, grid))


def reference_distance(board):
    seen = frontier = {board}
    for distance in itertools.count():
        if not frontier or any("$" not in state for state in frontier):
            return distance if frontier else None
        frontier = {reference_move(state, move) for state in frontier for move in DIRECTIONS} - seen
        seen = seen | frontier


def solution(task):
    return task.privileged.rpartition(": ")[2].rstrip(".").split(", ")


def follow_expert(env):
    for turns in range(1, 200):
        if (step := env.step(env.expert())).done:
            return step, turns
    raise AssertionError("the expert never finished")


def test_defaults_are_the_papers_setting():
    env = Sokoban()
    assert [len(env.tasks(split)) for split in SPLITS] == [96, 32, 64]
    for task in env.tasks("train"):
        assert [len(row) for row in task.data["board"].split("\n")] == [6] * 6
        assert task.data["board"].count("$") == 2
        assert task.family.startswith("6x6-2box-")


@pytest.mark.parametrize(
    "kwargs", [{}, {"size": 5, "boxes": 1}, {"size": [6, 7], "boxes": 3, "train_levels": 6}]
)
def test_every_generated_level_is_solved_by_its_shortest_solution(kwargs):
    for task in Sokoban(**kwargs).tasks("train"):
        board = task.data["board"]
        assert reference_distance(board) == len(solution(task))
        for move in solution(task):
            board = reference_move(board, move)
        assert "$" not in board


def test_no_room_is_in_two_splits_whatever_the_seed_and_lengths():
    empty = str.maketrans("@+$*", "_._.")
    envs = [Sokoban(size=5, boxes=1), Sokoban(size=5, boxes=1, seed=1, max_moves=4)]
    rooms = [{t.data["board"].translate(empty) for env in envs for t in env.tasks(s)} for s in SPLITS]
    assert all(a and a.isdisjoint(b) for a, b in itertools.permutations(rooms, 2))
    assert len({task.data["board"] for task in envs[0].tasks("train")}) == 96


def test_levels_depend_on_the_seed_and_not_on_the_process():
    code = "from agent_rl.envs.sokoban import Sokoban; print(Sokoban(test_levels=5).tasks('test'))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(Sokoban().tasks("test")[:5])
    assert Sokoban(seed=1, test_levels=5).tasks("test") != Sokoban().tasks("test")[:5]


def test_curriculum_orders_the_same_levels_within_the_bounds():
    kwargs = {"min_moves": 5, "max_moves": 9, "train_levels": 40}
    ordered, plain = Sokoban(curriculum=True, **kwargs).tasks("train"), Sokoban(**kwargs).tasks("train")
    lengths = [len(solution(task)) for task in ordered]
    assert lengths == sorted(lengths) and (lengths[0], lengths[-1]) == (5, 9)
    assert ordered != plain and {task.id for task in ordered} == {task.id for task in plain}


@settings(deadline=None, derandomize=True, max_examples=100)
@given(st.integers(0, 95), st.lists(st.sampled_from(list(DIRECTIONS)), min_size=1, max_size=25))
def test_moves_and_expert_agree_with_a_plain_reference(index, moves):
    board = Sokoban().tasks("train")[index].data["board"]
    env, _ = started(board)
    for move in moves:
        step, board = env.step(Action(move)), reference_move(board, move)
        assert step.observation.replace(" ", "") == step.state_key == board
        assert step.completion == board.count("*") / 2
        assert step.done == step.success == ("$" not in board)
        if step.done:
            return
    distance = reference_distance(board)
    last, turns = follow_expert(env)
    assert (last.success, turns) == ((True, distance) if distance else (False, 1))


def test_two_boxes_in_a_row_do_not_move_and_the_observation_stays_the_same():
    env, start = started("8#|#@$$-..#|8#")
    assert env.step(Action("right")).observation == start.messages[-1]["content"]


def test_the_expert_gives_up_in_a_dead_state_and_completion_is_kept():
    env, _ = started("6#|#$@-.#|#-*--#|6#")
    assert env.expert().text == "give up"
    step = env.step(env.expert())
    assert (step.done, step.success, step.completion) == (True, False, 0.5)


def test_the_expert_refuses_a_search_past_its_limit(monkeypatch):
    monkeypatch.setattr(solver, "MAX_STATES", 5)
    with pytest.raises(UsageError, match="too large for the expert"):
        started(OPEN_ROOM)[0].expert()


@pytest.mark.parametrize(
    "reply",
    [
        *["left", " LEFT.\n", "**Left**", "`left`", "L", "←", "west", "move_left", "leftwards"],
        *["I will push the box left.", "All right, left!", '{"action": "left"}', "left left"],
        *[r"Up is blocked, so \boxed{left}", "Not right. <answer>Left</answer>", "Up fails.\nAction: left"],
        *["I could go up or down.\n\nleft", "**Move:** left"],
        Action(calls=(ToolCall("move", {"direction": "left"}),)),
    ],
)
def test_a_sloppy_but_clear_reply_is_its_move(reply):
    env, start = started(OPEN_ROOM)
    step = env.step(reply if isinstance(reply, Action) else Action(reply))
    assert step.state_key == reference_move(start.state_key, "left")


@pytest.mark.parametrize(
    "reply",
    [
        *["", "hello", "left or right", "up, left", "up\nleft", "Plan:\n1. up\n2. left", "don't go left"],
        *["leftover", "I should never give up", "Time to give up soon", r"\boxed{up, left}", "\x00" * 9999],
    ],
    ids=lambda reply: repr(reply[:20]),
)
def test_an_unclear_reply_gets_help_and_moves_nothing(reply):
    env, start = started(OPEN_ROOM)
    step = env.step(Action(reply))
    assert (
        step.observation == f"Reply with one move: up, down, left or right.\n{start.messages[-1]['content']}"
    )
    assert not step.done


def test_without_rules_the_opening_is_only_the_board():
    start = Sokoban(rules=False).reset(Task("level", {"board": "5#|#@$.#|5#"}))
    assert start.messages == [{"role": "user", "content": "# # # # #\n# @ $ . #\n# # # # #"}]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"size": "big"}, "size must be a whole number"),
        ({"boxes": 0}, "boxes must be"),
        ({"min_moves": 9, "max_moves": 3}, "max_moves must be a whole number from 9"),
        ({"size": 4}, "no room for train levels"),
        ({"size": [3, 6], "boxes": 1}, r"Found only \d+ of 96"),
    ],
)
def test_impossible_settings_are_refused(kwargs, message):
    with pytest.raises(UsageError, match=message):
        Sokoban(**kwargs).tasks("train")


def test_a_task_without_a_board_is_refused():
    with pytest.raises(UsageError, match='needs one level as its "board"'):
        Sokoban().reset(Task("question", {"text": "2 + 2"}))


def test_each_cell_is_one_token():
    found = huggingface_hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(found, str):
        pytest.skip("the SmolLM2 tokenizer is not in the Hugging Face cache")
    tokenizer = tokenizers.Tokenizer.from_file(found)
    view = started("6#|#+$*-#|#-$.-#|6#")[1].messages[-1]["content"]
    pieces = [tokenizer.decode([token]).strip() for token in tokenizer.encode(view).ids]
    assert [piece for piece in pieces if piece] == view.split()
    assert len(pieces) == 24 + 3


def test_the_expert_solves_a_public_level(test_data):
    env = Sokoban()
    env.reset(env.read_tasks(test_data / "boxoban/hard/000.txt")[0])
    assert follow_expert(env)[0].success
