"""TRL's `GRPOTrainer`.

Its own tool loop goes on only after a well-formed call, so it cannot play replies of a fixed length.
`roll_out` makes the same calls to the trainer's generation as that loop, and spares it the parsing.
"""

import argparse
import tempfile
import time

import datasets
import torch
import transformers
import trl

from benchmarks.speed import workload


class Bench(transformers.TrainerCallback):
    def __init__(self, work: workload.Workload):
        self._work, self._reporter = work, workload.Reporter(work)

    def roll_out(self, prompts: list[str], trainer: trl.GRPOTrainer) -> dict:
        work, start = self._work, time.perf_counter()
        histories, self._sampled = [workload.ordinary_ids(work.prompt, prompt) for prompt in prompts], 0
        for turn in range(work.turns):
            for index, history in enumerate(histories if turn else ()):
                history += workload.ordinary_ids(work.observation, prompts[index], index, turn)
            replies, *_ = trainer._generate_single_turn(histories, None, {}, 1)
            histories = [history + reply for history, reply in zip(histories, replies, strict=True)]
            self._sampled += sum(map(len, replies))
        self._rollout, self._tokens = time.perf_counter() - start, sum(map(len, histories))
        return {
            "prompt_ids": [history[: work.prompt] for history in histories],
            "completion_ids": [history[work.prompt :] for history in histories],
            "logprobs": None,
            "env_mask": [work.action_mask for _ in histories],
        }

    def reward(self, completions: list, **_) -> list[float]:
        return [workload.reward(index % self._work.group_size) for index in range(len(completions))]

    def on_step_begin(self, args, state, control, **_) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        if gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
        control.should_training_stop = self._reporter.step(
            rollout=self._rollout,
            update=time.perf_counter() - self._start - self._rollout,
            tokens=self._tokens,
            sampled=self._sampled,
            memory=gpu and torch.cuda.max_memory_allocated(),
        )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--micro-batch", type=int, required=True)
    work, flags = workload.parse(parser)
    bench = Bench(work)
    prompts = [f"task {index}" for index in range(work.tasks * (work.repeats + 1))]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            model_init_kwargs={"dtype": "float32"},
            bf16=work.dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            per_device_train_batch_size=flags.micro_batch,
            gradient_accumulation_steps=work.episodes // flags.micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.length - work.prompt,
            generation_kwargs={"max_new_tokens": work.reply, "min_new_tokens": work.reply},
            learning_rate=workload.LEARNING_RATE,
            max_steps=work.repeats + 1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trl.GRPOTrainer(
            work.model,
            bench.reward,
            config,
            datasets.Dataset.from_dict({"prompt": prompts}),
            callbacks=[bench],
            rollout_func=bench.roll_out,
        ).train()


if __name__ == "__main__":
    main()
