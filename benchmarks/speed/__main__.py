"""Times a training step of agent_rl beside its peers. docs/performance.md describes the method.

python -m benchmarks.speed [--turns=6 --prompt=256 --reply=16 --observation=32 --group-size=8 --model=NAME]
"""

import argparse
import dataclasses
import json
import math
import pathlib
import shutil
import sys
import tempfile

from agent_rl.errors import UsageError
from agent_rl.learning.speed import flops
from agent_rl.model import locate, read_architecture
from benchmarks.speed import processes, workload
from benchmarks.speed.processes import Steps, Unavailable

OURS, SKILL_SD, TRL, TUNIX, CACHE = (
    "agent_rl",
    "agent_rl, Skill-SD",
    "TRL",
    "Tunix",
    "transformers, kept cache",
)
_CHOICES = {"skill_sd": SKILL_SD, "trl": TRL, "cache": CACHE, "tunix": TUNIX}


def newer_python() -> str:
    """Tunix needs Python 3.12. pyenv's own `python3.12` fails unless that version is the selected one."""
    if sys.version_info >= (3, 12):
        return sys.executable
    installed = pathlib.Path("~/.pyenv/versions").expanduser().glob("3.12*/bin/python")
    return str(next(installed, shutil.which("python3.12") or "python3.12"))


def run_peer(name: str, work: workload.Workload, device: str, micro_batch: int) -> Steps:
    flags = [*work.flags(), f"--micro-batch={math.gcd(micro_batch, work.episodes)}"]
    if name == TUNIX:
        extra = [] if "cpu" in device else ["jax[tpu]" if "TPU" in device else "jax[cuda12]"]
        python = processes.environment("tunix", newer_python(), ["google-tunix==0.1.8", *extra])
        return processes.run(name, python, "peer_tunix", flags)
    if "TPU" in device:
        raise Unavailable("torch would run on the host's CPU, not on the TPU")
    python = processes.environment("trl", sys.executable, ["torch==2.13.0", "trl==1.20.0"])
    if name == TRL:
        return processes.run(name, python, "peer_trl", flags)
    return processes.run(name, python, "peer_cache", work.flags())


def measure(work: workload.Workload, names: list[str], flags: argparse.Namespace) -> dict[str, Steps | str]:
    """Each system's steps, or why there are none."""
    settings = [*work.flags(), *(f"--set={setting}" for setting in flags.set)]
    with tempfile.TemporaryDirectory() as empty:  # So that the first step compiles.
        ours = processes.run(OURS, sys.executable, "ours", settings, XDG_CACHE_HOME=empty)
        results: dict[str, Steps | str] = {OURS: ours}
        if SKILL_SD in names:
            settings.append("--set=method=skill_sd")
            results[SKILL_SD] = processes.run(
                SKILL_SD, sys.executable, "ours", settings, XDG_CACHE_HOME=empty
            )
    work = dataclasses.replace(work, dtype=ours.steps[0]["dtype"])
    for name in (name for name in names if name != SKILL_SD):
        try:
            results[name] = run_peer(name, work, ours.steps[0]["device"], flags.micro_batch)
        except Unavailable as reason:
            results[name] = str(reason)
    return results


def check_tokens(work: workload.Workload, timed: dict[str, Steps]) -> None:
    expected = (work.episodes * work.length, work.episodes * work.turns * work.reply)
    for name, result in timed.items():
        for step in result.steps:
            if (counts := (step["tokens"], step["sampled"])) != expected:
                raise SystemExit(
                    f"{name} had {counts} tokens in all and sampled, and should have {expected}."
                )


def ratios(timed: dict[str, Steps]) -> dict:
    """Each is against the peer that is faster in that part, and None if no peer ran."""
    ours, peers = timed[OURS], {name: timed[name] for name in (TRL, TUNIX) if name in timed}
    parts = {"rollout": ("rollout",), "update": ("update",), "step": ("rollout", "update")}
    result = {
        f"{part}_ratio": min(
            (peer.median(*keys) / ours.median(*keys) for peer in peers.values()), default=None
        )
        for part, keys in parts.items()
    }
    peer = min(peers, key=lambda name: peers[name].median(*parts["step"]), default=None)
    result["memory_ratio"] = peer and peers[peer].gigabytes / ours.gigabytes
    if CACHE in timed:
        result["kept_cache_ratio"] = timed[CACHE].median("rollout") / ours.median("rollout")
    if SKILL_SD in timed:
        result["skill_sd_overhead"] = timed[SKILL_SD].median(*parts["step"]) / ours.median(*parts["step"]) - 1
    return {key: value and round(value, 2) for key, value in result.items()} | {"peer": peer}


def report(work: workload.Workload, results: dict[str, Steps | str]) -> None:
    timed = {name: result for name, result in results.items() if isinstance(result, Steps)}
    first, peak = timed[OURS].steps[0], max(step["peak"] for step in timed[OURS].steps)
    distinct = work.tasks * work.prompt + work.episodes * (work.length - work.prompt)
    forward = flops(read_architecture(work.model), distinct, work.episodes * work.turns * work.reply)
    rows = []
    for name, result in timed.items():
        times = [result.median("rollout"), result.median("update"), result.median("rollout", "update")]
        passes = 1 if name == CACHE else 5 if name == SKILL_SD else 4
        share = passes * forward / (times[2] or times[0]) / peak
        cells = ["" if seconds is None else f"{seconds:.1f}" for seconds in (*times, result.first)]
        rows.append([name, *cells, f"{result.gigabytes:.1f}", f"{share:.0%}", str(len(result.steps) - 1)])
    print(f"{work.episodes} episodes of {work.length} tokens on {first['device']}, in {first['dtype']}.")
    print(f"A large matrix product reaches {peak / 1e9:.0f} GFLOP/s. Times are medians in seconds.\n")
    header = ["System", "Rollout", "Update", "Step", "First step", "Peak GB", "Share of peak", "Repeats"]
    processes.print_table(header, rows)
    print()
    for name in results.keys() - timed.keys():
        print(f"{name} did not run: {results[name]}")
    check_tokens(work, timed)
    print(json.dumps(ratios(timed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--beside", nargs="*", choices=_CHOICES, default=list(_CHOICES), help="what else runs"
    )
    parser.add_argument("--micro-batch", type=int, default=4, help="episodes in a peer's backward pass")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE of agent_rl's config")
    work, flags = workload.parse(parser)
    try:
        work = dataclasses.replace(work, model=str(pathlib.Path(locate(work.model)).absolute()))
        report(work, measure(work, [_CHOICES[choice] for choice in flags.beside], flags))
    except (UsageError, Unavailable) as error:
        raise SystemExit(f"The benchmark cannot run: {error}") from None


if __name__ == "__main__":
    main()
