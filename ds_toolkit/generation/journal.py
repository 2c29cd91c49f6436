"""The journal: a folder that keeps the texts that `generate` has finished, until the output file is written.

Each rank appends to its own file in the folder. An interrupted job resumes from these files.
"""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from ds_toolkit.checkpoints.output_folder import locked
from ds_toolkit.errors import UserError
from ds_toolkit.generation.sampling import Sample
from ds_toolkit.tasks.parts.generated import FinishReason, Generated
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.text import json_line

_JOB = "job.json"


class Entry(NamedTuple):
    """The file and offset at which a generated text is stored, with the text's checksum and finish reason.

    Keeping this in place of the text means that the texts need not stay in memory.
    """

    file: Path
    offset: int
    digest: int
    # None in a journal of the releases up to ed0f5b4, which recorded no finish reason.
    finish_reason: FinishReason | None = None


class Journal:
    """Stores the texts generated so far in a folder beside the output file, so that an interrupted job can resume."""

    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output.with_name(f"{output.name}.partial")
        self.entries: dict[Sample, Entry] = {}
        self._read_to: dict[Path, int] = {}
        # Each run gets a new file, because a killed run may have left half a line at the end of its file.
        self._rank_file = self.folder / f"{uuid.uuid4().hex}.jsonl"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the journal's folder against other runs for the `with` block. Call this on one rank only.

        Afterwards the folder is deleted if the output file was written, or if no text was generated.
        """
        if self.output.exists():
            raise UserError(f"{self.output} exists, and stays untouched. Choose another --output_file.")
        with locked(self.folder, self.output, "--output_file"):
            if not (self.folder / _JOB).exists() and any(path.name != ".lock" for path in self.folder.iterdir()):
                raise UserError(f"{self.folder} is in the way, and stays untouched. Choose another --output_file.")
            try:
                yield
            finally:
                if self.output.exists() or not any(self.folder.glob("*.jsonl")):
                    shutil.rmtree(self.folder, ignore_errors=True)

    def earlier_job(self) -> dict[str, Any]:
        """Return the settings and checksums that an interrupted job stored in this folder, or {} if there are none.

        `resuming.job_record` defines the content.
        """
        return dict(json.loads((self.folder / _JOB).read_bytes())) if (self.folder / _JOB).exists() else {}

    def date_recorded(self) -> date:
        return date.fromtimestamp((self.folder / _JOB).stat().st_mtime)

    def record_job(self, job: dict[str, Any]) -> None:
        write_json(self.folder / _JOB, job)

    def append(self, samples: list[Sample], outputs: list[Generated]) -> None:
        with self._rank_file.open("a", encoding="ascii") as file:
            for sample, output in zip(samples, outputs, strict=True):
                file.write(json_line([*sample, *output], ensure_ascii=True))

    def catch_up(self) -> None:
        """Read the lines that the ranks have appended since the last call, and index each line's text in `entries`."""
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                offset = file.seek(self._read_to.get(path, 0))
                for line in file:
                    try:
                        row, draw, text, *reason = json.loads(line)
                    except ValueError:
                        break
                    digest = xxhash.xxh3_128_intdigest(text.encode())
                    self.entries[Sample(row, draw)] = Entry(path, offset, digest, *reason)
                    offset += len(line)
                self._read_to[path] = offset

    def publish(self, lines: Iterable[tuple[dict[str, Any], Sample]]) -> None:
        """Write the output file of `generate` atomically, with one JSON line for each item of `lines`.

        An item is a pair: the fields of an input row, and the key of one generated text in `entries`. The line has the
        row's fields, the text and the text's finish reason.
        """
        unfinished = self.folder / "output"
        with ExitStack() as opened:
            files: dict[Path, BinaryIO] = {path: opened.enter_context(path.open("rb")) for path in self._read_to}
            target = opened.enter_context(unfinished.open("w", encoding="utf-8"))
            for fields, sample in lines:
                path, offset, _, reason = self.entries[sample]
                files[path].seek(offset)
                text = json.loads(files[path].readline())[2]
                target.write(json_line(fields | {"output": text, "finish_reason": reason}))
        unfinished.replace(self.output)
