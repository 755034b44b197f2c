"""Tiny random-weight checkpoints of the real architectures, built without a download."""

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

WORDS = "photo of the cat dog cup person car bad large small art in video game itap origami".split()  # noqa: SIM905


def _make_tokenizer():
    """Return a small CLIP tokenizer: bytes, merges that make each of WORDS one token, and `!` as padding."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters)]
    merges = []
    for word in WORDS:
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        merges += [("".join(pieces[:end]), pieces[end]) for end in range(1, len(pieces))]
    merges = list(dict.fromkeys(merges))
    tokens += ["".join(pair) for pair in merges] + ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return hf.CLIPTokenizer(vocab=vocab, merges=merges, pad_token="!", model_max_length=40)


def save_tiny_model(directory, *, v2=False, seed=0, full_size=False):
    """Save a checkpoint with a 96-pixel input, 36 regions of dimension 32 and 40 text positions.

    `full_size` uses B/32's sizes instead. Returns `directory`.
    """
    prefix = "Owlv2" if v2 else "OwlViT"
    tokenizer = _make_tokenizer()
    tower_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    vision_config = {**tower_config, "image_size": 96, "patch_size": 16}
    if full_size:
        tower_config, vision_config = {}, {}
    special_token_ids = {"bos_token_id": len(tokenizer) - 2, "eos_token_id": len(tokenizer) - 1}
    config = getattr(hf, f"{prefix}Config")(
        text_config={
            **tower_config,
            **special_token_ids,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 40,
        },
        vision_config=vision_config,
        projection_dim=tower_config.get("hidden_size", 512),
    )
    torch.manual_seed(seed)
    model = getattr(hf, f"{prefix}ForObjectDetection")(config).eval()
    with torch.no_grad():
        # The default initialisation saturates the heads, and ties every score.
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, module.in_features**-0.5)
        model.class_head.logit_scale.weight.mul_(0.2)
        model.class_head.logit_scale.bias.fill_(4)
        model.class_head.logit_shift.weight.mul_(0.1)
        model.class_head.logit_shift.bias.fill_(-0.3)
        model.box_head.dense2.bias.copy_(torch.tensor([0, 0, 1.0, 1.0]))
    model.save_pretrained(directory)
    size = dict.fromkeys(("height", "width"), config.vision_config.image_size)
    image_processor = getattr(hf, f"{prefix}ImageProcessorPil")(size=size)
    getattr(hf, f"{prefix}Processor")(image_processor, tokenizer).save_pretrained(directory)
    return directory
