"""Fetches a model's files from the Hugging Face Hub: its configuration and safetensors weights, and never code."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from treadle.errors import InputError
from treadle.vision.networks.pretrained import model_folder
from treadle.vision.networks.pretrained.model_folder import CONFIG, INDEX, PREPROCESSOR, WEIGHTS

_OFFLINE_ADVICE = "go online, give --weights a local copy of its folder, or train from scratch with --weights none"


def fetch(name: str) -> tuple[Path, str]:
    """Download `OWNER/NAME[@REVISION]`. Return its folder in the Hub's cache, and `OWNER/NAME@COMMIT`."""
    repository, _, revision = name.removeprefix("hf-hub:").partition("@")
    with _as_input_error(name):
        if (config := _download(repository, CONFIG, revision or None)) is None:
            raise InputError(f"{name} has no {CONFIG}, so it is not a model of transformers or timm; choose another")
        commit = config.parent.name
        if "model_type" in model_folder.read_object(config):
            _download(repository, PREPROCESSOR, commit)
        if _download(repository, WEIGHTS, commit) is None:
            if (index := _download(repository, INDEX, commit)) is None:
                raise InputError(
                    f"{name} has no safetensors weights, and a pickle can run code; choose another model or "
                    "revision, or convert a copy that you trust and give --weights its folder"
                )
            for shard in model_folder.shard_names(index):
                _download(repository, shard, commit)
    return config.parent, f"{name.partition('@')[0]}@{commit}"


def _download(repository: str, file: str, revision: str | None) -> Path | None:
    """Download a file, or return None if the repository lacks it. For a commit hash, try the local cache first."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        if (cached := try_to_load_from_cache(repository, file, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        if file in (WEIGHTS, INDEX):
            logging.getLogger("treadle").info("fetching %s of %s from the Hugging Face Hub", file, repository)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")  # Silenced, since it logs each retry.
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # huggingface_hub and its HTTP client share no base exception.
        raise InputError(f"{name} {_cause(error)}") from None
    finally:
        logger.setLevel(level)


def _cause(error: Exception) -> str:
    detail = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    if isinstance(error, errors.GatedRepoError):
        return "is gated; accept its terms on its page at huggingface.co, and run `hf auth login`"
    if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        return (
            "is neither a folder here nor a model on the Hugging Face Hub; check the spelling, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "names a revision that the repository does not have; check what follows the @"
    if isinstance(error, (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled)):
        return f"is not in the cache, and the Hugging Face Hub cannot be reached; {_OFFLINE_ADVICE}"
    if isinstance(error, errors.HfHubHTTPError):
        return f"was refused by the Hugging Face Hub ({detail}); check the name, or try again later"
    if isinstance(error, OSError) and error.errno:
        return f"cannot be stored ({detail}); set HF_HOME to a folder that has room and can be written"
    return f"did not download completely ({detail}); run the command again"
