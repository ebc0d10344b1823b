"""transformers with the cache kept by hand from turn to turn. It has no trainer, so this is rollout only."""

import argparse
import itertools
import time

import torch
import transformers

from benchmarks.speed import workload


@torch.inference_mode()
def roll_out(model, work: workload.Workload, step: int) -> tuple[int, int]:
    """The tokens of all episodes, and how many of them were sampled."""
    prompts = [workload.ordinary_ids(work.prompt, step, i // work.group_size) for i in range(work.episodes)]
    fed, cache, sampled = torch.tensor(prompts, device=model.device), None, 0
    for turn in range(work.turns):
        if turn:
            seen = [workload.ordinary_ids(work.observation, step, i, turn) for i in range(work.episodes)]
            fed = torch.cat([fed, torch.tensor(seen, device=model.device)], dim=1)
        for _ in range(work.reply):
            output = model(fed, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = output.past_key_values
            fed = torch.multinomial(output.logits[:, -1].float().softmax(-1), 1)
            sampled += len(fed)
    return (cache.get_seq_length() + 1) * len(fed.cpu()), sampled


def main() -> None:
    work, _ = workload.parse(argparse.ArgumentParser())
    gpu = torch.cuda.is_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype)
    model.to("cuda" if gpu else "cpu")
    reporter = workload.Reporter(work)
    for step in itertools.count():
        start = time.perf_counter()
        tokens, sampled = roll_out(model, work, step)
        seconds, memory = time.perf_counter() - start, gpu and torch.cuda.max_memory_allocated()
        if reporter.step(rollout=seconds, update=None, tokens=tokens, sampled=sampled, memory=memory):
            return


if __name__ == "__main__":
    main()
