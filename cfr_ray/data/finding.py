"""From a file or a folder to its training and test sources."""

import re
from dataclasses import dataclass, replace

from cfr_ray.data import hub_data
from cfr_ray.data.advice import not_questions_and_answers
from cfr_ray.data.containers.compression import unpacked_name
from cfr_ray.data.containers.formats import READERS, is_data
from cfr_ray.data.images import SUFFIXES as IMAGE_SUFFIXES
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles, Source, Sources
from cfr_ray.data.splits import HELD_OUT, SHARD, TRAIN, SplitName, kind_of, split_name
from cfr_ray.errors import DataError

_NOT_ROWS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")
_SURELY_HELD_OUT = ("test", "val", "validation", "valid")
_COCO_BOX_KEYS = (b'"image_id"', b'"category_id"', b'"bbox"')
_TAIL_BYTES = 2**20
_MAX_DEPTH = 4


def find_files(location: Location) -> DomainFiles:
    try:
        found = _find(hub_data.download(location) if location.scheme == "hf" else location)
    except OSError as error:
        raise DataError(f"{location}: cannot be read ({error}).") from None
    return replace(found, location=location)


@dataclass(frozen=True)
class _Folder:
    location: Location
    data: list[Location]
    folders: list[Location]
    has_images: bool

    @classmethod
    def at(cls, location: Location) -> "_Folder":
        files, folders = location.entries()
        data = {file for file in files if is_data(file) and file.name not in _NOT_ROWS}
        if any(file.suffix == ".arrow" for file in data):  # As `save_to_disk` leaves it.
            data = {f for f in data if f.name != "state.json" and not f.name.startswith("cache-")}
        twins = {file for file in data if unpacked_name(file) in data - {file}}
        images = {file.stem for file in files if file.suffix in IMAGE_SUFFIXES}
        return cls(
            location, sorted(data - twins - _label_files(data, images)), folders, bool(images)
        )

    def splits(self) -> list[tuple[SplitName, list[Location]]]:
        """The files, then the folders, that are named as splits. Shards go together."""
        groups: dict[tuple[SplitName, Location | None], list[Location]] = {}
        for file in self.data:
            if name := split_name(_stem(file)):
                groups.setdefault((name, None), []).append(file)
        for folder in self.folders:
            if name := split_name(folder.name):
                groups[name, folder] = [folder]
        return [(name, entries) for (name, _), entries in groups.items()]

    def sources(self, entries: list[Location]) -> Sources:
        if entries[0] in self.folders:
            return _contents(_Folder.at(entries[0]))
        whole = any(not re.search(r"\d", _stem(file)) for file in entries)
        if len(entries) > 1 and (whole or len({unpacked_name(f).suffix for f in entries}) > 1):
            names = " and ".join(file.name for file in entries)
            raise DataError(f"{self.location}: has {names}. Keep one, or name the file to use.")
        return tuple(map(Source, entries))

    def metadata(self) -> Sources:
        named = [f for f in self.data if re.fullmatch(f"metadata{SHARD}", _stem(f), re.IGNORECASE)]
        return self.sources(named) if named else ()


def _stem(file: Location) -> str:
    return unpacked_name(file).stem


def _label_files(data: set[Location], image_stems: set[str]) -> set[Location]:
    """The JSON files, where most images have one of their own name."""
    files = {file for file in data if file.suffix == ".json"}
    files -= {f for f in files if f.stem == "metadata" or (f.stem.isalpha() and kind_of(f.stem))}
    labelled = image_stems & {stem for f in files for stem in (f.stem, f.stem.rpartition(".")[0])}
    return files if labelled and 2 * len(labelled) >= len(image_stems) else set()


def _refuse_coco_folder(top: _Folder) -> None:
    """COCO's image folders are named as splits, and their annotations are in a folder apart."""
    for folder in (each for each in top.folders if each.name.lower() == "annotations"):
        files = [file for file in _Folder.at(folder).data if file.suffix == ".json"]
        if captions := [file for file in files if file.name.startswith("captions")]:
            path = f"{folder.name}/{captions[0].name}"
            raise DataError(f"{top.location}: has COCO's captions. Add {path} to the path.")
        for file in filter(_holds_coco_boxes, files[:3]):
            evidence = f"{folder.name}/{file.name} holds COCO's boxes"
            raise DataError(f"{top.location}: {not_questions_and_answers('detection', evidence)}.")


def _holds_coco_boxes(file: Location) -> bool:
    """The annotations come after the images, so the end of the file tells."""
    with file.open() as content:
        content.seek(max(0, content.size() - _TAIL_BYTES))
        tail = content.read()
    return all(key in tail for key in _COCO_BOX_KEYS)


def _find(location: Location, depth: int = 0) -> DomainFiles:
    if location.is_file():
        if not is_data(location):
            raise DataError(f"{location}: not a data file. Use {', '.join(READERS)}.")
        return DomainFiles(location, (Source(location),))
    if not location.is_folder():
        raise DataError(f"{location}: no such file or folder.")
    top = _Folder.at(location)
    if not top.data:
        _refuse_coco_folder(top)
    has_train_file = any(_is_plain_train(n) and e[0] in top.data for n, e in top.splits())
    if not has_train_file and (metadata := top.metadata()):
        return _with_metadata(top, metadata)
    places = [top, *(_Folder.at(f) for f in top.folders if f.name.lower() == "data")]
    for plainly in (True, False):
        for folder in places:
            if found := _by_split(folder, plainly=plainly):
                return found
    if not top.data and depth < _MAX_DEPTH and (inner := _inner(top)):
        return _find(inner, depth + 1)
    if any(name.exact and name.word in _SURELY_HELD_OUT for name, _ in top.splits()):
        raise DataError(f"{location}: has test rows, but no train.* file or train folder.")
    return DomainFiles(location, _contents(top))


def _is_plain_train(name: SplitName) -> bool:
    return name.exact and name.word == TRAIN


def _with_metadata(top: _Folder, metadata: Sources) -> DomainFiles:
    """One file describes the images of all splits, each in its folder."""
    held = sorted((n.rank, e[0].name.lower()) for n, e in top.splits() if e[0] in top.folders)
    folders = ["", *(name for _, name in held if kind_of(name) in HELD_OUT)]
    train, *tests = (tuple(replace(s, split=name) for s in metadata) for name in folders)
    unread = [file.name for file in top.data if Source(file) not in metadata]
    return DomainFiles(top.location, train, tuple(tests), tuple(unread))


def _by_split(folder: _Folder, *, plainly: bool) -> DomainFiles | None:
    """With `plainly`, training rows are named `train`, and otherwise like `vqa_training`."""
    splits = folder.splits()
    trains = [(n, e) for n, e in splits if n.kind == TRAIN and _is_plain_train(n) == plainly]
    if not plainly:
        trains = [(n, e) for n, e in trains if (e[0] in folder.data) == bool(folder.data)]
        if len(trains) > 1 and folder.data:
            names = " and ".join(entries[0].name for _, entries in trains)
            raise DataError(f"{folder.location}: has {names}. Name the one to use.")
    for name, entries in trains:
        in_folders = entries[0] in folder.folders
        partners = [(n, e) for n, e in splits if n.kind != TRAIN and n.rest == name.rest]
        if in_folders and not partners and len(folder.folders) > 1 and _is_class(entries[0]):
            continue
        train, tests, used = folder.sources(entries), {}, list(entries)
        for other, held in sorted(partners, key=lambda pair: (pair[0].rank, not pair[0].exact)):
            # Beside a training file, most folders only hold its images.
            fits = held[0] in folder.data or in_folders or other.word in _SURELY_HELD_OUT
            if fits and other.word not in tests and (sources := _if_any(folder, held)):
                tests[other.word] = sources
                used += held
        beside = folder.data + folder.folders * train[0].is_tree
        unread = tuple(entry.name for entry in beside if entry not in used)
        return DomainFiles(folder.location, train, tuple(tests.values()), unread)
    return None


def _if_any(folder: _Folder, entries: list[Location]) -> Sources:
    if entries[0] in folder.folders:
        inner = _Folder.at(entries[0])
        if not (inner.data or inner.folders or inner.has_images):
            return ()
    return folder.sources(entries)


def _is_class(location: Location) -> bool:
    """Such as pictures of trains."""
    folder = _Folder.at(location)
    return folder.has_images and not (folder.data or folder.folders)


def _inner(top: _Folder) -> Location | None:
    """The only folder, where an archive or the hub has put the splits one level down."""
    for location in top.folders[:3]:
        folder = _Folder.at(location)
        trains = [entries[0] for name, entries in folder.splits() if name.kind == TRAIN]
        if len(top.folders) == 1 and not top.has_images and (trains or folder.data):
            return location
        if any(entry in folder.data for entry in trains):
            names = ", ".join(each.name for each in top.folders[:20])
            raise DataError(
                f"{top.location}: has several data sets ({names}). Add one to the path."
            )
    return None


def _contents(folder: _Folder) -> Sources:
    """The rows of a folder that is one split."""
    location, data = folder.location, folder.data
    if metadata := folder.metadata():
        return metadata
    if len(folder.folders) > 1 and data:
        raise DataError(
            f"{location}: has both folders and {data[0].name}. Name the data file to use, or move "
            "it away if the folders are classes."
        )
    if len({re.sub(r"\d+", "", file.name) for file in data}) > 1:
        names = ", ".join(file.name for file in data[:5])
        raise DataError(f"{location}: has several data files ({names}). Name the one to use.")
    if data:
        return tuple(map(Source, data))
    if [each.name for each in folder.folders] == [location.name] and not folder.has_images:
        return _contents(_Folder.at(folder.folders[0]))  # Unpacking put it inside itself.
    if folder.folders or folder.has_images:
        return (Source(location, is_tree=True),)
    raise DataError(f"{location}: has no train.* file, metadata.* file or class folders.")
