"""S3's conditional writes, which fsspec's own interface lacks. botocore retries each request."""

import base64
import hashlib
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from upath import UPath

from ds_toolkit.checkpoints.tensor_files import Chunk, FileData

# S3 takes at most 10,000 parts. All but the last need 5 MiB, and some stores want them equally large.
_PART_BYTES, _MOST_PARTS, _PARTS_IN_FLIGHT = 16 * 2**20, 10_000, 4
# A write whose condition failed: the object is gone, another write was under way, or the object has changed.
_CONDITION_FAILED = (404, 409, 412)
_MOST_ATTEMPTS = 5


class Version(NamedTuple):
    """One state of an object. `upload` identifies the call of `put` that wrote it."""

    etag: str
    upload: str | None


def version_of(file: UPath) -> Version | None:
    try:
        head = _call(file, "head_object")
    except FileNotFoundError:
        return None
    return Version(head["ETag"], head.get("Metadata", {}).get("upload"))


def replace_version(file: UPath, content: bytes, version: Version | None) -> bool:
    """Write a small object only if it still has this version, or is still missing. Return whether that happened.

    The result may be false although the write happened, if its answer was lost and the request was repeated.
    """
    return _if_unchanged(file, version, "put_object", Body=content)


def put(file: UPath, data: FileData, confirm: Callable[[], None]) -> None:
    """Write an object, without ever replacing what someone else wrote after the call of `confirm`.

    `confirm` raises an error if the caller has lost its right to write. The object's version is read before that call,
    and is the write's condition. So a writer that is frozen at any moment cannot overwrite its successor's work.
    """
    metadata = {"upload": uuid.uuid4().hex}

    def finish(method: str, **arguments: Any) -> None:
        for attempt in count():
            version = version_of(file)
            if version and version.upload == metadata["upload"]:
                # The last attempt succeeded, and its answer was lost.
                return
            confirm()
            if attempt == _MOST_ATTEMPTS:
                raise OSError(f"the store keeps rejecting the conditional write of {file.name}")
            if _if_unchanged(file, version, method, **arguments):
                return

    if data.size <= _PART_BYTES:
        return finish("put_object", Body=b"".join(data.chunks), Metadata=metadata)
    upload = _call(file, "create_multipart_upload", Metadata=metadata)["UploadId"]
    try:
        finish("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": _send_parts(file, upload, data)})
    except Exception:
        # The store charges for the parts until then. The first error is the one to report.
        with suppress(Exception):
            _call(file, "abort_multipart_upload", UploadId=upload)
        raise


def part_bytes(size: int) -> int:
    return max(_PART_BYTES, math.ceil(size / _MOST_PARTS))


def _send_parts(file: UPath, upload: str, data: FileData) -> list[dict[str, Any]]:
    def send(number: int, body: bytes) -> dict[str, Any]:
        etag = _call(file, "upload_part", UploadId=upload, PartNumber=number, Body=body)["ETag"]
        return {"PartNumber": number, "ETag": etag}

    sent, sending = list[dict[str, Any]](), deque[Future[dict[str, Any]]]()
    with ThreadPoolExecutor(_PARTS_IN_FLIGHT) as pool:
        for number, body in enumerate(_in_parts(data.chunks, part_bytes(data.size)), 1):
            sending.append(pool.submit(send, number, body))
            if len(sending) == _PARTS_IN_FLIGHT:
                sent.append(sending.popleft().result())
        return [*sent, *(part.result() for part in sending)]


def _in_parts(chunks: Iterable[Chunk], size: int) -> Iterator[bytes]:
    part = bytearray()
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest):
            room = size - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == size:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)


def _if_unchanged(file: UPath, version: Version | None, method: str, **arguments: Any) -> bool:
    try:
        _call(file, method, **arguments, **({"IfMatch": version.etag} if version else {"IfNoneMatch": "*"}))
    except OSError as error:
        # s3fs raises an `OSError` from botocore's error, which has the response.
        response = getattr(error.__cause__, "response", {})
        if response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _CONDITION_FAILED:
            return False
        raise
    return True


def _call(file: UPath, method: str, **arguments: Any) -> Any:
    files: Any = file.fs
    bucket, key, _ = files.split_path(file.path)
    if "Body" in arguments:
        # Without this checksum, SeaweedFS stores whatever had arrived when a writer was killed, such as an empty file.
        digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
        arguments["ContentMD5"] = base64.b64encode(digest).decode()
    return files.call_s3(method, Bucket=bucket, Key=key, **arguments)
