"""In a plan, safetensors weights come from the Hugging Face hub without their large tensors.

Such hollow files lie in a second cache, in the plan's scratch folder and in the hub's own layout.
Every other file is added to the user's cache once it is whole, and what is there already is used
from there. The cache's `refs` and `.no_exist` decide what an offline load finds, so changes to
them are dropped, as is a `local_dir`, which would pass for the whole model.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torchkeel.adapters.hollow_download import FIRST_BYTES, write_hollow
from torchkeel.adapters.trackers import SCRATCH
from torchkeel.base import guard, patching
from torchkeel.base.sizes import format_size
from torchkeel.base.text import tell
from torchkeel.virtual_gpu import VirtualGpu

_WHOLE_UP_TO_BYTES = 16 << 20
_ANNOUNCED_FROM_BYTES = 64 << 20
_WEIGHTS = ".safetensors"
# The client's requests that only read, whatever their query.
_DOWNLOADS = r"(?is)(GET |HEAD |POST [^ ]*/paths-info/).*\r\nuser-agent: [^\r]*hf_hub/"
_RETRIES = 5  # as the hub's client makes, a second apart, when a download breaks off

# The file that the hub's client is handling in this thread, if it is one that we would skip.
_left_to_client: ContextVar["_File | None"] = ContextVar("left_to_client", default=None)


class _HubAnswers(Exception):
    """The client is about to download all of a file that the hub had failed to describe to us."""


def install(gpu: VirtualGpu) -> None:
    if SCRATCH not in os.environ:
        return
    hub = _Hub(gpu, Path(os.environ[SCRATCH], "hub"))
    patching.wrap("huggingface_hub.file_download:hf_hub_download")(hub.download)
    patching.wrap("huggingface_hub._snapshot_download:snapshot_download")(hub.download_snapshot)
    patching.wrap("huggingface_hub.file_download:_download_to_tmp_and_move", optional=True)(
        hub.download_whole
    )
    patching.wrap("huggingface_hub.file_download:_create_symlink", optional=True)(_keep_pointer)
    patching.wrap("huggingface_hub.file_download:is_xet_available", optional=True)(_may_use_xet)
    guard.allow_requests(_DOWNLOADS)
    # Only the package's export: the hub's own code would copy a hollow file to a `local_dir`.
    patching.wrap("huggingface_hub:try_to_load_from_cache")(hub.look_up)


class _Hub:
    def __init__(self, gpu: VirtualGpu, cache: Path) -> None:
        self._gpu, self._cache = gpu, cache
        self._skipped: dict[Path, int] = {}  # sizes, by hollow file
        self._downloaded: dict[str, int] = {}  # sizes, by name

    def download(
        self, original: Callable[..., Any], repo_id: str, filename: str, **options: Any
    ) -> Any:
        is_model = options.get("repo_type") in (None, "model")  # a data set's values matter
        if not (is_model and filename.endswith(_WEIGHTS)) or options.get("dry_run"):
            return original(repo_id, filename, **options)
        file = _File(repo_id, filename, options)
        retries = 0
        while not (hollow := None if file.leaves_its_folder else self._find_hollow(file)):
            try:
                return self._leave_to_client(file, lambda: original(repo_id, filename, **options))
            except _HubAnswers as answer:
                if (retries := retries + 1) > _RETRIES:
                    raise file.failure or answer from None
        self._note_skipped(hollow)
        guard.withhold(hollow)
        guard.withhold(file.cache / _folder_name(repo_id) / "refs")
        if file.local is None:
            return str(hollow)
        if file.local.resolve() != hollow.resolve():
            file.local.unlink(missing_ok=True)  # as a download would; the original is protected
            _link(file.local, hollow)
        return str(file.local)

    def _leave_to_client(self, file: "_File", download: Callable[[], Any]) -> Any:
        """It knows when to wait for the hub, when to use the cache, and what to raise."""
        token = _left_to_client.set(file)
        try:
            return download()
        except _client().LocalEntryNotFoundError:
            self._gpu.findings.note(
                "hub_offline",
                f"{file.name} of {file.repo_id} is not in the cache, and the hub is out of reach. "
                "Plan again online: only its header and small tensors will be downloaded.",
            )
            raise
        finally:
            _left_to_client.reset(token)

    def download_snapshot(self, original: Callable[..., Any], repo_id: str, **options: Any) -> Any:
        """Returns a folder in which the hollow files lie beside links to the user's real ones."""
        real = original(repo_id, **options)
        if options.get("dry_run") or options.get("local_dir") is not None:
            return real
        commit = Path(real).name
        folder = self._repository(repo_id) / "snapshots" / commit
        if not folder.is_dir():
            return real
        self._remember_revision(repo_id, options.get("revision"), commit)
        for file in Path(real).rglob("*"):
            if file.is_file():
                _link(folder / file.relative_to(real), file)
        return str(folder)

    def look_up(
        self,
        original: Callable[..., Any],
        repo_id: str,
        filename: str,
        cache_dir: Any = None,
        revision: str | None = None,
        repo_type: str | None = None,
    ) -> Any:
        found = original(repo_id, filename, cache_dir, revision, repo_type)
        return found or original(repo_id, filename, self._cache, revision, repo_type)

    def download_whole(self, original: Callable[..., Any], *args: Any, **options: Any) -> None:
        name, size = options.get("filename", ""), options.get("expected_size") or 0
        if (file := _left_to_client.get()) and file.failure and size > _WHOLE_UP_TO_BYTES:
            raise _HubAnswers
        if size >= _ANNOUNCED_FROM_BYTES:
            reason = (
                "it could not be read with range requests as a model's weights"
                if name.endswith(_WEIGHTS)
                else "a plan can skip the download only of weights in safetensors format"
            )
            tell(f"downloading all {format_size(size)} of {name}: {reason}")
            self._downloaded[name] = size
            total = format_size(sum(self._downloaded.values()))
            text = f"{total} were downloaded from the hub, such as {name}: {reason}."
            self._gpu.findings.note("hub_downloaded", text)
        original(*args, **options)
        if (path := options.get("destination_path")) and Path(path).parent.name == "blobs":
            guard.keep_download(path)

    def _find_hollow(self, file: "_File") -> Path | None:
        """None leaves the file to the hub's client, which also raises its usual errors."""
        if hollow := file.cached(self._cache, file.revision):
            return hollow
        if file.is_pinned_in_cache():
            return None
        remote = file.describe()
        if remote is None or remote.size <= _WHOLE_UP_TO_BYTES or file.is_on_disk(remote):
            return None
        hollow = Path(self._repository(file.repo_id), "snapshots", remote.commit_hash, file.name)
        if not (hollow.exists() or _fetch_hollow(hollow, remote.size, file.url, file.headers)):
            return None
        self._remember_revision(file.repo_id, file.revision, remote.commit_hash)
        return hollow

    def _repository(self, repo_id: str) -> Path:
        return self._cache / _folder_name(repo_id)

    def _remember_revision(self, repo_id: str, revision: str | None, commit: str) -> None:
        folder = str(self._repository(repo_id))
        _client()._cache_commit_hash_for_specific_revision(folder, revision or "main", commit)

    def _note_skipped(self, hollow: Path) -> None:
        self._skipped[hollow] = hollow.stat().st_size
        self._gpu.findings.note(
            "hub_weights",
            f"{format_size(sum(self._skipped.values()))} of weights were not downloaded from the "
            "hub: the plan read their shapes and small tensors. The real run will download them.",
        )


class _File:
    """A file that the program asks `hf_hub_download` for."""

    def __init__(self, repo_id: str, filename: str, options: dict[str, Any]) -> None:
        client, option = _client(), options.get
        self.repo_id, self._options = repo_id, options
        self.failure: Exception | None = None  # of the latest `describe`
        self.name = "/".join(filter(None, (option("subfolder"), filename)))
        self.leaves_its_folder = self.name.startswith("/") or ".." in self.name.split("/")
        self.revision: str = getattr(option("revision"), "resolved", option("revision")) or "main"
        self.cache = Path(option("cache_dir") or client.constants.HF_HUB_CACHE).expanduser()
        folder = option("local_dir")
        self.local = None if folder is None else Path(folder, self.name).expanduser().absolute()
        self.url: str = client.hf_hub_url(
            repo_id, self.name, revision=self.revision, endpoint=option("endpoint")
        )
        self.headers = client.build_hf_headers(token=option("token"), headers=option("headers"))

    def cached(self, cache: Path, revision: str) -> Path | None:
        path = _client().try_to_load_from_cache(self.repo_id, self.name, cache, revision)
        return Path(path) if isinstance(path, str) else None

    def describe(self) -> Any:
        """Its size, commit and etag, or None if the hub doesn't give them."""
        if self._options.get("local_files_only"):
            return None
        client, token = _client(), self._options.get("token")
        try:
            remote = client.get_hf_file_metadata(self.url, token=token, headers=self.headers)
        except Exception as error:
            self.failure = error
            return None
        self.failure = None
        has_commit = client.REGEX_COMMIT_HASH.match(remote.commit_hash or "")
        return remote if has_commit and remote.etag and remote.size else None

    def is_pinned_in_cache(self) -> bool:
        """Then the hub needn't be asked."""
        is_commit = _client().REGEX_COMMIT_HASH.match(self.revision)
        is_forced = self._options.get("force_download")
        return bool(is_commit and not is_forced and self.cached(self.cache, self.revision))

    def is_on_disk(self, remote: Any) -> bool:
        if self._options.get("force_download"):
            return False
        if self.local and self.local.is_file() and self.local.stat().st_size == remote.size:
            return True
        blob = self.cache / _folder_name(self.repo_id) / "blobs" / remote.etag
        return bool(blob.exists() or self.cached(self.cache, remote.commit_hash))


def _keep_pointer(
    original: Callable[..., Any], src: str, dst: str, *args: Any, **options: Any
) -> None:
    original(src, dst, *args, **options)
    if os.path.islink(dst) and Path(src).parent.name == "blobs":
        guard.keep_download(dst)


def _may_use_xet(original: Callable[[], bool]) -> bool:
    """Its native client encrypts out of the guard's sight, so its downloads look like uploads."""
    return original() and guard.allows_sending()


def _client() -> Any:
    return sys.modules["huggingface_hub.file_download"]


def _folder_name(repo_id: str) -> str:
    return str(_client().repo_folder_name(repo_id=repo_id, repo_type="model"))


def _fetch_hollow(path: Path, size: int, url: str, headers: dict[str, str]) -> bool:
    """False if the server ignores ranges, or the file is not what its name says."""
    constants, utils = _client().constants, sys.modules["huggingface_hub.utils"]

    # The first is for httpx. Before version 1.0 the hub's client used requests.
    stream = getattr(
        utils, "http_stream_backoff", functools.partial(utils.http_backoff, stream=True)
    )

    def request(start: int, end: int, retries: int = _RETRIES) -> tuple[Any, bytes]:
        """`stream` waits out a busy hub, but not a body that breaks off."""
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with stream("GET", url, headers=headers | wanted, timeout=timeout) as response:
            utils.hf_raise_for_status(response)
            if response.status_code != 206:
                raise ValueError("the server ignores ranges")
            try:
                content = response.read() if hasattr(response, "read") else response.content
            except Exception:  # each HTTP client has its own
                if not retries:
                    raise
                time.sleep(1)
                return request(start, end, retries - 1)
        if len(content) != end - start:
            raise ValueError("the server sent another range")
        return response, content

    try:
        response, first = request(0, FIRST_BYTES)
        # The rest goes straight to where the hub redirected us. Both HTTP clients drop the token
        # at a redirect to another host, so we send it again only if they did.
        url, headers = (
            str(response.url),
            {name: value for name, value in headers.items() if name in response.request.headers},
        )
        write_hollow(path, size, first, lambda start, end: request(start, end)[1])
    except ValueError:
        return False
    return True


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
