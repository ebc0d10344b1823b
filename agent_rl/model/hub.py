"""Finds a model in a folder or on the Hugging Face hub."""

import os
import re

from etils import epath

from agent_rl.errors import UsageError
from agent_rl.model.architecture import Architecture
from agent_rl.model.loading import checked_tensors
from agent_rl.model.tensors import INDEX_FILE, SINGLE_FILE, only_pickles, read_json, weight_files

# What travels with the weights, besides config.json.
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "additional_chat_templates/*.jinja",
)


def locate(name_or_folder: epath.PathLike, weights: bool = True) -> epath.Path:
    """The checked folder of a supported model. With `weights=False`, its config and tokenizer suffice."""
    name = os.fspath(name_or_folder)
    folder = epath.Path(os.path.expanduser(name))
    if not name or not folder.is_dir():
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise UsageError(
                f"{name!r} is not a folder. Give a model's folder, or a hub name like owner/model."
            )
        folder = _download(name, weights)
    arch = read_architecture(folder)
    if weights:
        checked_tensors(folder, arch)
    return folder


def read_architecture(folder: epath.PathLike) -> Architecture:
    """The architecture in a folder's `config.json`."""
    folder = epath.Path(folder)
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise UsageError(f"{folder} holds an adapter, not a whole model. Merge it into its base first.")
        raise UsageError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    config = read_json(folder / "config.json")
    try:
        return Architecture.from_config(config)
    except UsageError as error:
        raise UsageError(f"{folder}: {error}") from None


def _download(name: str, weights: bool) -> epath.Path:
    import huggingface_hub  # Slow to import, and folders do not need it.

    folder = epath.Path(
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json", INDEX_FILE, *TOKENIZER_FILES])
    )
    read_architecture(folder)
    if weights:
        huggingface_hub.snapshot_download(name, allow_patterns=weight_files(folder))
    return folder
