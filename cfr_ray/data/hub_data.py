"""A data set on the Hugging Face hub."""

import glob
import re

from cfr_ray.data.hub_errors import reason_for
from cfr_ray.data.location import Location
from cfr_ray.errors import DataError

_PATH = re.compile(r"datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?")


def download(location: Location) -> Location:
    """Fetch it, or the part that the path names, into the hub's cache. No script of it is run."""
    import huggingface_hub

    if not (match := _PATH.fullmatch(location.path)) or ".." in location.path.split("/"):
        raise DataError(f"{location}: expected hf://datasets/OWNER/NAME[@REVISION][/FOLDER].")
    repository, revision, part = match.groups()
    try:
        folder = huggingface_hub.snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            allow_patterns=part and [glob.escape(part), f"{glob.escape(part)}/*"],
        )
    except (OSError, ValueError) as error:
        raise DataError(
            f"{location}: the hub refuses to download it ({reason_for(error)})."
        ) from None
    return Location.of(folder) / (part or "")
