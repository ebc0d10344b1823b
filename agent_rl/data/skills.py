"""A skill, and the file that skills are kept in."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from agent_rl import files
from agent_rl.episode import Task
from agent_rl.errors import UsageError
from agent_rl.text import storable
from agent_rl.versions import check_version, stamped

FIELDS = ("success_analysis", "mistake_analysis", "golden_workflow")
MAX_FIELD_CHARS = 20_000
MAX_FILE_BYTES = 256 * files.MIB
_LABELS = ("Worked", "Mistakes", "Workflow")


@dataclasses.dataclass
class Skill:
    """What one episode taught, for a task or a family of tasks."""

    key: str
    success_analysis: str
    mistake_analysis: str
    golden_workflow: str
    step: int = 0
    """The step whose episode it summarises. 0 marks a skill from a file, which never expires."""
    uses: int = 0
    mean_reward: float = 0.0

    @classmethod
    def from_fields(cls, key: str, fields: Any, step: int = 0) -> "Skill":
        """A skill from what a writer returned. Each field is text, or a list of steps."""
        if not isinstance(fields, Mapping):
            raise ValueError(f"a skill is an object with the fields {', '.join(FIELDS)}")
        texts = []
        for name in FIELDS:
            value = fields.get(name)
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "; ".join(value)
            if not isinstance(value, str) or len(value) > MAX_FIELD_CHARS:
                raise ValueError(f"{name} must be text of at most {MAX_FIELD_CHARS:,} characters")
            texts.append(storable(value.strip()))
        if not any(texts):
            raise ValueError("all three fields are empty")
        return cls(key, texts[0], texts[1], texts[2], step)

    @property
    def text(self) -> str:
        """What the teacher is shown."""
        values = (getattr(self, name) for name in FIELDS)
        return "\n".join(f"{label}: {value}" for label, value in zip(_LABELS, values, strict=True) if value)


def key_of(task: Task, per: str) -> str:
    """What a task's skills are kept under. Tasks without a family form one."""
    return task.family if per == "family" else task.id


def to_document(skills: Iterable[Skill]) -> dict[str, Any]:
    return stamped({"skills": [dataclasses.asdict(skill) for skill in skills]})


def read_skills(name: str) -> list[Skill]:
    """The skills of a `skills.json`, or of a bare list like the one in it, as yet unused."""
    path = epath.Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise UsageError(f"There is no skills file {name}. Name a file such as a run's skills.json.")
    data = files.read_bytes(path, MAX_FILE_BYTES, "Keep fewer skills in it.")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        document = {"skills": document}
    check_version(document.get("format_version"), name)
    if not isinstance(document.get("skills"), list):
        raise UsageError(f'{name} must hold a list of skills, or an object with one under "skills".')
    skills = []
    for number, entry in enumerate(document["skills"], 1):
        try:
            if not isinstance(entry, dict) or type(entry.get("key")) not in (str, int):
                raise ValueError("it needs a key, which is a task's id or family")
            skills.append(Skill.from_fields(str(entry["key"]), entry))
        except ValueError as error:
            raise UsageError(f"{name}, skill {number}: {error}.") from None
    return skills
