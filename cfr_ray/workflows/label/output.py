"""The file that `label` writes, and the journal beside it, which has every answer that was paid."""

import fcntl
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.data.location import Location
from cfr_ray.data.sample import ToolCall, Turn
from cfr_ray.errors import InputError
from cfr_ray.teacher.journal import Journal


class Output:
    """Replaces a file only if `label` wrote it, nobody changed it, and none of its rows is lost."""

    def __init__(self, out: Location) -> None:
        if out.scheme or out.suffix != ".jsonl" or out.is_folder():
            raise InputError(f"--out {out}: give a .jsonl file on this machine.")
        refuse_temporary(Path(out.path), "--out", "Give an absolute path.")
        self.path = Path(out.path)
        self.replies: dict[str, Turn] = {}
        """By the key of their request."""
        self._journal = Journal(self.path.with_name(f".{self.path.name}.journal"))
        self._written: set[str] = set()
        """The checksum of each version of the file."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Read what earlier runs left, and keep other runs out."""
        if not self._journal.path.exists():
            self._refuse_another_file()
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._journal.path.open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"--out {self.path}: another `label` is writing it.") from None
            except OSError as error:
                raise InputError(f"--out {self.path}: cannot be written ({error}).") from None
            stack.callback(self._delete_empty_journal)
            self._read_journal()
            self._refuse_another_file()
            yield

    def keep(self, key: str, reply: Turn) -> None:
        self._journal.add({"key": key, "text": reply.text, "calls": [*map(asdict, reply.calls)]})
        self.replies[key] = reply

    def refuse_to_lose_rows(self, lines: Callable[[], Iterable[bytes]]) -> None:
        """`lines` gives those that this run would write if it asked nothing."""
        if not self.path.exists():
            return
        kept = {*map(hash, lines())}
        with self.path.open("rb") as file:
            lost = sum(hash(line) not in kept for line in file)
        if lost:
            raise InputError(
                f"--out {self.path}: {lost:,} of its rows are from other data, or from another "
                "model, --system or --schema. Give another --out, or delete this file. An answer "
                "that was paid for is then still used, if its row is the same."
            )

    def write(self, lines: Iterable[bytes]) -> int:
        """Put these in the file's place in one step, and return how many they are."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        digest, count = hashlib.sha256(), 0
        try:
            with draft.open("wb") as file:
                for line in lines:
                    file.write(line)
                    digest.update(line)
                    count += 1
            if count:
                self._refuse_another_file()
                self._journal.add({"file": digest.hexdigest()})
                draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        return count

    def _read_journal(self) -> None:
        for entry in self._journal.read():
            if "file" in entry:
                self._written.add(entry["file"])
            else:
                calls = (ToolCall(**call) for call in entry["calls"])
                self.replies[entry["key"]] = Turn.of("assistant", [entry["text"]], calls)

    def _delete_empty_journal(self) -> None:
        if self._journal.path.exists() and not self._journal.path.stat().st_size:
            self._journal.path.unlink()

    def _refuse_another_file(self) -> None:
        if not (self.path.exists() and self.path.stat().st_size):
            return
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest not in self._written:
            cause = "was changed after `label` wrote it" if self._written else "exists"
            raise InputError(f"--out {self.path}: it {cause}. Give another name, or move it away.")
