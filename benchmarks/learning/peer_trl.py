"""TRL's `GRPOTrainer`, with float32 weights and, for bfloat16, its mixed precision."""

import json
import statistics
import tempfile
import time

import datasets
import torch
import transformers
import trl

from benchmarks.learning import job as jobs

_MICRO_BATCH = 8
_EVALUATION_BATCH = 64


def prompt(entry: dict) -> list[dict]:
    return [{"role": "user", "content": entry["question"]}]


class Recorder(transformers.TrainerCallback):
    def __init__(self, job: jobs.Job):
        self._job, self.result = job, jobs.Result()

    def reward(self, completions: list, answer: list[str], **_) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        rewards = [jobs.reward(reply[0]["content"], {"answer": right}) for reply, right in pairs]
        self.result.rewards.append(statistics.mean(rewards))
        return rewards

    def on_train_begin(self, args, state, control, model, processing_class, **_) -> None:
        self._evaluate(0, model, processing_class)

    def on_step_begin(self, args, state, control, **_) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, args, state, control, model, processing_class, **_) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.result.seconds.append(time.perf_counter() - self._start)
        if state.global_step % self._job.every == 0 or state.global_step == self._job.steps:
            self._evaluate(state.global_step, model, processing_class)

    def _evaluate(self, step: int, model, tokenizer) -> None:
        """The trainer has wrapped the model's forward pass, so this is the policy that it samples from."""
        entries, replies = jobs.questions()[self._job.split], []
        model.eval()
        for first in range(0, len(entries), _EVALUATION_BATCH):
            prompts = [prompt(entry) for entry in entries[first : first + _EVALUATION_BATCH]]
            texts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
            inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
            ids = model.generate(
                **inputs, do_sample=False, max_new_tokens=self._job.reply_tokens, use_cache=True
            )
            replies += tokenizer.batch_decode(
                ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        model.train()
        self.result.replies[step] = replies


def train(job: jobs.Job, folder: str) -> jobs.Result:
    recorder, episodes = Recorder(job), job.tasks * job.group_size
    config = trl.GRPOConfig(
        folder,
        seed=job.seed,
        model_init_kwargs={"dtype": "float32"},
        bf16=job.dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        per_device_train_batch_size=_MICRO_BATCH,
        gradient_accumulation_steps=episodes // _MICRO_BATCH,
        num_generations=job.group_size,
        max_completion_length=job.reply_tokens,
        shuffle_dataset=False,
        max_steps=job.steps,
        learning_rate=job.learning_rate,
        # These three are agent_rl's defaults. In the other settings the two agree as they come.
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        epsilon_high=0.28,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": prompt(entry), "answer": entry["answer"]} for entry in jobs.training_questions(job)]
    dataset = datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(job.model, recorder.reward, config, dataset, callbacks=[recorder]).train()
    return recorder.result


if __name__ == "__main__":
    job, out = jobs.read()
    with tempfile.TemporaryDirectory() as folder:
        out.write_text(json.dumps(vars(train(job, folder))))
