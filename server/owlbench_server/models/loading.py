"""Loading a checkpoint with transformers."""

from typing import Any

import torch

from owlbench._internal.text import format_list
from owlbench.errors import InvalidInputError
from owlbench_server.models.files import ModelFiles


def load_pretrained(
    files: ModelFiles, model_class: str, processor_class: str, **options: Any
) -> tuple[Any, Any]:
    """Return the float32 model on the CPU, and its processor, by their class names in transformers.

    Raises InvalidInputError if the files are corrupt or incomplete, or the model needs a missing package.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its load report lists unused weights, which are harmless
    try:
        model, loading_info = getattr(transformers, model_class).from_pretrained(
            files.directory, dtype=torch.float32, output_loading_info=True, **options
        )
        processor = getattr(transformers, processor_class).from_pretrained(files.directory)
    except ImportError as error:
        raise InvalidInputError(
            f"the model {files.name} needs a package that is not installed; for timm and torchvision, "
            f"install owlbench's extra `timm`. transformers raised: {' '.join(str(error).split())}"
        ) from error
    except Exception as error:  # corrupt files raise many types
        raise InvalidInputError(f"cannot load the model in {files.directory}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing_keys := loading_info["missing_keys"]:  # transformers would initialise these randomly
        raise InvalidInputError(
            f"the model in {files.directory} lacks weights for {format_list(sorted(missing_keys))}"
        )
    return model.requires_grad_(False), processor
