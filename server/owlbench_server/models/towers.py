"""The image and text towers: transformers' OWL model as two modules, which every back end executes."""

import torch
import transformers
from torch import Tensor, nn

from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.loading import load_pretrained


class ImageTower(nn.Module):
    """Maps (B, S, S, 3) pixels to float32 cxcywh boxes, unit embeddings, logit shifts and logit scales."""

    mean: Tensor
    gain: Tensor
    box_bias: Tensor

    def __init__(
        self, model: "transformers.OwlViTForObjectDetection", checkpoint: Checkpoint, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.vision = getattr(model, checkpoint.model_type).vision_model
        self.norm = model.layer_norm
        self.embed = model.class_head.dense0
        head = model.box_head
        self.box_hidden = nn.Sequential(head.dense0, head.gelu, head.dense1, head.gelu)
        self.box, self.shift, self.scale = (
            head.dense2,
            model.class_head.logit_shift,
            model.class_head.logit_scale,
        )
        config = checkpoint.image_processor
        factor = config.rescale_factor if config.do_rescale else 1.0
        mean, std = (config.image_mean, config.image_std) if config.do_normalize else ((0, 0, 0), (1, 1, 1))
        self.register_buffer("mean", torch.tensor(mean) / factor)
        self.register_buffer("gain", factor / torch.tensor(std))
        self.register_buffer("box_bias", model.box_bias)
        if dtype != torch.float32:
            self._cast_matmuls(dtype)

    def _cast_matmuls(self, dtype: torch.dtype) -> None:
        """Cast only the large matrix products to `dtype`.

        With the patch embedding, the residual stream and the last layer of each head in float32, the typical
        logit error is a fifth of that with everything in 16 bits, for 1% more time.
        """
        for layer in self.vision.encoder.layers:
            layer.layer_norm1 = nn.Sequential(layer.layer_norm1, _Cast(dtype))
            layer.layer_norm2 = nn.Sequential(layer.layer_norm2, _Cast(dtype))
            layer.self_attn.to(dtype)
            layer.mlp.to(dtype)
        self.embed, self.box_hidden = (
            nn.Sequential(_Cast(dtype), module.to(dtype), _Cast(torch.float32))
            for module in (self.embed, self.box_hidden)
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        normalised = ((pixels.float() - self.mean) * self.gain).permute(0, 3, 1, 2)
        tokens = self.vision.post_layernorm(self.vision(pixel_values=normalised).last_hidden_state)
        features = self.norm(tokens[:, 1:] * tokens[:, :1])  # each patch, gated by the class token
        boxes = torch.sigmoid(self.box(self.box_hidden(features)) + self.box_bias)
        embeddings = _normalize_vectors(self.embed(features))
        return (
            boxes,
            embeddings,
            self.shift(features)[..., 0],
            nn.functional.elu(self.scale(features)[..., 0]) + 1,
        )


class TextTower(nn.Module):
    """Maps (T, L) token ids to (T, D) unit embeddings. Attention is causal, so padding needs no mask."""

    def __init__(self, model: "transformers.OwlViTForObjectDetection", checkpoint: Checkpoint) -> None:
        super().__init__()
        backbone = getattr(model, checkpoint.model_type)
        self.text, self.projection = backbone.text_model, backbone.text_projection

    def forward(self, token_ids: Tensor) -> Tensor:
        return _normalize_vectors(self.projection(self.text(input_ids=token_ids).pooler_output))


def load_towers(checkpoint: Checkpoint, precision: str) -> tuple[ImageTower, TextTower, str]:
    """Return both towers on the CPU, and the tokenizer as JSON for the tokenizers library."""
    model_class = {"owlvit": "OwlViTForObjectDetection", "owlv2": "Owlv2ForObjectDetection"}[
        checkpoint.model_type
    ]
    model, tokenizer = load_pretrained(checkpoint, model_class, "CLIPTokenizer", attn_implementation="sdpa")
    image_tower, text_tower = (
        ImageTower(model, checkpoint, getattr(torch, precision)).eval(),
        TextTower(model, checkpoint).eval(),
    )
    return image_tower, text_tower, tokenizer.backend_tokenizer.to_str()


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)


def _normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().sum(-1, keepdim=True).sqrt() + 1e-6)
