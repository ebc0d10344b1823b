"""The report as a reader sees it, in headless Chromium."""

import re
import shutil

import pytest

from agent_rl.analysis.report import write_report
from agent_rl.episode import Episode, Task, ToolCall, Turn
from tests.analysis.made_up import append, conversation, episode, record, start_run, write_run

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1">{{7*7}}&amp;'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="pip install playwright")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of `tmp_path`. The test fails if the page has an error or asks for another file."""
    page, problems, out = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == out.as_uri() or problems.append(request.url))

    def show():
        write_report([tmp_path], out)
        page.goto(out.as_uri())
        return page

    yield show
    page.close()
    assert not problems


def test_a_study_has_every_part_and_fits_any_screen(show, tmp_path):
    for method in ("grpo", "skill_sd"):
        for seed in range(2):
            write_run(tmp_path / method / f"seed_{seed}", method, seed)
    page = show()
    parts = ["Results", "Learning curves", "Loops", "Skill bank", "Episodes", "Settings"]
    assert page.locator("h2").all_inner_texts() == parts
    assert page.locator('[aria-label="Reward"] .band').count() == 2
    assert page.locator('[aria-label="Loop rates by temperature"] circle').count() == 3 * 3 * 2
    assert "Swapped two digits." in page.inner_text("#skills")
    assert page.input_value("#run") == "skill_sd, seed 0"  # The first with coloured tokens.
    for width in (380, 800, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_table_shows_the_episodes_outcomes(show, tmp_path):
    record(start_run(tmp_path), [episode(f"t{i}", i < 3) for i in range(10)])
    cells = show().locator(".arms tbody td").all_inner_texts()
    assert cells[:3] == ["1", "10", "30.0 [10.8, 60.3]"]  # Wilson's interval for 3 of 10.


def test_filters(show, tmp_path):
    record(start_run(tmp_path), [episode("won", True), episode("lost", False)], temperature=0.7)
    record(tmp_path, [episode("stuck", False, looped=True)], temperature=0.0)
    page = show()

    def listed():
        return {text.split()[0] for text in page.locator("#list button").all_inner_texts()}

    assert listed() == {"won", "lost", "stuck"}
    page.fill("#search", "done.")
    assert listed() == {"won"}
    page.fill("#search", "")
    page.check("#failed")
    assert listed() == {"lost", "stuck"}
    page.check("#looped")
    assert listed() == {"stuck"}
    page.select_option("#temperature", "0.7")
    assert listed() == set() and page.inner_text("#episode") == "No episode of this batch matches."


def test_loops_are_folded_and_tokens_coloured(show, tmp_path):
    record(start_run(tmp_path), [episode("stuck", False, looped=True, graded=True)], split="train")
    page = show()
    assert page.inner_text("#episode").count("refund(id=71)") == 1
    page.click("text=6 times in a row")
    assert page.inner_text("#episode").count("refund(id=71)") == 6

    def colour(text):
        token = page.locator(f'.token:text-is("{text}")').first
        return [float(part) for part in re.findall(r"[\d.]+", token.evaluate("t => t.style.backgroundColor"))]

    liked, disliked = colour("17"), colour("71")  # Their gaps are 1.5 and -3.
    assert liked[2] > liked[0] and disliked[0] > disliked[2]
    assert disliked[3] > liked[3] > colour("refund")[3] == 0


@pytest.mark.parametrize("graded", [False, True])
def test_a_text_loop_unfolds_to_the_whole_reply(show, tmp_path, graded):
    pieces = ["Well", "."] + [" I", " will", " check", "."] * 9 + [" Bye"]
    turn = Turn(pieces=pieces, teacher_gaps=[0.1] * len(pieces)) if graded else Turn()
    babble = Episode(Task("babble"), messages=conversation(("".join(pieces), "ok")), turns=[turn])
    record(start_run(tmp_path), [babble])
    page = show()
    assert page.inner_text(".assistant pre").count("will") == 1
    page.click(".unfold")
    assert page.inner_text(".assistant pre") == "".join(pieces)


def test_markup_from_models_and_environments_stays_text(show, tmp_path):
    folder = start_run(tmp_path / "<b>arm" / "seed_0", env={"name": MARKUP}, model={"name": MARKUP})
    messages = conversation((MARKUP, MARKUP), *[(ToolCall(MARKUP), MARKUP)] * 4)
    turns = [Turn(pieces=[MARKUP], teacher_gaps=[1.0])] + [Turn()] * 4
    record(folder, [Episode(Task(MARKUP), 0, messages, turns=turns, error=MARKUP, teacher_text=MARKUP)])
    append(folder / "metrics.jsonl", {"stage": "grpo", "step": 1, MARKUP: 1})
    append(
        folder / "skills.json", {"format_version": 1, "skills": [{"key": MARKUP, "golden_workflow": MARKUP}]}
    )
    page = show()
    for part in ("h1", "#curves", "#skills", "#list", ".token", "#settings"):
        assert MARKUP in page.text_content(part)
    assert page.text_content("#episode").count(MARKUP) == 13
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert "<b>arm" in page.inner_text(".arms") and page.evaluate("window.ran") is None
