"""Find a weights file and the JSON that describes it, on disk or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

import timm

from vitmask.errors import WeightsError
from vitmask.models import hugging_face
from vitmask.terminal import warn

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar", ".npz")


class _OutOfReachError(WeightsError):
    """A file is not in the cache, and the Hub cannot be asked whether there is one."""


def find_weights(source: str) -> tuple[Path, dict[str, Any]]:
    """The file, and the content of each JSON file beside it by its name."""
    return _local(Path(source)) if Path(source).exists() else _from_hub(source)


def _local(path: Path) -> tuple[Path, dict[str, Any]]:
    if path.is_dir():
        files = [path / name for name in (*_WEIGHT_FILES, "checkpoints/last.ckpt") if (path / name).is_file()]
        if not files:
            raise WeightsError(
                f"{path} has no {', '.join(_WEIGHT_FILES)} or checkpoints/last.ckpt. Name the file."
            )
        path = files[0]
    # Only Hub-style names vouch that the JSON beside a file is about that file.
    beside = (_CONFIG, _PREPROCESSOR) if path.name in _WEIGHT_FILES else ()
    return path, {name: _json(path.with_name(name)) for name in beside if path.with_name(name).is_file()}


def _from_hub(source: str) -> tuple[Path, dict[str, Any]]:
    """Offline, the cache holds only the files that timm or transformers happened to need."""
    repository, _, revision = source.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")
    if timm.is_model(repository) and "." in repository:
        repository = f"timm/{repository}"
    if repository.count("/") != 1 or repository.startswith(("/", ".", "~")) or repository.endswith(_SUFFIXES):
        raise WeightsError(
            f"There is no file {source}. model.weights is a path, or a Hub id such as owner/name."
        )

    documents = {}
    try:
        if file := _download(repository, revision, _CONFIG):
            documents[_CONFIG] = _json(file)
    except _OutOfReachError:
        if (config := _config_from_timm(repository)) is None:
            raise
        documents[_CONFIG] = config
    if "model_type" in documents.get(_CONFIG, {}):
        hugging_face.design(documents[_CONFIG], source)  # refuse before the large download
        try:
            if file := _download(repository, revision, _PREPROCESSOR):
                documents[_PREPROCESSOR] = _json(file)
        except _OutOfReachError:
            warn(
                f"The {_PREPROCESSOR} of {source} is not in the cache, so the defaults of transformers stand "
                "in. If its mean and deviation are not 0.5, set data.mean and data.std."
            )
    failure = None
    for name in _WEIGHT_FILES:
        try:
            if file := _download(repository, revision, name):
                return file, documents
        except _OutOfReachError as error:
            failure = failure or error
    raise failure or WeightsError(
        f"{source} has no {' or '.join(_WEIGHT_FILES)}. Download its weights and give the path."
    )


def _download(repository: str, revision: str, name: str) -> Path | None:
    """None if the repository has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:
        if is_offline := isinstance(error, LocalEntryNotFoundError):
            if try_to_load_from_cache(repository, name, revision=revision or None) is not None:
                return None  # the cache remembers that there is none
        elif isinstance(error, EntryNotFoundError):
            return None
        raise (_OutOfReachError if is_offline else WeightsError)(
            f"{repository} is not a local path, and the Hugging Face Hub did not give its {name} "
            f"({type(error).__name__}). Check the name and your connection, or give a local path."
        ) from error


def _config_from_timm(repository: str) -> dict[str, Any] | None:
    """timm knows its own weights, and so downloads no config.json with them."""
    owner, _, name = repository.partition("/")
    if owner != "timm" or name not in timm.list_pretrained():
        return None
    stated: Any = timm.get_pretrained_cfg(name)
    return {"architecture": name.partition(".")[0], "pretrained_cfg": stated.to_dict()}


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise WeightsError(f"{path} is not valid JSON ({error}). Copy it again.") from None
