"""A release as a plain folder: PEFT adapters by name, the router and the manifest."""

import json
import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError, NotFoundError, StorageError
from cfr_ray.registry.artifacts import Artifacts, DiskShelf, checksum
from cfr_ray.registry.home import EXPORT_FILE
from cfr_ray.registry.manifest import MANIFEST_FILE, Manifest, Release
from cfr_ray.registry.migration import Surroundings


def _folders(manifest: Manifest) -> dict[str, str]:
    """What answering needs, by folder. Moments and test records stay behind."""
    folders = {f"experts/{domain.name}": domain.expert for domain in manifest.domains}
    folders |= {
        f"answering/{d.name}": d.readout for d in manifest.domains if d.readout and d.is_trained
    }
    return (
        folders
        | {"router": manifest.router}
        | ({"shared": manifest.shared} if manifest.shared else {})
    )


def write_export(release: Release, agent: str, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder.")
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    router = release.router()  # If it is solved again, its last bits may differ.
    checksums = {"router": checksum(router.dump()), "router_sha256": router.sha256}
    manifest = release.manifest.model_copy(update=checksums)
    try:
        for folder, digest in _folders(manifest).items():
            files = router.dump() if folder == "router" else release.artifacts.read(digest, folder)
            DiskShelf(draft).write(folder, files)
        (draft / MANIFEST_FILE).write_bytes(manifest.dump()[MANIFEST_FILE])
        (draft / EXPORT_FILE).write_text(json.dumps({"agent": agent, "release": release.number}))
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@dataclass(frozen=True)
class _NamedShelf(DiskShelf):
    """Finds an artifact's folder by its checksum."""

    folders: dict[str, str]

    def read(self, path: str) -> Files:
        if (folder := self.folders.get(path.rpartition("/")[2])) is None:
            raise InputError(f"{self.root} is an export, which holds no moments or test records.")
        return super().read(folder)


@dataclass(frozen=True)
class Export:
    """Its one release stands for every alias."""

    folder: Path

    def aliases(self) -> dict[str, int]:
        try:
            number = int(json.loads((self.folder / EXPORT_FILE).read_bytes())["release"])
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self.folder / EXPORT_FILE} is damaged: {error!r}") from None
        return {"champion": number, "challenger": number}

    def number(self, reference: int | str) -> int:
        aliases = self.aliases()
        if str(reference) not in (*aliases, str(aliases["champion"])):
            raise NotFoundError(f"{self.folder} holds release {aliases['champion']} only.")
        return aliases["champion"]

    def release(self, reference: int | str) -> Release:
        files = {MANIFEST_FILE: (self.folder / MANIFEST_FILE).read_bytes()}
        folders = {digest: folder for folder, digest in _folders(Manifest.load(files)).items()}
        artifacts = Artifacts(_NamedShelf(self.folder, folders), "")
        manifest = Manifest.load(files, Surroundings(partial(artifacts.read, what="an artifact")))
        return Release(self.number(reference), manifest, artifacts, is_export=True)
