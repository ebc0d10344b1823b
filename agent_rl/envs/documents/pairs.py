"""Makes tasks from the user's PDFs."""

import collections
import functools
import hashlib
import logging
import pathlib

from etils import epath

from agent_rl import files
from agent_rl.envs.documents import jats, pdf, scoring
from agent_rl.episode import Task
from agent_rl.errors import UsageError

_XML_SUFFIXES = (".xml", ".nxml", ".jats")
_log = logging.getLogger(__name__)


def single(path: pathlib.Path) -> Task:
    """The task of converting one PDF, with no ground truth."""
    try:
        pdf.validate(pdf.read_bytes(path))
    except UsageError as error:
        raise UsageError(f"Cannot convert {path}: {_sentence(error)}") from error
    return Task(path.stem, {"pdf": str(path.resolve())})


def in_folder(folder: pathlib.Path) -> list[Task]:
    """A task for each usable pair in `folder` and below. The other PDFs are named in a warning."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name a folder of PDF and JATS XML pairs.")
    pdfs, xmls = [], collections.defaultdict(list)
    for path in sorted(map(pathlib.Path, files.walk(epath.Path(folder)))):
        if path.suffix.lower() == ".pdf":
            pdfs.append(path)
        elif path.suffix.lower() in _XML_SUFFIXES:
            xmls[path.parent, path.stem.lower()].append(path)
    tasks, skipped = [], []
    for path in pdfs:
        name = path.relative_to(folder)
        try:
            if not (partners := xmls[path.parent, path.stem.lower()]):
                raise UsageError(f"it is unpaired; put {path.stem}.xml beside it")
            facts = _inspect(path, partners[0], _stamp(path), _stamp(partners[0]))
        except UsageError as error:
            skipped.append(f"{name}: {_sentence(error)}")
            _warn_once(f"Skipping {path}: {_sentence(error)}")
            continue
        data = {"pdf": str(path.resolve()), "xml": str(partners[0].resolve()), **facts}
        tasks.append(
            Task(name.with_suffix("").as_posix(), data, family=name.parts[0] if name.parent.name else "")
        )
    if not tasks:
        cure = f"{folder} has no usable pair. Each NAME.pdf needs a NAME.xml beside it."
        raise UsageError(" ".join([cure, *skipped[:5]]))
    return tasks


def _sentence(error: UsageError) -> str:
    return f"{error}".removesuffix(".") + "."


@functools.cache  # A run lists the folder once for each split.
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def _stamp(path: pathlib.Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


@functools.cache  # The stamps renew the entry of a changed file.
def _inspect(pdf_path: pathlib.Path, xml_path: pathlib.Path, *stamps: int) -> dict[str, str]:
    """The pair's split and hash. They follow from its text, so renaming or copying files changes nothing."""
    pdf.validate(pdf.read_bytes(pdf_path))
    try:
        _, fields = scoring.read_truth(jats.read_bytes(xml_path))
    except UsageError as error:
        raise UsageError(f"its ground truth {xml_path.name} is unusable: {error}") from error
    title = next(texts[0] for texts in fields.values() if texts)
    tenth = int(hashlib.sha256(jats.letters(title).encode()).hexdigest(), 16) % 10
    text = jats.letters("".join(text for texts in fields.values() for text in texts))
    return {
        "split": {0: "test", 1: "validation"}.get(tenth, "train"),
        "content_hash": hashlib.sha256(text.encode()).hexdigest()[:16],
    }
