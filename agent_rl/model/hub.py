"""Finds a model in a folder or on the Hugging Face hub."""

import fnmatch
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
# What a model that sees or hears needs too.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

# How long to wait for the hub before settling for the cache.
_TIMEOUT_SECONDS = 10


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
    return _architecture(folder, str(folder))


def _architecture(folder: epath.Path, name: str) -> Architecture:
    config = read_json(folder / "config.json")
    try:
        return Architecture.from_config(config)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _download(name: str, weights: bool) -> epath.Path:
    import huggingface_hub as hub  # Slow to import, and folders do not need it.

    try:
        return _fetch(name, weights)
    except UsageError:
        raise
    except hub.errors.HFValidationError:
        raise _not_found(name) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str):
            folder = epath.Path(config).parent
            if not weights or all((folder / file).exists() for file in weight_files(folder)):
                return folder
        if isinstance(error, hub.errors.GatedRepoError):
            raise UsageError(
                f"{name} is gated. Accept its licence at https://huggingface.co/{name} "
                "and run `hf auth login`."
            ) from None
        if isinstance(error, hub.errors.RepositoryNotFoundError):
            raise _not_found(name) from None
        reason = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        raise UsageError(
            f"{name} is not a folder or in the cache, and downloading it failed ({reason}). "
            "Check the name, the network, HF_HUB_OFFLINE and the free disk space, or give a local folder."
        ) from None


def _fetch(name: str, weights: bool) -> epath.Path:
    """Downloads the files that are needed and not yet cached, all from one revision."""
    import huggingface_hub as hub

    info = hub.model_info(name, timeout=_TIMEOUT_SECONDS)
    listed = [file.rfilename for file in info.siblings or ()]
    if "config.json" not in listed:
        raise UsageError(f"{name} has no config.json. Use a whole model in the transformers format.")
    # The config comes first, so that an unsupported model is refused before its gigabytes arrive.
    folder = epath.Path(hub.hf_hub_download(name, "config.json")).parent
    _architecture(folder, name)

    def fetch(*patterns: str) -> None:
        wanted = [file for pattern in patterns for file in fnmatch.filter(listed, pattern)]
        if missing := [file for file in wanted if not (folder / file).exists()]:
            hub.snapshot_download(name, revision=folder.name, allow_patterns=missing)

    if weights and SINGLE_FILE not in listed and INDEX_FILE not in listed:
        if fnmatch.filter(listed, "*.bin"):
            raise only_pickles(name)
        raise UsageError(f"{name} has no {SINGLE_FILE}. Use a model with weights in the transformers format.")
    fetch(*TOKENIZER_FILES, *PROCESSOR_FILES, "chooser.json", "policy.json")
    if weights:
        fetch(SINGLE_FILE if SINGLE_FILE in listed else INDEX_FILE)
        fetch(*weight_files(folder))
    return folder


def _not_found(name: str) -> UsageError:
    return UsageError(
        f"{name!r} is neither a folder nor a model on the Hugging Face hub. "
        "Check the spelling, or run `hf auth login` if the model is private."
    )
