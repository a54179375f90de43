"""Downloads a model from the Hugging Face hub, or falls back to the local cache when the hub cannot be used."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from huggingface_hub import (
    HfApi,
    HfFileSystem,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)

from ampflash.checkpoints.download_progress import progress_bar_class
from ampflash.checkpoints.partial_files import remove_abandoned_partial_files
from ampflash.errors import StartupError

logger = logging.getLogger(__name__)

# Fetched first, so that a model that cannot run is refused before its weights are downloaded.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "mask_embedding.pt",
)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub repository in the local cache. The folder `path` is named after the commit's hash."""

    name: str
    path: Path
    # The folder with the weights. It is `path`, unless vLLM filled the cache: with --download-dir, vLLM puts the
    # weights there and the other files in the default cache.
    weights_path: Path
    listed: frozenset[str]  # the commit's files on the hub; empty when offline, unless the cache recorded the list
    download_dir: str | None
    hub_failure: str | None = None  # why the hub cannot be used, as a sentence for error messages
    revision: str | None = None  # the branch, tag or commit that the user named

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads each of `files` that the repository has. Raises StartupError if the hub cannot be used."""
        if self.hub_failure:
            raise StartupError(f"The cached copy of {self.name} lacks {', '.join(files)}. {self.hub_failure}")
        wanted = [file for file in files if file in self.listed]
        if has_weights := any(file.endswith((".safetensors", ".gguf")) for file in wanted):
            logger.info("Downloading the weights of %s to %s", self.name, self.path)
        try:
            _download(self.name, wanted, self.path, self.download_dir)
            if has_weights:
                _record_branch(self.name, wanted[0], self.revision, self.download_dir)
        except Exception as error:  # the hub's transports raise types of their own, which change between releases
            raise StartupError(
                f"Downloading {self.name} failed. {_explain(error, self.name)} Finished files are kept, and the next "
                "start downloads the others from their beginning."
            ) from None

    @contextmanager
    def opened(self, file: str) -> Iterator[tuple[IO[bytes], int]]:
        """Opens a file on the hub as a stream that downloads only the bytes read. Yields it and the file's size."""
        try:
            size = get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.path.name)).size or 0
            hub = HfFileSystem(skip_instance_cache=True)
            with hub.open(f"{self.name}/{file}", revision=self.path.name, size=size, cache_type="none") as stream:
                yield stream, size
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"Reading {file} of {self.name} failed. {_explain(error, self.name)}") from None


def open_snapshot(
    name: str, revision: str | None, download_dir: str | None, no_folder: str, *, only_list: bool = False
) -> Snapshot:
    """Downloads a model's small files, but not its weights. With `only_list`, downloads nothing.

    `name` may also be a mistyped local path, so some errors start with `no_folder`, which says why it is not a folder.
    """
    try:
        return _from_hub(name, revision, download_dir, () if only_list else _SMALL_FILES)
    except errors.HFValidationError:
        raise StartupError(f"{no_folder}. Check the path.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision}. Check --revision.") from None
    except Exception as error:
        failure = _explain(error, name)
    snapshot = _from_cache(name, revision, download_dir, failure)
    if snapshot is None:
        raise StartupError(f"{no_folder}, and the cache has no copy of {name}. {failure}")
    if not constants.HF_HUB_OFFLINE:
        logger.warning("Using the cached copy of %s. %s", name, failure)
    return snapshot


def _from_hub(name: str, revision: str | None, download_dir: str | None, wanted: Sequence[str]) -> Snapshot:
    commit, listed = _list_files(name, revision or constants.DEFAULT_REVISION)
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    repository = cache / f"models--{name.replace('/', '--')}"
    remove_abandoned_partial_files(repository)
    path = repository / "snapshots" / commit
    if small := [file for file in wanted if file in listed]:
        _download(name, small, path, download_dir)
        if _cached_folder(name, revision, download_dir) is None:
            _record_branch(name, small[0], revision, download_dir)
    return Snapshot(name, path, path, listed, download_dir, revision=revision)


def _record_branch(name: str, file: str, revision: str | None, download_dir: str | None) -> None:
    """Makes the cache record which commit the branch points to, by requesting a cached file under the branch's name.

    An offline start loads the recorded commit. So if one is recorded already, call this only after the new commit's
    weights are downloaded.
    """
    hf_hub_download(name, file, revision=revision, cache_dir=download_dir)


def _list_files(name: str, revision: str) -> tuple[str, frozenset[str]]:
    """Returns the revision's commit hash and file names.

    The hub is asked on another thread so that the wait can time out, which `list_repo_files` cannot do by itself.
    """
    answer: futures.Future[tuple[str, frozenset[str]]] = futures.Future()

    def ask() -> None:
        try:
            hub = HfApi()
            commit = str(hub.model_info(name, revision=revision).sha)
            answer.set_result((commit, frozenset(hub.list_repo_files(name, revision=commit))))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(constants.HF_HUB_ETAG_TIMEOUT)


def _download(name: str, files: Sequence[str], snapshot: Path, download_dir: str | None) -> None:
    """Downloads one file at a time, so that an interruption loses at most one unfinished file."""
    for file in files:
        hf_hub_download(name, file, revision=snapshot.name, cache_dir=download_dir, tqdm_class=progress_bar_class())


def _from_cache(name: str, revision: str | None, download_dir: str | None, failure: str) -> Snapshot | None:
    """Finds the model in the local cache.

    With --download-dir, vLLM puts only the weights in that folder, so the other files may be in the default cache.
    """
    weights = _cached_folder(name, revision, download_dir)
    if weights is None:
        return None
    cache = download_dir if (weights / "config.json").exists() else None
    path = _cached_folder(name, weights.name, cache) or weights
    try:
        listed = frozenset(
            file.path for file in get_cached_repo_tree(name, revision=weights.name, cache_dir=download_dir)
        )
    except errors.CachedRepoTreeNotFoundError:
        listed = frozenset()
    return Snapshot(name, path, weights, listed, download_dir, failure)


def _cached_folder(name: str, revision: str | None, cache: str | None) -> Path | None:
    try:  # empty `allow_patterns` makes huggingface_hub accept a partly cached snapshot
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[])
        )
    except OSError:
        return None


def _explain(error: Exception, name: str) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, so nothing is downloaded."
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The hub has no model {name}. Check the name; a private model needs HF_TOKEN."
    if isinstance(error, futures.TimeoutError):
        return (
            f"{constants.ENDPOINT} did not answer within {constants.HF_HUB_ETAG_TIMEOUT} s. Check the connection; "
            "HF_HUB_ETAG_TIMEOUT sets the wait, and HF_HUB_OFFLINE=1 skips it."
        )
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"Fetching it from {constants.ENDPOINT} ended with: {reason}."
