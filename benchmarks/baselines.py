"""The baselines that owlbench is timed against."""

import io
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from PIL import Image

from owlbench.boxes import convert_cxcywh_to_xyxy
from owlbench_server import DEFAULT_MODEL
from owlbench_server.models.checkpoint import read_checkpoint
from owlbench_server.models.files import find_model_files

import torch  # isort: skip (after owlbench, which sets OpenMP's wait policy)

TEMPLATE = "a photo of a {}"


def _load_model(dtype: torch.dtype, directory: object) -> tuple:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.OwlViTForObjectDetection.from_pretrained(directory, dtype=dtype)
    return transformers.OwlViTProcessor.from_pretrained(directory), model


def make_transformers_baseline(prompts: Sequence[str]) -> Callable[[bytes], object]:
    """Return a function that detects in one JPEG in float32, as the transformers documentation does."""
    processor, model = _load_model(torch.float32, find_model_files(DEFAULT_MODEL).directory)
    texts = [[TEMPLATE.format(prompt) for prompt in prompts]]

    @torch.inference_mode()
    def detect_image(jpeg: bytes) -> object:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        outputs = model(**processor(text=texts, images=image, return_tensors="pt"))
        return processor.post_process_grounded_object_detection(outputs, target_sizes=[image.size[::-1]])

    return detect_image


def make_tuned_baseline(
    prompts: Sequence[str], *, compiled: bool = False, device: str = "cpu", model_name: object = DEFAULT_MODEL
) -> Callable[[Sequence[bytes]], object]:
    """Return a function that runs the bfloat16 image tower and `decode_regions`, with cached prompts."""
    from owlbench.images import ImageHeader
    from owlbench.options import DecodeOptions
    from owlbench_server.postprocessing.decode import decode_regions
    from owlbench_server.postprocessing.queries import Queries
    from owlbench_server.postprocessing.region_batch import RegionBatch

    processor, model = _load_model(torch.bfloat16, find_model_files(str(model_name)).directory)
    model.to(device).requires_grad_(False)
    tokens = processor(text=[TEMPLATE.format(prompt) for prompt in prompts], return_tensors="pt").to(device)
    vectors = torch.nn.functional.normalize(model.owlvit.get_text_features(**tokens).pooler_output.float())
    queries = Queries(tuple(prompts), vectors, torch.zeros(0, dtype=torch.int64, device=device))

    def encode_pixels(pixels: torch.Tensor) -> list[torch.Tensor]:
        grid = model.image_embedder(pixels)[0]
        features, head = grid.flatten(1, 2), model.class_head
        boxes = model.box_predictor(features, grid).float()
        return [
            convert_cxcywh_to_xyxy(boxes),
            torch.nn.functional.normalize(head.dense0(features).float(), dim=-1),
            head.logit_shift(features)[..., 0].float(),
            head.elu(head.logit_scale(features))[..., 0].float() + 1,
        ]

    run_tower = torch.compile(encode_pixels, options={"freezing": True}) if compiled else encode_pixels

    @torch.inference_mode()
    def detect_images(jpegs: Sequence[bytes]) -> object:
        images = [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in jpegs]
        pixels = processor(images=images, return_tensors="pt").pixel_values.to(device, torch.bfloat16)
        headers = [ImageHeader(*image.size, 1) for image in images]
        return decode_regions(RegionBatch(*run_tower(pixels), headers), queries, DecodeOptions())

    return detect_images


@cache
def make_tower_baseline(precision: str, *, throughput_mode: bool = False) -> Callable[[int], object]:
    """Return a function that runs only the OpenVINO image tower, on `count` preprocessed images."""
    import openvino as ov

    from owlbench_server.backends.openvino_cache import get_converted_towers

    path = get_converted_towers(read_checkpoint(find_model_files(DEFAULT_MODEL)), "float32", None).image
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "THROUGHPUT" if throughput_mode else "LATENCY",
    }
    infer_queue = ov.AsyncInferQueue(ov.Core().compile_model(path, "CPU", settings))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 768, 768, 3), np.uint8)

    def run_tower(count: int) -> None:
        for _ in range(count):
            infer_queue.start_async([pixels])
        infer_queue.wait_all()

    return run_tower
