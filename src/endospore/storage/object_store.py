"""S3, GCS and Azure, through obstore. An object appears whole or not at all, so nothing is renamed.

obstore retries failed requests with backoff, gives each a deadline, and takes its settings from the
providers' usual environment variables.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from endospore.errors import CheckpointError, CheckpointNotFoundError, StorageError, UsageError
from endospore.storage.lease import Lease, VersionedLocation
from endospore.storage.location import LOCK_NAME, Buffer, FileReader, FileWriter, Lock, byte_view
from endospore.tensors.lazy import cached_property

try:
    import obstore
    import obstore.store
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
except ImportError as error:
    raise UsageError("object-store URLs need obstore: pip install 'endospore[obstore]'") from error

if TYPE_CHECKING:
    from obstore import UpdateVersion, WritableFile
    from obstore.store import ObjectStore

#: Each kind of URL, and how the names of its environment variables begin.
_SCHEMES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "abfs": "AZURE_", "abfss": "AZURE_"}
#: The settings that belong to obstore's HTTP client, whichever the store.
_CLIENT_SETTING = re.compile(
    r"allow_(http|invalid_certificates)|http[12]_only|http2_keep_alive_(interval|timeout|while_idle)"
    r"|proxy_(url|ca_certificate|excludes)|pool_max_idle_per_host|(connect_|read_|pool_idle_)?timeout"
    r"|default_content_type|randomize_addresses|user_agent"
)
_HEAD_BYTES = 64 << 10
_PART_BYTES = 8 << 20
_PARTS = 5_000  # S3 and GCS take twice as many, which leaves room for an estimate that is low
_UPLOADS = 6
_DOWNLOADS = 8

#: obstore's own 30 s are too few for parts that share a link with many ranks', and for joining them.
_UPLOAD_TIMEOUT = timedelta(minutes=2)
#: Its own 10 retries are spent within seconds. They may not pass 5 minutes, as they reuse their signature.
_RETRY_TIMEOUT, _UPLOAD_RETRY_TIMEOUT = timedelta(minutes=1), timedelta(minutes=4)
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=0.1), timedelta(seconds=10)

_runtime_owner: list[int] = []


@lru_cache(maxsize=16)
def _connect(bucket_url: str, settings: frozenset[tuple[str, str]], upload: bool) -> ObjectStore:
    """One client for each bucket and environment, so that connections are reused."""
    given = {name.partition("_")[2].lower(): value for name, value in settings}
    # Options for the client replace all those from the environment, so these are passed again.
    kept = {name: value for name, value in given.items() if _CLIENT_SETTING.fullmatch(name)}
    client: Any = {"timeout": _UPLOAD_TIMEOUT, **kept} if upload else None
    return obstore.store.from_url(
        bucket_url,
        client_options=client,
        retry_config={
            "max_retries": 1000,
            "retry_timeout": _UPLOAD_RETRY_TIMEOUT if upload else _RETRY_TIMEOUT,
            "backoff": {"init_backoff": _FIRST_PAUSE, "base": 3, "max_backoff": _LONGEST_PAUSE},
        },
    )


class ObjectLocation(VersionedLocation):
    def __init__(self, bucket_url: str, key: str) -> None:
        self._bucket_url = bucket_url
        self.key = key

    @classmethod
    def from_url(cls, url: str) -> ObjectLocation:
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        parts = [part for part in key.split("/") if part]
        if scheme not in _SCHEMES:
            raise UsageError(f"{url!r}: the URLs that can be used begin with {', '.join(_SCHEMES)}")
        if not bucket or {".", ".."} & set(parts):
            raise UsageError(f"{url!r} must name a bucket, and have no '.' or '..' in its path")
        return cls(f"{scheme}://{bucket}", "/".join(parts))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> ObjectLocation:
        return ObjectLocation(self._bucket_url, self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> ObjectLocation:
        return ObjectLocation(self._bucket_url, f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return f"{self._bucket_url}/{self.key}" if self.key else self._bucket_url

    @contextlib.contextmanager
    def request(self, action: str, *, upload: bool = False) -> Iterator[ObjectStore]:
        """Yield the bucket's client. Its errors in the block are raised as ours, saying "cannot `action`"."""
        if not _runtime_owner:
            _runtime_owner.append(os.getpid())
        if _runtime_owner != [os.getpid()]:  # its threads are gone, and a request would never return
            message = "obstore does not work in a process forked from one that has used it. Use 'spawn'."
            raise StorageError(message, path=self)
        try:
            prefix = _SCHEMES[self._bucket_url.partition(":")[0]]
            settings = frozenset(item for item in os.environ.items() if item[0].startswith(prefix))
            yield _connect(self._bucket_url, settings, upload)
        except CheckpointError:
            raise
        except (BaseError, OSError, ValueError) as error:
            reason = str(error).partition("\n\nDebug source")[0]
            if isinstance(error, FileNotFoundError) and action == "read it":
                raise CheckpointNotFoundError("no such object", path=self) from error
            raise StorageError(f"cannot {action}: {reason!r:.600}", path=self) from error

    def kind(self) -> Literal["file", "folder"] | None:
        with self.request("look it up") as store, contextlib.suppress(FileNotFoundError):
            if self.key and obstore.head(store, self.key):
                return "file"
        return "folder" if self.list() else None

    def list(self) -> list[str]:
        with self.request("list it") as store:
            found = obstore.list_with_delimiter(store, self.key or None)
        paths = {*found["common_prefixes"], *(entry["path"] for entry in found["objects"])}
        return sorted(path.rpartition("/")[2] for path in paths - {self.key})

    def open(self) -> FileReader:
        return _ObjectReader(self)

    def create(self) -> FileWriter:
        return _ObjectWriter(self)

    def create_once(self, data: bytes) -> bool:
        self.swap(data, None)
        return self.read_bytes() == data

    def delete(self) -> None:
        with self.request("delete it") as store, contextlib.suppress(FileNotFoundError):
            obstore.delete(store, self.key)

    def tidy(self) -> None:
        """A store has no temporary files, and no empty folders."""

    def lock(self, *, wait_s: float, name: str = LOCK_NAME) -> Lock:
        return Lease(self / name, wait_s=wait_s)

    def read_version(self) -> tuple[bytes, UpdateVersion] | None:
        """The start of a small object, and the version to give `swap`. None if it does not exist."""
        with self.request("look it up") as store, contextlib.suppress(FileNotFoundError):
            found = obstore.get(store, self.key)
            version: UpdateVersion = {"e_tag": found.meta["e_tag"]}
            if found.meta["version"] is not None:  # GCS goes by this one
                version["version"] = found.meta["version"]
            return bytes(found.bytes()) if found.meta["size"] <= _HEAD_BYTES else b"", version
        return None

    def swap(self, data: bytes, version: UpdateVersion | None) -> None:
        """Write the object if it is still at `version`, or with None, if it still does not exist."""
        gone = [FileNotFoundError] if version else []  # what some stores answer if it has been deleted
        lost = contextlib.suppress(AlreadyExistsError, PreconditionError, *gone)
        with self.request("write to it") as store, lost:
            obstore.put(store, self.key, data, mode=version or "create")


class _ObjectReader(FileReader):
    request_bytes = _PART_BYTES

    def __init__(self, location: ObjectLocation) -> None:
        self.origin = str(location)
        self._location = location
        with location.request("read it") as store:
            meta = obstore.head(store, location.key)
        self.size, self._version = meta["size"], meta["e_tag"]

    @property
    def threads(self) -> int:
        return _DOWNLOADS

    @cached_property
    def _head(self) -> memoryview:
        """The start of the object, fetched once, since headers are read in several small steps."""
        return self._fetch(0, min(self.size, _HEAD_BYTES))

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        end = offset + sum(buffer.nbytes for buffer in buffers)
        if end > self.size:
            raise self.cut_short(end)
        if end == offset:
            return
        data = self._head[offset:] if end <= _HEAD_BYTES else self._fetch(offset, end)
        for out in map(byte_view, buffers):
            out[:], data = data[: len(out)], data[len(out) :]

    def _fetch(self, start: int, end: int) -> memoryview:
        options: Any = {"range": (start, end), "if_match": self._version}
        with self._location.request("read it") as store:
            try:
                data = memoryview(obstore.get(store, self._location.key, options=options).bytes())
            except PreconditionError as error:
                raise StorageError("it was replaced while it was being read", path=self.origin) from error
        if len(data) != end - start:
            raise self.cut_short(end)
        return data

    def close(self) -> None:
        """The connections belong to the bucket's client."""


class _ObjectWriter(FileWriter):
    """One request for a small object; for a large one, parts that upload while the next are written."""

    def __init__(self, location: ObjectLocation) -> None:
        self._location = location
        self._part_bytes = _PART_BYTES
        self._upload: WritableFile | None = None

    def expect(self, nbytes: int) -> None:
        self._part_bytes = max(_PART_BYTES, nbytes // _PARTS + 1)

    def reserve(self, nbytes: int) -> None:
        self.expect(nbytes)

    def write(self, buffers: Sequence[Buffer]) -> None:
        with self._location.request("write it", upload=True) as store:
            if self._upload is None:
                key, size = self._location.key, self._part_bytes
                self._upload = obstore.open_writer(store, key, buffer_size=size, max_concurrency=_UPLOADS)
            self._upload.write(b"".join(map(byte_view, buffers)))  # a copy, as the upload keeps it

    def commit(self) -> None:
        self.write([])
        assert self._upload is not None
        with self._location.request("write it"):
            self._upload.close()

    def abort(self) -> None:
        """Cancel the upload and delete its parts, which the store would otherwise keep and charge for."""
        upload, self._upload = self._upload, None
        if upload is not None:
            with contextlib.suppress(CheckpointError), self._location.request("write it"):
                upload.__exit__(StorageError, None, None)  # its only way to abort
