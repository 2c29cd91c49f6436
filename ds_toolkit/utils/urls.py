"""Read files and folders that an fsspec URL names, such as s3://bucket/data/train.jsonl.

fsspec is imported only when a URL is used.
"""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ds_toolkit.errors import UserError, explaining_os_errors, first_line, require_extra
from ds_toolkit.utils.notices import to_standard_error

if TYPE_CHECKING:
    from upath import UPath

# A local path, or a URL with the same methods.
Location: TypeAlias = "Path | UPath"
CHECK_ACCESS = "Check the URL, the network and your credentials."
# A password before the host, or the query of a signed URL.
_CREDENTIALS = re.compile(r"://[^/]*@|\?.*=")
# Where the various stores put a file's checksum or time of change.
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified", "blob_id")
_THIS_PROCESS = uuid.uuid4().hex


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(r"[a-z][a-z0-9+]+://", name))


def refuse_credentials(name: object, flag: str) -> None:
    """Refuse a URL that may hold a secret, without repeating it. Flags are shown in logs and stored in run.json."""
    if is_url(name) and _CREDENTIALS.search(str(name)):
        raise UserError(
            f"{flag} is a URL with a user name or a query, which may be a secret that would end up in the logs. Give "
            "the plain URL, and put the credentials in the environment, such as AWS_ACCESS_KEY_ID."
        )


def at_url(url: str) -> "UPath":
    from upath import UPath

    if url.startswith("s3://"):
        require_extra("s3fs", "s3", "An s3:// URL")
        # botocore retries broken connections, throttling and server errors. Ten attempts span a minute or two.
        os.environ.setdefault("AWS_RETRY_MODE", "standard")
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "10")
    try:
        # Other ranks change the folder, so no listing may be reused.
        location = UPath(url.rstrip("/"), use_listings_cache=False)
        assert location.fs
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {first_line(error)}. fsspec's manual lists the kinds of URL.") from None
    return location


def matching(folder: Location, pattern: str) -> list[Location]:
    """Return the entries of a folder whose names match a glob pattern, sorted by name.

    In an object store, a folder without files is left out. Some stores go on listing a folder that has been emptied.
    """
    if isinstance(folder, Path):
        return [*sorted(folder.glob(pattern))]
    names = _glob(folder.fs, f"{glob.escape(folder.path)}/{pattern}", folder.path)
    return [folder / name.rpartition("/")[2] for name in names if folder.fs.find(name)]


def _glob(files: Any, pattern: str, parent: str) -> list[str]:
    """Return the paths below `parent` that match the pattern, sorted.

    fsspec's `glob` would ask the store only for the names that start as the pattern does. SeaweedFS ends such a listing
    after its first thousand names, without an error.
    """
    from fsspec.utils import glob_translate

    depth = None if "**" in pattern else pattern.count("/") - parent.count("/")
    listed = (name.rstrip("/") for name in files.find(parent, maxdepth=depth, withdirs=True))
    return sorted({*filter(re.compile(glob_translate(pattern)).match, listed)} - {parent})


def read_whole(location: Location) -> bytes:
    """Read a file in one request. `UPath.read_bytes` takes two, and fails if the object is replaced in between."""
    return location.read_bytes() if isinstance(location, Path) else bytes(location.fs.cat_file(location.path))


def read_range(location: Location, start: int, stop: int) -> bytes:
    if not isinstance(location, Path):
        return bytes(location.fs.cat_file(location.path, start=start, end=stop))
    with location.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def copy_file(source: Location, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        shutil.copyfile(source, target)
    else:
        source.fs.get_file(source.path, str(target))


def _version(details: dict[str, Any]) -> str:
    """Return a text that changes when a file does. If the store offers none, the text is new in each process."""
    marks = [details[key] for key in _VERSION_KEYS if details.get(key)]
    return repr([details.get("size"), marks or _THIS_PROCESS])


class RemoteFile(NamedTuple):
    # The file's path in the store.
    path: str
    size: int
    version: str


class Listing(NamedTuple):
    """What a URL names. Paths are relative to `parent_url`, the folder above the URL's last part or first wildcard."""

    parent_url: str
    # The file or the folder, or the matches of the pattern.
    matches: list[Path]
    files: dict[Path, RemoteFile]


def listing(url: str, is_wanted: Callable[[Path], bool] = lambda _: True) -> Listing:
    """List the files of a URL that names a file, a folder or a pattern. `is_wanted` gets each path within a folder."""
    location = at_url(url)
    files, path = location.fs, location.path
    # The paths keep the folders below the pattern's fixed start, because a folder's name may give a split.
    parent, parent_url = (re.split(r"[*?[]", name)[0].rpartition("/")[0] for name in (path, url.rstrip("/")))

    def relative(name: str) -> Path:
        found = Path(name.removeprefix(parent).lstrip("/"))
        if ".." in found.parts:
            raise UserError(f'{url} has a file whose name contains "..". Rename or remove {name}.')
        return found

    def described(name: str, details: dict[str, Any]) -> RemoteFile:
        return RemoteFile(name, details.get("size") or 0, _version(details))

    with explaining_os_errors(f"Cannot read {url}", CHECK_ACCESS):
        matches = _glob(files, path, parent) if glob.has_magic(path) else [path]
        found = {
            relative(name): described(name, details or files.info(name))
            for match in matches
            for name, details in files.find(match, detail=True).items()
            # Web consoles represent a folder as an empty object whose name ends in a slash.
            if not name.endswith("/") and is_wanted(Path(name.removeprefix(match).lstrip("/")))
        }
    if not found:
        raise UserError(f"There is nothing at {url}. {CHECK_ACCESS}")
    return Listing(parent_url, [*map(relative, matches)], found)


def download(url: str, cache: Path, is_wanted: Callable[[Path], bool] = lambda _: True) -> list[Path]:
    """Copy the file, the folder or the matches of the pattern `url` into the folder `cache`, and return the copies.

    A copy is reused while the store lists the same files with the same versions. `is_wanted` gets the path of each file
    within a folder. The processes of one machine may call this at once.
    """
    import xxhash
    from filelock import FileLock

    found = listing(url, is_wanted)
    versions = sorted((file.path, file.version) for file in found.files.values())
    folder = cache / xxhash.xxh3_64_hexdigest(repr((url, versions)).encode())
    with explaining_os_errors(f"Cannot read {url}", CHECK_ACCESS):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if missing := [path for path in found.files if not (folder / path).exists()]:
                to_standard_error(f"Downloading {url} ...")
            for path in missing:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                at_url(url).fs.get_file(found.files[path].path, str(unfinished := folder.with_suffix(".partial")))
                unfinished.replace(folder / path)
    return [folder / match for match in found.matches if (folder / match).exists()]
