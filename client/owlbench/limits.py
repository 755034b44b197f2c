"""Input limits, which every interface enforces."""

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 120_000_000
MAX_IMAGE_SIDE = 100_000  # pixels. Decoding and resizing also take memory for each row
MAX_TEXTS = 50_000  # phrases × templates in one vocabulary
MAX_TEXT_CHARACTERS = 1_000  # bounds the tokenizer's work; the text tower's limit is far lower
MAX_EXAMPLES = 2_000  # example boxes in one vocabulary
MAX_TOP_K = 50_000
MAX_TILES = 64
MAX_YAML_BYTES = 32 * 2**20
MAX_YAML_NODES = 10 * MAX_TEXTS  # scalars and collections, with aliases expanded
MAX_SCORES = 2**28  # regions × prompts on one image: a gibibyte of logits
MAX_NETWORK_BYTES = 16 * 2**20  # of a second stage's weights
MAX_CANDIDATES = 2_048  # boxes that a second stage crops from one image
