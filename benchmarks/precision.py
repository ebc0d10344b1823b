"""Checks on a pretrained model that bfloat16 learns as float32 does, and that an export is the tested policy.

python -m benchmarks.precision [--model=NAME] [--steps=3] [--learning-rate=1e-5]

It needs torch, as the tests do. docs/precision.md has the figures.
"""

import argparse
import contextlib
import json
import pathlib
import sys
import tempfile

import numpy as np
import torch
import transformers

import agent_rl
from agent_rl import make_batch
from agent_rl.commands import main as command

_TEMPERATURE = 0.7


def rows(path: pathlib.Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def export_gaps(run: pathlib.Path, out: pathlib.Path) -> dict[str, float]:
    """By the type that transformers loads it in: its mean distance from the test's own log-probabilities."""
    command(["export", f"--workdir={run}", f"--out={out}"])
    (test,) = run.glob("episodes/sft-test-*")
    batch = make_batch([[agent_rl.Episode.from_record(record) for record in rows(test)]])
    gaps = {}
    for dtype in ("auto", "bfloat16"):
        model, scores = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=dtype), []
        for segment in batch.segments(range(len(batch.episodes))):
            ids, actions = torch.tensor(segment.ids).long(), torch.tensor(segment.actions)
            with torch.no_grad():
                logits = model(ids[None], logits_to_keep=actions - 1).logits[0].float() / _TEMPERATURE
            scores += logits.log_softmax(-1).gather(-1, ids[actions, None])[:, 0].tolist()
        gaps[dtype] = float(np.abs(scores - batch.sampler_logp).mean())
    return gaps


def measure(flags: argparse.Namespace, dtype: str, lora_rank: int, folder: pathlib.Path) -> dict:
    """Every step sees the same episodes, so the step after the last gives the loss that they end with."""
    data = folder / "expert.jsonl"
    command(["collect", "--config=quickstart", "--policy=expert", "--max-tasks=8", f"--out={data}"])
    config = agent_rl.load_config("quickstart", ["method=sft", "warm_start.steps=0", f"seed={flags.seed}"])
    config.model.update(name=flags.model, dtype=dtype, lora_rank=lora_rank)
    config.sft.update(data=str(data), batch_size=8, error_free=False, skill_share=0.0)
    config.optimizer.learning_rate = flags.learning_rate
    config.eval.update(max_validation_tasks=0, max_test_tasks=16, temperatures=(_TEMPERATURE,))
    config.steps = flags.steps + 1
    agent_rl.train(config, folder / "run")
    losses = [row["loss"] for row in rows(folder / "run/metrics.jsonl")]
    result = {"dtype": dtype, "lora_rank": lora_rank, "first_loss": losses[0], "fall": losses[0] - losses[-1]}
    return result | {"export_gap": export_gaps(folder / "run", folder / "export")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    for lora_rank in (0, 16):
        for dtype in ("float32", "bfloat16"):
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                result = measure(flags, dtype, lora_rank, pathlib.Path(folder))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
