"""The Hub's client, with a limit on each wait and a plain message for each failure."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import huggingface_hub as client
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from tts_jax.errors import CheckpointError, gibibytes

# How long to wait for the Hub when there is a cached copy to use, and for a model that is not needed.
_SECONDS_WITH_A_COPY, _SECONDS_IF_OPTIONAL = 3, 10

# The client's sockets overflow on a wait of over 24 days, which is how some users say "no limit".
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Snapshot:
    """One commit of a repository, in the client's cache.

    Attributes:
        patience: The seconds to wait for the Hub when the cache lacks a file.
        listing: The repository's files, unless the cache does not say and the Hub has not answered.
    """

    repository: str
    folder: Path
    patience: float
    listing: frozenset[str] | None
    answered: bool

    @classmethod
    def open(cls, repository: str, revision: str | None, files: Sequence[str], optional: bool) -> Self:
        """Downloads `files` from the commit that `revision` names, or else uses the cached commit."""
        patience = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _SECONDS_IF_OPTIONAL if optional else math.inf)
        with disable_progress_bars(), _explaining(repository, revision):
            cached = _cached(repository, revision, files)
            listing = _cached_listing(repository, cached.name) if cached else None
            if cached and listing and cached.name == revision:
                return cls(repository, cached, patience, listing, answered=False)
            try:
                seconds = min(patience, _SECONDS_WITH_A_COPY) if cached else patience
                commit, latest = _ask(repository, revision, seconds)
                if not (wanted := sorted(latest.intersection(files))):
                    raise CheckpointError(f"{repository} has no {files[0]}{about_gguf(latest)}")
                folder = Path(client.snapshot_download(repository, revision=commit, allow_patterns=wanted))
            except Exception as error:
                if not cached or isinstance(error, errors.RevisionNotFoundError):
                    raise
                if isinstance(error, TimeoutError):
                    _log.warning("The Hub does not answer, so the cached copy of %s is used", repository)
                return cls(repository, cached, patience, listing, answered=False)
        if folder != cached:
            # This records the commit under the revision's name, for a later run without the Hub.
            with contextlib.suppress(OSError, errors.RevisionResolutionError):
                within(patience, lambda: client.resolve_revision(repository, revision=revision))
        return cls(repository, folder, patience, latest, answered=True)

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads whichever of `files` the repository has and the cache lacks."""
        commit = self.folder.name
        if self._missing(files) and not self.answered:
            with _explaining(self.repository, None):
                self.listing, self.answered = _ask(self.repository, commit, self.patience)[1], True
        if not (missing := self._missing(files)):
            return
        with _explaining(self.repository, None):
            with disable_progress_bars():
                planned = client.snapshot_download(
                    self.repository, revision=commit, allow_patterns=missing, dry_run=True
                )
            size = sum(x.file_size or 0 for x in planned if x.will_download)
            if size > (free := shutil.disk_usage(self.folder).free):
                raise CheckpointError(
                    f"{self.repository} needs {gibibytes(size)} of disk, but {self.folder} has "
                    f"{gibibytes(free)} free; make room, or set HF_HOME to a folder on another disk"
                )
            client.snapshot_download(self.repository, revision=commit, allow_patterns=missing)

    def _missing(self, files: Sequence[str]) -> list[str]:
        listed = [file for file in files if self.listing is None or file in self.listing]
        return [file for file in listed if not (self.folder / file).exists()]


def within[Value](seconds: float, function: Callable[[], Value]) -> Value:
    """Raises `TimeoutError` if `function` takes longer. It is then left behind, and holds up no exit."""
    outcome: concurrent.futures.Future[Value] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not concurrent.futures.wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def about_gguf(files: Iterable[str]) -> str:
    """What to add to a message about a missing file."""
    is_gguf = any(file.endswith(".gguf") for file in files)
    return "; GGUF is not supported, so use the model's safetensors copy with --quantize int8" * is_gguf


def _ask(repository: str, revision: str | None, seconds: float) -> tuple[str, frozenset[str]]:
    """A revision's commit and files. The client limits its waits for a download, but not for these."""

    def ask() -> tuple[str, frozenset[str]]:
        commit = str(client.model_info(repository, revision=revision, timeout=2 * seconds).sha)
        listing = _cached_listing(repository, commit) or client.list_repo_files(repository, revision=commit)
        return commit, frozenset(listing)

    try:
        return within(seconds, ask)
    except (OSError, errors.HFValidationError):
        raise
    except Exception as error:  # Those of HTTP itself: no route, a bad proxy, or a page that is no answer.
        raise ConnectionError(error) from error


def _cached(repository: str, revision: str | None, files: Sequence[str]) -> Path | None:
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        return Path(
            client.snapshot_download(
                repository, revision=revision, allow_patterns=[*files], local_files_only=True
            )
        )
    return None


def _cached_listing(repository: str, commit: str) -> frozenset[str] | None:
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in client.get_cached_repo_tree(repository, revision=commit))
    return None


@contextlib.contextmanager
def _explaining(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # The failures of the client, of HTTP and of Xet have no common type.
        raise CheckpointError(_explain(error, repository, revision)) from error


def _explain(error: BaseException, repository: str, revision: str | None) -> str:
    # The client reports a failure as a miss in its cache, with the failure as the cause.
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    match cause:
        case errors.GatedRepoError():
            return (
                f"{repository} is gated; ask for access at https://huggingface.co/{repository}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        case errors.RevisionNotFoundError():
            return f"{repository} has no revision {revision!r}"
        case errors.HFValidationError():
            return f"{repository!r} is neither a folder nor a Hub id such as Qwen/Qwen3-8B"
        case errors.HfHubHTTPError() if cause.response.status_code in (401, 403, 404):
            name = f"{repository}@{revision}" if revision else repository
            return (
                f"the model {name} was not found as a folder or on the Hub; check the "
                "spelling, or run `hf auth login` if it is private"
            )
        case errors.HfHubHTTPError() if cause.response.status_code == 429:
            return (
                f"the Hub refuses {repository} for now, after too many requests; "
                "wait a few minutes, or run `hf auth login` for a higher limit"
            )
        case errors.HfHubHTTPError():
            return f"the Hub answered {cause.response.status_code} for {repository}; try again later"
        case TimeoutError():
            return (
                f"the Hub does not answer, and {repository} is not in the local cache; "
                "check the network, raise HF_HUB_DOWNLOAD_TIMEOUT, or give a folder"
            )
        case ConnectionError():
            return (
                f"cannot reach the Hub, and {repository} is not in the local cache; "
                "check the network, any proxy and HF_HUB_OFFLINE, or give a folder"
            )
    return f"cannot download {repository} ({cause}); check the network and the disk, and try again"
