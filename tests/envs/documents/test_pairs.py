import pytest
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption

from agent_rl.data import tasks
from agent_rl.envs.documents import Documents, articles, pdf
from agent_rl.envs.splits import check_disjoint
from agent_rl.errors import UsageError


def easy(**kwargs):
    return lambda: Documents(level="easy", **kwargs)


def text(canvas):
    canvas.drawString(72, 700, "A page about bees")


def scan(canvas):
    canvas.drawInlineImage(Image.new("L", (8, 8)), 0, 0, 500, 800)
    canvas.drawString(72, 20, "Downloaded on Monday")


def test_each_bad_pdf_is_named_with_its_cause_and_the_rest_go_on(tmp_path, write_pair, draw, caplog):
    good = articles.generate(0, "easy")[0]
    bad = {
        "locked": (draw(text, encrypt="password"), "encrypted"),
        "photo": (draw(scan, scan), "scanned"),
        "covered": (draw(text, scan, scan, scan), "scanned"),
        "half": (good[: len(good) // 2], "damaged"),
        "interrupted": (good + b"\n99 0 obj\n<< /Length 900 >>\nstream\n", "damaged"),
        "empty": (b"", "damaged"),
        "paywall": (b"<html>Sign in</html>", "not a PDF"),
        "book": (draw(*[text] * (pdf.MAX_PAGES + 1)), "limit is 300"),
        "lonely": (good, "unpaired"),
        "broken": (good, "broken.xml is unusable: the XML is not well-formed"),
    }
    write_pair(tmp_path / "good")
    for name, (data, _) in bad.items():
        write_pair(tmp_path / name)
        (tmp_path / f"{name}.pdf").write_bytes(data)
    (tmp_path / "lonely.xml").unlink()
    (tmp_path / "broken.xml").write_text("<article>")
    for split in ("train", "test"):
        assert [task.id for task in tasks.load_tasks(str(tmp_path), split, easy())] == ["good"]
    assert len(caplog.messages) == len(bad)
    for name, (_, cause) in bad.items():
        assert any(cause in message.partition(f"{name}.pdf: ")[2] for message in caplog.messages), name


def test_unusual_but_readable_pdfs_pass(draw):
    print_protected = draw(text, encrypt=StandardEncryption("", ownerPassword="owner", canPrint=0))
    for data in (print_protected, draw(text, scan), draw(text) + b"\0" * 5000):
        pdf.validate(data)
        assert "A page about bees" in pdf.read_pages(data)[0]


def test_folders_as_people_keep_them(tmp_path, write_pair, caplog):
    write_pair(tmp_path / "Revista Médica/10.1000 a.v2")
    write_pair(tmp_path / "b")
    (tmp_path / "b.pdf").rename(tmp_path / "B.PDF")
    (tmp_path / "b.xml").rename(tmp_path / "b.nxml")
    (tmp_path / "._B.PDF").write_bytes(b"resource fork")
    found = {task.id: task.family for task in easy()().read_tasks(tmp_path)}
    assert found == {"Revista Médica/10.1000 a.v2": "Revista Médica", "B": ""}
    assert not caplog.messages


def test_linked_subfolders_are_searched_once(tmp_path, write_pair):
    write_pair(tmp_path / "archive/a")
    write_pair(tmp_path / "pairs/b", 1)
    (tmp_path / "pairs/press").symlink_to(tmp_path / "archive")
    (tmp_path / "archive/back").symlink_to(tmp_path / "pairs")
    assert [task.id for task in easy()().read_tasks(tmp_path / "pairs")] == ["b", "press/a"]


def test_an_article_copied_into_the_test_folder_is_refused(tmp_path, write_pair):
    def splits():
        return {name: easy()().read_tasks(tmp_path / name) for name in ("train", "test")}

    write_pair(tmp_path / "train/a", 0)
    write_pair(tmp_path / "test/b", 1)
    check_disjoint(splits())
    write_pair(tmp_path / "test/renamed", 0)
    with pytest.raises(UsageError, match="test task 'renamed' is train task 'a'"):
        check_disjoint(splits())


def test_a_folder_with_no_usable_pair_says_why(tmp_path, draw):
    (tmp_path / "a.pdf").write_bytes(draw(text))
    with pytest.raises(UsageError, match="no usable pair.*a.pdf: it is unpaired"):
        tasks.load_tasks(str(tmp_path), "train", easy())


def test_one_folder_is_split_by_title(tmp_path, write_pair):
    def splits():
        return {name: tasks.load_tasks(None, name, easy(pairs=str(tmp_path))) for name in articles.SPLITS}

    for number in range(40):
        write_pair(tmp_path / str(number), number)
    before = splits()
    check_disjoint(before)
    assert sum(map(len, before.values())) == 40
    write_pair(tmp_path / "copy", int(before["test"][0].id))
    after = splits()
    assert after["train"] == before["train"]
    assert {task.id for task in after["test"]} == {"copy", *(task.id for task in before["test"])}


def test_one_pdf_is_converted_without_a_truth(tmp_path, write_pair, start, call, follow_expert):
    write_pair(tmp_path / "paper")
    truth = (tmp_path / "paper.xml").read_bytes()
    (tmp_path / "paper.xml").unlink()
    source, output = str(tmp_path / "paper.pdf"), tmp_path / "new/out"
    with pytest.raises(UsageError, match="env.kwargs.output"):
        tasks.load_tasks(source, "test", easy())
    assert [task.id for task in tasks.load_tasks(source, "test", easy(output=str(output)))] == ["paper"]
    for _ in range(2):
        _, step = follow_expert(start(source, level="easy", output=str(output)))
    assert step.success and step.metrics == {"coverage": 1, "check_passed": 1}
    for content in ("<article/>", "<second"):
        env = start(source, level="easy", output=str(output))
        call(env, "write_file", path="article.xml", content=content)
        call(env, "submit")
    saved = {path.name: path.read_bytes() for path in output.iterdir()}
    assert saved == {"paper.expert.xml": truth, "paper.xml": b"<article/>", "paper-2.xml": b"<second"}


def test_a_conversion_that_cannot_work_is_refused_at_once(tmp_path, draw):
    path = tmp_path / "paper.pdf"
    path.write_bytes(draw(text, encrypt="password"))
    with pytest.raises(UsageError, match="paper.pdf: it is encrypted"):
        tasks.load_tasks(str(path), "test", easy(output=str(tmp_path)))
    path.write_bytes(draw(text))
    with pytest.raises(UsageError, match="Cannot save"):
        tasks.load_tasks(str(path), "test", easy(output=str(path)))
