import random
import statistics

import pytest

from agent_rl.envs.documents import Documents, articles, converter, jats, sandbox, score


def test_it_solves_the_easy_level_in_three_calls(start, follow_expert):
    env = start(level="easy")
    for task in env.tasks("train")[:30]:
        env.reset(task)
        names, step = follow_expert(env)
        assert (names, step.completion, step.success) == (["read_page", "write_file", "submit"], 1, True)


def test_it_converts_every_layout_with_a_script_in_the_sandbox(bubblewrap, start, follow_expert):
    env = start(sandbox="bubblewrap")
    for task in env.tasks("train")[:5]:
        env.reset(task)
        names, step = follow_expert(env)
        assert names == ["read_page", "write_file", "run_script", "check", "submit"]
        assert step.completion > 0.9, task


def test_it_works_from_the_pdf_alone(tmp_path, write_pair, start, follow_expert):
    write_pair(tmp_path / "pairs/a", 200, "standard")
    (tmp_path / "pairs/a.xml").write_bytes(articles.generate(201)[1])
    _, step = follow_expert(start(tmp_path / "pairs", output=str(tmp_path)))
    assert step.completion < 0.3
    assert score((tmp_path / "a.expert.xml").read_bytes(), articles.generate(200)[1])["score"] > 0.9


def test_it_takes_over_after_a_student_spoils_its_work(start, call, follow_expert):
    env = start()
    for _ in range(4):
        env.step(env.expert())
    call(env, "write_file", path="article.xml", content="<broken")
    assert follow_expert(env)[1].completion > 0.9


def test_it_writes_the_article_itself_if_the_script_fails(start, follow_expert, monkeypatch):
    monkeypatch.setattr(sandbox, "run", lambda *_: "Killed: timed out after 20 s")
    names, step = follow_expert(start())
    assert names[-2:] == ["write_file", "submit"] and names.count("run_script") == 1
    assert step.completion > 0.9


def test_any_pages_convert_to_well_formed_xml():
    rng = random.Random(0)
    texts = ["Abstract", "Keywords:", "References", "Table 1.", "Figure 2", "1. Introduction", "[1] A", "7"]
    texts += [
        "a < b & c",
        "^{1}",
        "^{",
        "}",
        "x\ty",
        "Ana Berg, Li Rao",
        "•",
        "• ",
        "word " * 70,
        "é.",
        "]]>",
    ]
    for _ in range(500):
        blocks = [
            f"[72,{rng.randrange(800)} {rng.choice(['8', '10', '10b', '18'])}] "
            + " ".join(rng.choices(texts, k=rng.choice([1, 1, 2])))
            for _ in range(rng.randrange(12))
        ]
        assert jats.parse(converter.convert("\n".join(["Page 1/1", *blocks])).encode()).tag == "article"


@pytest.mark.slow
def test_its_mean_on_published_articles(test_data, bubblewrap, start, follow_expert):
    folder = test_data / "jats"
    env, scores = start(sandbox="bubblewrap"), []
    for task in Documents().read_tasks(folder):
        env.reset(task)
        scores.append(follow_expert(env)[1].completion)
    assert len(scores) == len(list(folder.rglob("*.pdf")))
    assert statistics.mean(scores) > 0.75
    assert min(scores) > 0.3
