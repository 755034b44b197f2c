"""The dimensions and preprocessing of an OWL-ViT or OWLv2 model, read without importing transformers."""

from dataclasses import dataclass

import msgspec

from owlbench_server.models.files import ModelFiles, read_config_file


# The defaults below are those of transformers, which a saved configuration may omit.
class _VisionConfig(msgspec.Struct):
    image_size: int = 768
    patch_size: int | None = None


class _TextConfig(msgspec.Struct):
    hidden_size: int = 512
    max_position_embeddings: int = 16


class _ModelConfig(msgspec.Struct):
    vision_config: _VisionConfig = msgspec.field(default_factory=_VisionConfig)
    text_config: _TextConfig = msgspec.field(default_factory=_TextConfig)


class ImageProcessorConfig(msgspec.Struct, frozen=True):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    rescale_factor: float = 1 / 255
    resample: int = 3
    do_rescale: bool = True
    do_normalize: bool = True


class _ProcessorConfig(msgspec.Struct):
    image_processor: ImageProcessorConfig | None = None


@dataclass(frozen=True)
class Checkpoint(ModelFiles):
    """An OWL model's files and dimensions. owlvit stretches an image to a square, and owlv2 pads it."""

    image_size: int  # the side of the tower's input, in pixels
    region_count: int
    dimension: int  # of an embedding
    max_tokens: int  # of a text, its start and end tokens included
    image_processor: ImageProcessorConfig


def read_checkpoint(files: ModelFiles) -> Checkpoint:
    """Return the configuration of an OWL model, or raise InvalidInputError if its JSON is malformed."""
    config = read_config_file(files.directory / "config.json", _ModelConfig)
    vision_config = config.vision_config
    patch_size = vision_config.patch_size or {"owlvit": 32, "owlv2": 16}[files.model_type]
    path = files.directory / "processor_config.json"
    nested_config = read_config_file(path, _ProcessorConfig).image_processor if path.exists() else None
    return Checkpoint(
        **vars(files),
        image_size=vision_config.image_size,
        region_count=(vision_config.image_size // patch_size) ** 2,
        dimension=config.text_config.hidden_size,
        max_tokens=config.text_config.max_position_embeddings,
        image_processor=nested_config
        or read_config_file(files.directory / "preprocessor_config.json", ImageProcessorConfig),
    )
