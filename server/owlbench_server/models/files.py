"""Finding, downloading and hashing a model's files, without loading the model."""

import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from owlbench._internal.files import StrPath, read_bytes
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError, OwlbenchError

OWL_MODEL_TYPES = ("owlvit", "owlv2")
GROUNDING_MODEL_TYPES = ("grounding-dino", "mm-grounding-dino")

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in transformers' order of preference
_CONFIG_PATTERNS = (
    *("*config.json", "*.index.json"),
    *("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "*tokens*.json"),
)
_SUPPORTED_MODELS = "an OWL-ViT, OWLv2, Grounding DINO or closed-set detection model"


class _ModelType(msgspec.Struct):
    model_type: str


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str  # the hub commit; for a directory, the start of `weights`
    directory: Path
    weights: str  # hash of the weight files
    digest: str  # hash of the weight and configuration files
    model_type: str  # as in config.json


def find_model_files(model: StrPath) -> ModelFiles:
    """Return the files of a directory, or of `NAME[@REVISION]` on the hub, which are downloaded once.

    Raises InvalidInputError if the model is absent, incomplete or not a supported detector.
    """
    name, directory, revision = str(model), Path(model).expanduser(), None
    if not (model and directory.is_dir()):
        name, _, requested_revision = name.partition("@")
        directory = _get_snapshot(name, requested_revision or None)
        revision = directory.name
    if missing_part := _find_missing_part(directory):
        raise InvalidInputError(
            f"the model in {directory} has no {missing_part}; save its processor and weights there"
        )
    weights = _hash_files(_list_weight_files(directory))
    config = _hash_files(sorted({path for pattern in _CONFIG_PATTERNS for path in directory.glob(pattern)}))
    digest = hashlib.sha256((weights + config).encode()).hexdigest()[:32]
    return ModelFiles(
        name, revision or weights[:12], directory.absolute(), weights, digest, _read_model_type(directory)
    )


def read_config_file[T](path: Path, config_type: type[T]) -> T:
    """Return a JSON file of a model as `config_type`, or raise InvalidInputError."""
    try:
        return msgspec.json.decode(read_bytes(path), type=config_type)
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"{path} does not describe {_SUPPORTED_MODELS}: {error}") from error


def _read_model_type(directory: Path) -> str:
    path = directory / "config.json"
    model_type = read_config_file(path, _ModelType).model_type
    if model_type not in (*OWL_MODEL_TYPES, *GROUNDING_MODEL_TYPES):
        from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

        # PaddlePaddle's models find text and page layout, and their processors return other outputs.
        if model_type not in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES or model_type.startswith("pp_"):
            raise InvalidInputError(
                f"{path} does not describe {_SUPPORTED_MODELS}: its model_type is {quote_value(model_type)}"
            )
    return model_type


def _get_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config_path = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config_path, str) and not _find_missing_part(Path(config_path).parent):
            return Path(config_path).parent
        return _download_snapshot(name, revision)
    except InvalidInputError:
        raise
    except Exception as error:  # the hub's HTTP and Xet clients raise types with no common base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        not_found = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError)
        if isinstance(error, (errors.HFValidationError, *not_found)):
            raise InvalidInputError(
                f"the model {quote_value(name)} is not a directory, and cannot be fetched from the hub: "
                f"{reason}"
            ) from error
        raise OwlbenchError(
            f"the download of the model {quote_value(name)} failed: {reason}. Check the network and the free "
            "disk space, then retry the command"
        ) from error


def _download_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import constants, hf_hub_download, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True  # its variable has no effect if the caller imported it first
    directory = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    _read_model_type(directory)  # rejects an unsupported model before its weights are downloaded
    logging.getLogger("owlbench").info("Downloading %s (once)", name)
    for weight_pattern in _WEIGHT_PATTERNS:
        if not _find_missing_part(directory):
            break
        patterns = [*_CONFIG_PATTERNS, weight_pattern]
        directory = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    return directory


def _list_weight_files(directory: Path) -> list[Path]:
    return next((paths for pattern in _WEIGHT_PATTERNS if (paths := sorted(directory.glob(pattern)))), [])


def _find_missing_part(directory: Path) -> str | None:
    """Return a description of the first required part that `directory` lacks, if any."""
    names = {path.name for path in directory.iterdir()}
    takes_text = _read_model_type(directory) in (*OWL_MODEL_TYPES, *GROUNDING_MODEL_TYPES)
    has_tokenizer = {"tokenizer.json", "vocab.txt"} & names or {"vocab.json", "merges.txt"} <= names
    parts = {
        "weights": _list_weight_files(directory),
        "tokenizer": has_tokenizer or not takes_text,
        "image processor settings": {"preprocessor_config.json", "processor_config.json"} & names,
    }
    return next((part for part, is_present in parts.items() if not is_present), None)


def _hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_compute_sha256, paths)).encode()).hexdigest()[:32]


def _compute_sha256(path: Path) -> str:
    target = Path(os.path.realpath(path))
    if target.parent.name == "blobs" and len(target.name) == 64:  # the hub names a large file by its SHA-256
        return target.name
    with target.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
