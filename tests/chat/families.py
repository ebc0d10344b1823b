"""Hugging Face folders with each family's real chat template, on small tokenizers of its kind."""

import functools
import importlib.util
import json
import pathlib

import huggingface_hub
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from agent_rl.chat import train_tokenizer
from agent_rl.episode import Action, ToolCall

QWEN = {
    "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "added": ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"],
    "eos": "<|im_end|>",
    "end": "<|im_end|>",
}
LLAMA = {
    "special": [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|python_tag|>",
    ],
    "bos": "<|begin_of_text|>",
    "eos": "<|eot_id|>",
    "end": "<|eot_id|>",
}
GEMMA = {
    "special": ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
    "added": ["\n", "\n\n"],
    "bos": "<bos>",
    "eos": "<eos>",
    "end": "<end_of_turn>",
    "prefix": "never",
}
GEMMA4 = {
    **GEMMA,
    "special": [
        *("<bos>", "<eos>", "<|think|>", '<|"|>'),
        *(f"<|{name}>" for name in ("turn", "channel", "tool", "tool_call", "tool_response")),
        *(f"<{name}|>" for name in ("turn", "channel", "tool", "tool_call", "tool_response")),
    ],
    "end": "<turn|>",
    "handover": ["<|tool_response>"],
}
MISTRAL = {"special": ["<s>", "</s>"], "bos": "<s>", "eos": "</s>", "end": "</s>"}
MISTRAL_TOOLS = [
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[MODEL_SETTINGS]",
    "[/MODEL_SETTINGS]",
    "[THINK]",
    "[/THINK]",
]

# Keyed by the template's name in the trl package.
FAMILIES = {
    "qwen2": {**QWEN, "added": []},
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "qwen3_instruct_2507": QWEN,
    "qwen3_thinking_2507": QWEN,
    "qwen3_coder": QWEN,
    "qwen3_8": QWEN,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gemma": GEMMA,
    "gemma3": GEMMA,
    "gemma4_v5": GEMMA4,
    "mistral": {**MISTRAL, "prefix": "first"},
    "mistral_v2": {**MISTRAL, "prefix": "first"},
    "mistral_v3": {**MISTRAL, "prefix": "legacy"},
    "mistral_medium_3_5": {**MISTRAL, "special": MISTRAL["special"] + MISTRAL_TOOLS},
}
# Further revisions, which only the tests of their own family play.
REVISIONS = {
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2", "qwen3_8_v2"], QWEN),
    **dict.fromkeys(["qwen3_v2", "qwen3_instruct_2507_v2", "qwen3_coder_v2", "qwen3_coder_next"], QWEN),
    **dict.fromkeys(["gemma4", *(f"gemma4_v{number}" for number in (2, 3, 4, 6, 7, 8, 9, 10))], GEMMA4),
}
NAMES = [*FAMILIES, "smollm2", "tiny"]
NATIVE = [
    "qwen2_5",
    "qwen3",
    "qwen3_instruct_2507",
    "qwen3_thinking_2507",
    "qwen3_coder",
    "qwen3_8",
    "gemma4_v5",
    "llama3_1",
    "llama3_2",
    "mistral_medium_3_5",
]
COMPACT = [name for name in NAMES if name not in NATIVE]

CORPUS = ['Hello there. Find the order of Ann, then refund it.\n\nsystem user assistant {"name": "tool"}'] * 4


def tool(name, description="", required=None, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("find_order", "Finds an order.", customer={"type": "string"}),
    tool("refund", required=["order"], order={"type": "integer"}, notify={"type": "boolean"}),
]
FIND = ToolCall("find_order", {"customer": "Ann"})
REFUND = ToolCall("refund", {"order": 7, "notify": True})


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def assistant(text="", *calls, reasoning="", turn=0):
    return Action(text, calls, reasoning).to_message(turn)


def results(message, *texts):
    pairs = zip(message["tool_calls"], texts, strict=True)
    return [{"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in pairs]


def make_folder(name, folder):
    if name == "smollm2":
        return _smollm2()
    if name == "tiny":
        train_tokenizer(CORPUS, 400, folder)
        return folder
    trl = importlib.util.find_spec("trl")
    path = trl and pathlib.Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    if not path or not path.exists():
        pytest.skip("needs the real chat templates that trl carries: pip install --no-deps trl==1.20.0")
    return write_folder((FAMILIES | REVISIONS)[name], path.read_text(encoding="utf-8"), folder)


def write_folder(family, template, folder):
    tokenizer = _metaspace(family["prefix"]) if "prefix" in family else _byte_level()
    tokenizer.add_special_tokens(family["special"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.get("added", ())])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": family.get("bos"), "eos_token": family["eos"], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@functools.cache
def _smollm2():
    download = functools.partial(
        huggingface_hub.snapshot_download, "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"
    )
    for cached in (True, False):
        try:
            folder = pathlib.Path(download(local_files_only=cached))
        except OSError:
            continue
        if (folder / "tokenizer.json").exists():
            return folder
    pytest.skip("needs the SmolLM2-135M-Instruct tokenizer from the Hugging Face hub")


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def _metaspace(prefix):
    """A tokenizer in the form that transformers converts SentencePiece models to."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(" ".join(CORPUS).split(), trainers.BpeTrainer(show_progress=False))
    model = json.loads(learner.to_str())["model"]
    tokens = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, model["merges"])), byte_fallback=True))
    if prefix == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    strip = [] if prefix == "never" else [decoders.Strip(" ", 1, 0)]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
