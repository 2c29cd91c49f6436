"""Outputs on their way to the output file. Each rank appends to a file of its own, from which a later run goes on."""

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
    """Where a text is, so that no text need stay in memory."""

    file: Path
    offset: int
    digest: int
    # The releases up to ed0f5b4 recorded none.
    finish_reason: FinishReason | None = None


class Journal:
    """The texts generated so far, in a folder beside the output file."""

    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output.with_name(f"{output.name}.partial")
        self.entries: dict[Sample, Entry] = {}
        self._read_to: dict[Path, int] = {}
        # A new name for each run, since a killed one may have left half a line.
        self._own = self.folder / f"{uuid.uuid4().hex}.jsonl"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the journal, on one rank."""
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
        """What an interrupted job's texts depend on, or nothing."""
        return dict(json.loads((self.folder / _JOB).read_bytes())) if (self.folder / _JOB).exists() else {}

    def date_recorded(self) -> date:
        return date.fromtimestamp((self.folder / _JOB).stat().st_mtime)

    def record_job(self, job: dict[str, Any]) -> None:
        write_json(self.folder / _JOB, job)

    def append(self, samples: list[Sample], outputs: list[Generated]) -> None:
        with self._own.open("a", encoding="ascii") as file:
            for sample, output in zip(samples, outputs, strict=True):
                file.write(json_line([*sample, *output], ensure_ascii=True))

    def catch_up(self) -> None:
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
        """Write each sample's text beside these fields. The output file appears whole or not at all."""
        whole = self.folder / "output"
        with ExitStack() as opened:
            files: dict[Path, BinaryIO] = {path: opened.enter_context(path.open("rb")) for path in self._read_to}
            target = opened.enter_context(whole.open("w", encoding="utf-8"))
            for fields, sample in lines:
                path, offset, _, reason = self.entries[sample]
                files[path].seek(offset)
                text = json.loads(files[path].readline())[2]
                target.write(json_line(fields | {"output": text, "finish_reason": reason}))
        whole.replace(self.output)
