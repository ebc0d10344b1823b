import pytest

from agent_rl import Action, UsageError, envs
from agent_rl.envs.reasoning import ReasoningGym

reasoning_gym = pytest.importorskip("reasoning_gym", reason="pip install '.[reasoning-gym]' in the checkout")
DIGITS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
SIZES = {"train_size": 3, "validation_size": 1, "test_size": 1}


def test_no_question_is_in_two_splits_though_the_generator_repeats_itself():
    env = ReasoningGym("chain_sum", DIGITS)
    splits = [
        [task.data["question"] for task in env.tasks(split)] for split in ("test", "validation", "train")
    ]
    questions = sum(splits, [])
    assert [len(split) for split in splits] == [128, 64, 8] and len(set(questions)) == len(questions) == 200
    with pytest.raises(UsageError, match="only 200 different questions, and none is left for train"):
        ReasoningGym("chain_sum", DIGITS, test_size=150).tasks("train")


@pytest.mark.parametrize(
    ("reply", "score"),
    [("{}", 1), (" {}\n", 1), ("<answer>99</answer> No: <answer> {} </answer>", 1), ("99", 0), ("", 0)],
)
def test_the_scorer_gets_a_bare_answer(reply, score):
    env = ReasoningGym("chain_sum", DIGITS, **SIZES)
    (task,) = env.tasks("test")
    entry = reasoning_gym.create_dataset("chain_sum", seed=0, **DIGITS)[0]
    assert env.reset(task).messages[-1]["content"] == entry["question"]
    step = env.step(Action(reply.format(entry["answer"])))
    assert (step.done, step.reward, step.success) == (True, score, bool(score))


@pytest.mark.parametrize("name", ["countdown", "fraction_simplification", "mini_sudoku", "knights_knaves"])
def test_the_expert_wins_where_entries_are_no_json_or_scorers_have_their_own_rules(name):
    envs.check("reasoning_gym", kwargs={"name": name, **SIZES})
    env = ReasoningGym(name, **SIZES)
    for task in env.tasks("train"):
        env.reset(task)
        assert env.step(env.expert()).success


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"name": "chain_sums"}, "Did you mean 'chain_sum'"),
        ({"name": "chain_sum", "kwargs": {"digits": 2}}, "refuses these kwargs.*digits"),
        ({"name": "chain_sum", "test_size": -1}, "test_size must be a whole number"),
    ],
)
def test_wrong_arguments_are_named(kwargs, message):
    with pytest.raises(UsageError, match=message):
        ReasoningGym(**kwargs)
