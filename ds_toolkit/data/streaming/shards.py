"""List the files (shards) of a streamed corpus without reading them, and read one, local or remote."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ds_toolkit.data.records import Reading, Record
from ds_toolkit.data.sources.locate import DataFile, find_files, is_saved_dataset
from ds_toolkit.data.sources.readers import source_of_file
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.files import explaining_unreadable, local_copy
from ds_toolkit.utils.urls import CHECK_ACCESS, at_url, is_url, listing

_FLAG = "--train_file"


class Shard(NamedTuple):
    """One file of a corpus. For a remote file, `file` has paths that are relative to the URL `folder_url`."""

    file: DataFile
    size: int
    folder_url: str | None = None

    @property
    def name(self) -> str:
        return f"{self.folder_url}/{self.file.path}" if self.folder_url else str(self.file.path)

    def records(self, reading: Reading) -> Iterator[Record]:
        """Yield the file's records. A remote file is downloaded first, and deleted afterwards."""
        with ExitStack() as cleanup:
            file = self.file
            if self.folder_url:
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ds_toolkit-shard-")))
                file = DataFile(
                    self._fetch(file.path, folder), file.format, file.target and self._fetch(file.target, folder)
                )
            yield from source_of_file(file, reading).scan()

    def _fetch(self, path: Path, folder: Path) -> Path:
        remote = at_url(url := f"{self.folder_url}/{path}")
        with explaining_os_errors(f"Cannot read {url}", CHECK_ACCESS):
            remote.fs.get_file(remote.path, str(folder / path.name))
        return folder / path.name


def find_shards(name: str, reading: Reading) -> list[Shard]:
    """Return the training files that a file name, a folder, a pattern or a URL of one of those names."""
    if is_url(name):
        return _remote_shards(name, reading)
    if is_saved_dataset(local_copy(name)):
        raise UserError(f"--streaming reads files, and {name} is a saved dataset. Export it to Parquet or JSON Lines.")
    shards = []
    for file in find_files(name, _FLAG, "train", reading):
        with explaining_unreadable(file.path):
            shards.append(Shard(file, file.path.stat().st_size))
    return shards


def _remote_shards(url: str, reading: Reading) -> list[Shard]:
    """Choose among remote files as among local ones, by running `find_files` on empty files with the same names."""
    found = listing(url)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for path in found.files:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).touch()
        try:
            files = find_files(
                str(folder / url.rstrip("/").removeprefix(f"{found.parent_url}/")), _FLAG, "train", reading
            )
        except UserError as error:
            raise UserError(str(error).replace(temporary, found.parent_url)) from None
    relative = (
        DataFile(file.path.relative_to(folder), file.format, file.target and file.target.relative_to(folder))
        for file in files
    )
    return [Shard(file, found.files[file.path].size, found.parent_url) for file in relative]
