"""Finding, pinning and loading a pretrained model."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub

from cfr_ray.config.settings import BackboneSettings
from cfr_ray.config.verbosity import is_verbose
from cfr_ray.errors import SettingsError


def pin(backbone: BackboneSettings) -> BackboneSettings:
    """Name the model so that it means the same on a later day, from another folder."""
    if (folder := Path(backbone.model).expanduser()).is_dir():
        return backbone.model_copy(update={"model": str(folder.resolve()), "revision": None})
    try:
        config = huggingface_hub.hf_hub_download(
            backbone.model, "config.json", revision=backbone.revision
        )
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"backbone.model: {backbone.model} is neither a folder nor a model that the "
            f"Hugging Face hub gives out ({_first_line(error)})."
        ) from None
    # The hub's cache keeps files under snapshots/<commit>/.
    return backbone.model_copy(update={"revision": Path(config).parent.name})


def pretrained(loader: Any, backbone: BackboneSettings, **options: Any) -> Any:
    """Call `loader.from_pretrained`, never running code from the model's repository."""
    import transformers  # It imports torch, which a process that only pins has no need of.

    if not is_verbose():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    # A copy of the same backbone, for a machine with no hub or with the folder elsewhere.
    model = os.environ.get("CFR_BACKBONE_FOLDER") or backbone.model
    try:
        return loader.from_pretrained(
            model, revision=backbone.revision or "main", trust_remote_code=False, **options
        )
    except (OSError, ValueError, ImportError) as error:
        raise SettingsError(
            f"backbone.model: cannot load {model} ({_first_line(error)})."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
