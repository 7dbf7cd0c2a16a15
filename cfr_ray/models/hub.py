"""Finding, pinning and loading a pretrained model.

A model on the hub is pinned by its commit, and one in a folder by a digest of its weights.
Either is stored as the model's revision.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.hub_errors import reason_for
from cfr_ray.errors import SettingsError
from cfr_ray.models.weights_digest import is_digest, weights_digest

if TYPE_CHECKING:
    from cfr_ray.config.settings import BackboneSettings, RouterSettings

_COMMIT = re.compile("[0-9a-f]{40}")
_EMBEDDER_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]
_WEIGHT_FILES = "model*.safetensors", "pytorch_model*.bin"
"""transformers takes the first kind that a model has."""


@dataclass(frozen=True)
class ModelSource:
    """The backbone or an embedder, as the settings name it."""

    model: str
    revision: str | None
    setting: str
    revision_setting: str
    variable: str
    """The environment variable that names a copy, for a machine with no hub or other paths."""

    @classmethod
    def of_backbone(cls, backbone: BackboneSettings) -> ModelSource:
        names = "backbone.model", "backbone.revision", "CFR_BACKBONE_FOLDER"
        return cls(backbone.model, backbone.revision, *names)

    @classmethod
    def of_embedder(cls, router: RouterSettings, key: str) -> ModelSource:
        """`key` is `text_embedder` or `image_embedder`."""
        names = f"router.{key}", f"router.{key}_revision", f"CFR_{key.upper()}_FOLDER"
        return cls(router.embedders[key], router.embedders[f"{key}_revision"], *names)

    @property
    def copy(self) -> Path | None:
        folder = os.environ.get(self.variable)
        return Path(folder).expanduser() if folder else None

    def pinned(self, fetch: list[str] | None = None) -> tuple[str, str | None]:
        """Return a name and a revision that mean the same on a later day, from another folder.

        The files that match `fetch` are downloaded now, unless there is a copy.
        """
        copy, folder = self.copy, Path(self.model).expanduser()
        if folder.is_dir():
            digest = self.digest(folder)
            if self.revision not in (None, digest, _recorded_commit(folder)):
                raise SettingsError(
                    f"{self.revision_setting}: {self.model} is a folder, which is pinned by the "
                    f"weights that it holds now, not by {self.revision}. Leave this setting out."
                )
            return str(folder.resolve()), digest
        if copy is None:
            return self.model, self._commit_on_hub(fetch)
        if _COMMIT.fullmatch(self.revision or ""):
            return self.model, self.revision
        try:
            return self.model, _recorded_commit(copy) or self._commit_on_hub(None)
        except SettingsError as error:
            if not (copy / "config.json").is_file():
                raise SettingsError(
                    f"{error} {self.variable}: {copy} has no config.json."
                ) from None
            return self.model, self.digest(copy)

    def digest(self, folder: Path) -> str | None:
        try:
            return weights_digest(folder)
        except OSError as error:
            raise SettingsError(f"{self.setting}: cannot read its weights ({error}).") from None

    def from_cache(self, files: Iterable[str]) -> ModelSource:
        """Return the model as a folder of the hub's local cache, if that has all of these files."""
        if self.copy or not _COMMIT.fullmatch(self.revision or ""):
            return self
        find = huggingface_hub.try_to_load_from_cache
        found = [find(self.model, file, revision=self.revision) for file in files]
        if all(isinstance(path, str) for path in found):
            return replace(self, model=str(Path(str(found[0])).parent))
        return self

    def download_weights(self) -> None:
        """Put a hub model's weights in the local cache. `load` reports whatever goes wrong."""
        if self.copy or is_digest(self.revision) or Path(self.model).is_dir():
            return
        with suppress(OSError, ValueError), huggingface_hub.utils.disable_progress_bars():
            for files in _WEIGHT_FILES:
                snapshot = huggingface_hub.snapshot_download(
                    self.model, revision=self.revision, allow_patterns=files
                )
                if any(Path(snapshot).glob(files)):
                    return

    def load(self, loader: Any, **options: Any) -> Any:
        """Call `loader.from_pretrained`, never running code from the model's repository."""
        import transformers  # It imports torch, which a process that only pins has no need of.

        if not is_verbose():
            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
        copy = self.copy
        where, model = (self.variable, str(copy)) if copy else (self.setting, self.model)
        self._refuse_other_weights(where, Path(model))
        revision = hub_revision(self.revision) or "main"
        try:
            return loader.from_pretrained(
                model, revision=revision, trust_remote_code=False, **options
            )
        except (OSError, ValueError, ImportError) as error:
            raise SettingsError(f"{where}: cannot load {model} ({reason_for(error)}).") from error

    def _refuse_other_weights(self, where: str, folder: Path) -> None:
        if not is_digest(self.revision):
            commit = _recorded_commit(folder) if self.copy and self.revision else None
            if commit not in (None, self.revision):
                download = ["hf", "download", self.model, "--revision", str(self.revision)]
                raise SettingsError(
                    f"{where}: {folder} holds commit {commit}, and this agent was taught on "
                    f"another. To fetch it: {shlex.join([*download, '--local-dir', str(folder)])}"
                )
        elif not folder.is_dir():
            raise SettingsError(
                f"{where}: cannot load {folder}. This agent was taught on a model in a folder, "
                f"and that folder is missing. Set {self.variable} to a copy of it."
            )
        # A folder with no weights still gives a tokenizer, which is all that `--upstream` needs.
        elif self.digest(folder) not in (None, self.revision):
            raise SettingsError(
                f"{where}: the weights in {folder} are not those that this agent was taught on, "
                f"so its answers would be wrong. Put them back, or set {self.variable} to a copy "
                "of them. To learn its domains again on the new weights, run: "
                + cfr_command(
                    "upgrade", "--to", "NEW_AGENT", "--set", f"{self.revision_setting}=null"
                )
            )

    def _commit_on_hub(self, fetch: list[str] | None) -> str:
        """If the hub is out of reach, its local cache answers."""
        model, revision = self.model, self.revision
        try:
            config = huggingface_hub.hf_hub_download(model, "config.json", revision=revision)
            snapshot = Path(config).parent  # The cache keeps files under snapshots/<commit>/.
            if fetch and not any(snapshot.glob("*.safetensors")):
                with huggingface_hub.utils.disable_progress_bars():
                    huggingface_hub.snapshot_download(
                        model, revision=revision, allow_patterns=fetch
                    )
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"{self.setting}: {model} is neither a folder nor a model that the Hugging Face "
                f"hub offers ({reason_for(error)})."
            ) from None
        return snapshot.name


def hub_revision(revision: str | None) -> str | None:
    """Return the revision to pass to other tools, which do not know our digests."""
    return None if is_digest(revision) else revision


def pin(backbone: BackboneSettings) -> BackboneSettings:
    model, revision = ModelSource.of_backbone(backbone).pinned()
    return backbone.model_copy(update={"model": model, "revision": revision})


def pin_embedder(router: RouterSettings, key: str) -> RouterSettings:
    """Pin an embedder and fetch it now, since a later domain may be learned with no hub."""
    source = ModelSource.of_embedder(router, key)
    try:
        model, revision = source.pinned(_EMBEDDER_FILES)
    except SettingsError as error:
        raise SettingsError(
            f"{error}\nAn agent keeps the embedders that it begins with, so nothing was learned. "
            "Do one of these:\n"
            "  Try again when the hub can be reached.\n"
            f"  Name a local copy, with --set {source.setting}=FOLDER or {source.variable}.\n"
            f"  Pass --set {source.setting}=null to use the backbone in its place, for good. "
            "Routing and heads are then slower and much less accurate."
        ) from None
    return router.model_copy(update={key: model, f"{key}_revision": revision})


def pretrained(loader: Any, backbone: BackboneSettings, **options: Any) -> Any:
    return ModelSource.of_backbone(backbone).load(loader, **options)


def _recorded_commit(folder: Path) -> str | None:
    """Return the commit that `hf download` recorded in a folder, or named it after."""
    recorded = ""
    with suppress(OSError):
        metadata = folder / ".cache/huggingface/download/config.json.metadata"
        recorded = metadata.read_text().partition("\n")[0]
    return next(filter(_COMMIT.fullmatch, (recorded, folder.resolve().name)), None)
