"""Gathers the report's tables and figures, and fills in the page."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from etils import epath

from agent_rl.analysis.comparison import Comparison, Result, compare, stage_gains, stage_means
from agent_rl.analysis.report.charts import Axis
from agent_rl.analysis.report.decisions import decision_charts, decision_table
from agent_rl.analysis.report.figures import Arms, changes, training_charts, validation_charts
from agent_rl.analysis.report.targets import first_targets
from agent_rl.analysis.report.viewer import clip, sample_episodes
from agent_rl.analysis.statistics import reward_columns
from agent_rl.data.runs import StoredRun, load_arms, number
from agent_rl.errors import UsageError

MAX_ARMS = 24
MAX_SKILLS = 300
MAX_FAULTS = 10
_EARLIER_STAGES = {
    "executor": "The executor alone",
    "base": "Before training",
    "warm_start": "After the warm start",
}
_LOOP_KINDS = {"loop_rate": "Call loops", "cycle_rate": "Cycles", "text_loop_rate": "Text loops"}


def write_report(
    run_folders: Sequence[epath.PathLike], out_path: epath.PathLike, baseline: str | None = None
) -> None:
    """Writes the page about these runs, finished or not, and about the runs in any folder such as a study."""
    out = epath.Path(out_path).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, so its name must end in .html, unlike {out}.")
    arms = load_arms(run_folders)
    if len(arms) > MAX_ARMS:
        raise UsageError(f"These runs form {len(arms)} arms, and a report holds {MAX_ARMS}. Name fewer.")
    page = _render(arms, compare(arms, baseline))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(page.encode(errors="replace"))  # JSON can hold half of a surrogate pair.
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from error


def _render(arms: Arms, comparison: Comparison) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(clip=clip, number=number, format=format)
    script = loader.get_source(templates, "viewer.js")[0]
    runs = [run for runs in arms.values() for run in runs]
    settings = _settings(arms)
    earlier = _earlier_stages(arms[comparison.baseline])
    results = [result for results in earlier.values() for result in results] + comparison.results
    minus, compared = _differences(arms, comparison, [*earlier])
    rates = [mean for result in results for key, mean in result.means.items() if key in _LOOP_KINDS]
    highest = max((mean.interval[1] if mean.interval else mean.mean for mean in rates), default=1)
    training, others = training_charts(arms)
    samples, banks, targets = sample_episodes(arms), _skill_banks(arms), first_targets(arms)
    faults = list(dict.fromkeys(fault for run in runs for fault in run.faults))
    return templates.get_template("page.jinja").render(
        arms=arms,
        models=sorted({_flatten(run.config).get("model.name", "") for run in runs}),
        envs=sorted({_flatten(run.config).get("env.name", "") for run in runs}),
        comparison=comparison,
        results=results,
        rewards=reward_columns(key for result in results for key in result.means),
        minus=minus,
        compared=[result for result in compared if result.differences],
        temperatures=sorted({result.temperature for result in results}, reverse=True),
        loop_kinds=_LOOP_KINDS,
        loop_axis=Axis.covering(0, max(5, 100 * highest)),
        validation=validation_charts(arms),
        training=training,
        others=others,
        changes=changes(arms),
        decisions=decision_table(arms),
        decision_charts=decision_charts(arms),
        banks=banks,
        targets=targets,
        samples=samples,
        differing={key: values for key, values in settings.items() if len(set(values)) > 1},
        shared={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
        faults=faults[:MAX_FAULTS],
        fault_count=len(faults),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _earlier_stages(runs: Sequence[StoredRun]) -> dict[str, list[Result]]:
    """Where an arm started: the results of each stage before its last."""
    final_stages = {row["stage"] for run in runs for row in run.results().values()}
    return {
        stage: [Result(label, temperature, means, {}) for temperature, means in by_temperature.items()]
        for stage, label in _EARLIER_STAGES.items()
        if stage not in final_stages and (by_temperature := stage_means(runs, stage))
    }


def _differences(arms: Arms, comparison: Comparison, earlier: Sequence[str]) -> tuple[str, list[Result]]:
    """What is subtracted, and the differences. A lone arm is compared with the model that it started from."""
    name = comparison.baseline
    if len(arms) > 1 or not earlier:
        return name, comparison.results
    gains = stage_gains(arms[name], earlier[-1])
    return f"the model {_EARLIER_STAGES[earlier[-1]].lower()}", [
        Result(name, temperature, {}, differences) for temperature, differences in gains.items()
    ]


def _skill_banks(arms: Arms) -> list[dict[str, Any]]:
    """The newest skills of each arm's first run that has any."""
    banks = [bank for name, runs in arms.items() if (bank := _first_bank(name, runs))]
    for bank in banks:
        bank["skills"] = bank["skills"][: MAX_SKILLS // len(banks)]
    return banks


def _first_bank(name: str, runs: Sequence[StoredRun]) -> dict[str, Any] | None:
    for run in runs:
        if skills := sorted(run.skills(), key=lambda skill: -(number(skill.get("step")) or 0)):
            return {"run": f"{name}, seed {run.seed}", "total": len(skills), "skills": skills}
    return None


def _settings(arms: Arms) -> dict[str, list[str]]:
    """Each config key and package version, with its value in each arm."""
    flat = [_flatten({**runs[0].config, "versions": runs[0].versions}) for runs in arms.values()]
    for values, runs in zip(flat, arms.values(), strict=True):
        values["seed"] = ", ".join(str(run.seed) for run in runs)
    return {key: [values.get(key, "–") for values in flat] for key in sorted(set().union(*flat))}


def _flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The config as text under dotted keys, as on the command line."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = clip(value if isinstance(value, str) else json.dumps(value), 400)
    return flat
