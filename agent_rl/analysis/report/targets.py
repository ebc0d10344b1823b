"""The episodes with marked targets that a supervised stage leaves in its run folder."""

from typing import Any

from agent_rl.analysis.report.figures import Arms
from agent_rl.analysis.report.viewer import clip
from agent_rl.data.json_stream import read_records
from agent_rl.text import printable, shortened

FILE = "targets.json"
MAX_EPISODES = 3
_MAX_SEGMENTS, _MAX_RUNS, _MAX_CHARACTERS = 8, 60, 3000


def first_targets(arms: Arms) -> dict[str, Any] | None:
    """Those of the first run that has any. A damaged file is one of its run's faults."""
    for name, runs in arms.items():
        for run in runs:
            path = run.folder / FILE
            for _, document in read_records(path, run.faults.append) if path.exists() else ():
                try:
                    episodes = [_episode(episode) for episode in document["episodes"][:MAX_EPISODES]]
                except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                    run.faults.append(f"{path}: it is damaged")
                    break
                return {"run": f"{name}, seed {run.seed}", "episodes": episodes}
    return None


def _episode(stored: dict[str, Any]) -> dict[str, Any]:
    segments: list[dict[str, Any]] = [
        {
            "repeated": int(segment["repeated"]),
            "runs": [
                (shortened(printable(text), _MAX_CHARACTERS), is_target)
                for text, is_target in segment["runs"][:_MAX_RUNS]
            ],
        }
        for segment in stored["segments"][:_MAX_SEGMENTS]
    ]
    shown, whole = (sum(len(one["runs"]) for one in some) for some in (segments, stored["segments"]))
    counts = {key: int(stored[key]) for key in ("targets", "tokens")}
    return {"task": clip(stored["task"], 200), **counts, "segments": segments, "more": shown < whole}
