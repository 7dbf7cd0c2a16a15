"""An index of checked rows: hashes of what each says and shows, and where its sample is."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.data.sample_blocks import Block, StoredSamples
from cfr_ray.data.shards import Shard

ROW = np.dtype(
    [
        ("prompt", np.uint64),  # A hash of its turns and images.
        ("answer", np.uint64),
        ("subject", np.uint64),  # A hash of its first image, or of its prompt if it has none.
        ("images", np.uint8),
        ("model_labelled", np.bool_),
        ("block", np.uint32),
        ("position", np.uint32),
    ]
)
_SHARD_ROWS = 128
_SHARD_IMAGES = 32


def subject_of(digest: bytes) -> int:
    return int.from_bytes(digest[:8])


def index_entry(sample: Sample, digests: Sequence[bytes], position: int) -> tuple[int, ...]:
    """A `ROW`, whose block number is still to be set."""
    tools = [sample.tools] if sample.tools else []
    prompt = _hash([_content(turn) for turn in sample.turns], digests, *tools)
    subject = subject_of(digests[0]) if digests else prompt
    return prompt, _hash(sample.answers), subject, len(digests), sample.model_labelled, 0, position


def _content(turn: Turn) -> tuple[object, ...]:
    """Stored fingerprints depend on this form. Calls' ids are arbitrary, and are left out."""
    said = (turn.role, turn.parts) if turn.learned else (turn.role, turn.parts, False)
    return (*said, *((call.name, call.arguments) for call in turn.calls))


def _hash(*pieces: object) -> int:
    return subject_of(hashlib.sha256(repr(pieces).encode()).digest())


@dataclass(frozen=True, eq=False)
class Rows:
    index: np.ndarray
    """A `ROW` for each, in file order."""
    blocks: Sequence[Block]
    links: Sequence[tuple[int, int]] = field(default=(), repr=False)
    """Pairs of images that are in one row."""
    local: bool = True
    """Whether the image files may be on this machine's disk, where other nodes cannot see them."""

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @property
    def samples(self) -> StoredSamples:
        numbers = self.index["block"]
        blocks = {number: self.blocks[number] for number in np.unique(numbers).tolist()}
        return StoredSamples(blocks, np.stack([numbers, self.index["position"]], 1))

    @property
    def prompts(self) -> np.ndarray:
        return self.index["prompt"]

    @property
    def answers(self) -> np.ndarray:
        return self.index["answer"]

    @property
    def subjects(self) -> np.ndarray:
        return self.index["subject"]

    @property
    def out_of_scope(self) -> np.ndarray:
        """A mask of the rows that should be refused."""
        return self.answering(OUT_OF_SCOPE)

    def answering(self, answer: str) -> np.ndarray:
        """A mask of the rows that have this answer and no other."""
        return np.asarray(self.answers == np.uint64(_hash((answer,))))

    @property
    def model_labelled(self) -> int:
        """How many of the answers a model gave."""
        return int(self.index["model_labelled"].sum())

    @property
    def has_images(self) -> bool:
        return bool(self.index["images"].any())

    @property
    def distinct_images(self) -> int:
        """Rows with the same first image are taken to share the others too."""
        first = np.unique(self.subjects, return_index=True)[1]
        return int(self.index["images"][first].sum())

    @property
    def checksum(self) -> str:
        """Of what the rows say and show, whatever their file's format or place."""
        content = np.stack([self.prompts, self.answers]).astype("<u8")
        return hashlib.sha256(content.tobytes()).hexdigest()

    def take(self, positions: Sequence[int] | np.ndarray) -> "Rows":
        return replace(self, index=self.index[positions])

    def hold_out(self, share: float) -> tuple["Rows", "Rows"]:
        """Split off about this share. Rows of one image, or of one prompt, stay together."""
        held = self.held_out(share)
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def held_out(self, share: float) -> np.ndarray:
        """The same, as a mask."""
        groups = self._groups()
        keys, sizes = np.unique(groups, return_counts=True)  # Hashes sort in no meaningful order.
        count = int(np.abs(sizes.cumsum() - share * len(self)).argmin()) + 1
        return np.isin(groups, keys[: min(count, len(keys) - 1)])

    def shards(self) -> list[Shard]:
        """Cut into shards by content alone, with the rows of one image in one shard."""
        _, first, inverse = np.unique(self.subjects, return_index=True, return_inverse=True)
        order = np.argsort(first[inverse], kind="stable")
        cuts, previous, images = [0], None, 0
        for at, (subject, count) in enumerate(self.index[order][["subject", "images"]].tolist()):
            rows, is_new = at - cuts[-1], subject != previous
            if (
                (rows >= _SHARD_ROWS or images >= _SHARD_IMAGES)
                if is_new
                else rows >= 4 * _SHARD_ROWS
            ):
                cuts.append(at)
                images = 0
            previous, images = subject, images + count * is_new
        parts = ((part, self.take(part)) for part in np.split(order, cuts[1:]) if len(part))
        return [Shard(part, rows.samples, rows.distinct_images) for part, rows in parts]

    def _groups(self) -> np.ndarray:
        """For each row, the lowest of all the subjects that links join to its own."""
        if not len(self.links):
            return np.asarray(self.subjects, np.uint64)
        from scipy.sparse import coo_array, csgraph

        links = np.array([*self.links], np.uint64)
        subjects = np.union1d(links, self.subjects)
        ends = tuple(np.searchsorted(subjects, links.T))
        graph = coo_array((np.ones(len(links)), ends), shape=(len(subjects),) * 2)
        _, group = csgraph.connected_components(graph, directed=False)
        _, first = np.unique(group, return_index=True)  # The subjects are sorted.
        return np.asarray(subjects[first][group[np.searchsorted(subjects, self.subjects)]])
