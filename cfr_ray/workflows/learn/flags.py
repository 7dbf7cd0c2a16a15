"""The flags of `learn`, and the adapter that `--adapter` names."""

from dataclasses import dataclass

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.loaded_model import LoadedModel

_CONFIG, _WEIGHTS, _OLD_WEIGHTS = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_ADAPTER = (_CONFIG, _WEIGHTS, _OLD_WEIGHTS, "non_lora_trainables.bin", "mm_projector.bin")


@dataclass(frozen=True)
class LearnFlags:
    replace: bool = False
    extend: bool = False
    skip_bad_rows: bool = False
    adapter: Files | None = None
    new_answers: bool = False
    """Whether `extend` may add a label that looks like a slip for a known one."""
    logged: tuple[float, float] | None = None
    """If a server took the rows from its log: the times of the first line and of the last."""

    def check(self, domains: int) -> None:
        if self.extend and (self.replace or self.adapter):
            raise InputError("--extend goes with neither --replace nor --adapter.")
        if self.new_answers and not self.extend:
            raise InputError("--new-answers goes only with --extend.")
        if self.adapter and domains > 1:
            raise InputError("--adapter enrols one expert, so give one domain.")


def read_adapter(folder: Location) -> Files:
    """Read an adapter's config, its LoRA weights, and any others that were trained with them."""
    try:
        files = {file.name: file.read() for file in folder.entries()[0] if file.name in _ADAPTER}
    except OSError:
        files = {}
    if _WEIGHTS in files:
        files.pop(_OLD_WEIGHTS, None)
    if _CONFIG not in files or files.keys().isdisjoint((_WEIGHTS, _OLD_WEIGHTS)):
        raise InputError(f"--adapter {folder}: expected a folder with {_CONFIG} and {_WEIGHTS}.")
    return files


def import_adapter(context: Context, settings: Settings, files: Files) -> tuple[Files, list[str]]:
    """Check an adapter against the backbone. Return it in the method's form, and warnings."""
    found: tuple[Files, list[str]]
    (found,) = context.executor.stream(settings, [_ImportAdapter(files)])
    return found


@dataclass(frozen=True)
class _ImportAdapter:
    files: Files

    def run(self, model: LoadedModel) -> tuple[Files, list[str]]:
        return model.method.import_adapter(self.files)
