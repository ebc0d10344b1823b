import os

import pytest

from agent_rl.envs.documents.workspace import MAX_FILE_BYTES, Workspace


@pytest.fixture
def folder():
    folder = Workspace()
    yield folder
    folder.close()


def test_no_path_or_link_leads_outside(folder, tmp_path):
    outside = tmp_path / "answer.xml"
    outside.write_text("kept")
    links = {"file": outside, "folder": tmp_path, "dangling": tmp_path / "new", "loop": "loop"}
    for name, target in links.items():
        (folder.root / name).symlink_to(target)
    relative = os.path.relpath(outside, folder.root)
    for name in (str(outside), relative, "file", "folder/answer.xml", "dangling", "loop", "loop/../file"):
        for operation in (folder.read, lambda name: folder.write(name, b"changed")):
            with pytest.raises(OSError, match="outside the working folder"):
                operation(name)
    folder.close()
    assert not folder.root.exists()
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(outside, "kept")]


def test_subfolders_and_inner_links_work(folder):
    folder.write("a/b.txt", b"text")
    (folder.root / "link").symlink_to("a/b.txt")
    assert folder.read("link") == folder.read("a/../a/b.txt") == b"text"


def test_a_pipe_is_not_opened(folder):
    os.mkfifo(folder.root / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        folder.read("pipe")


def test_a_file_past_the_limit_leaves_the_old_one(folder):
    folder.write("a", b"old")
    with pytest.raises(OSError, match="too large"):
        folder.write("a", bytes(MAX_FILE_BYTES + 1))
    assert folder.read("a") == b"old"


def test_deep_and_read_only_folders_are_removed(folder):
    path = folder.root
    for _ in range(1100):
        (path := path / "d").mkdir()
    path.parent.chmod(0o500)
    folder.close()
    assert not folder.root.parent.exists()
