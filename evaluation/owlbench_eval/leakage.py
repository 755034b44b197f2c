"""Recording the images that a vocabulary was fitted on, and detecting them in a later evaluation."""

from dataclasses import replace

from owlbench._internal.text import format_count, quote_value
from owlbench.vocabulary import Vocabulary
from owlbench_eval.inference import DatasetRunner
from owlbench_server.perceptual_hash import decode_tokens, encode_token, find_copies

_MAX_HASH_COUNT = 20_000  # 7 MB, which keeps the vocabulary file within MAX_YAML_BYTES


def add_fitted_images(vocabulary: Vocabulary, runner: DatasetRunner) -> Vocabulary:
    """Return `vocabulary` with the content and perceptual hashes of the images of `runner` in `fitted_on`."""
    count = min(len(runner), _MAX_HASH_COUNT - len(decode_tokens(vocabulary.fitted_on)))
    tokens = map(encode_token, runner.session.cache.get_perceptual_hashes(runner.lookup, range(count)))
    fitted_on = {*vocabulary.fitted_on, *filter(None, runner.lookup.keys), *tokens}
    return replace(vocabulary, fitted_on=tuple(sorted(fitted_on)))


def count_fitted_images(vocabulary: Vocabulary, runner: DatasetRunner) -> tuple[int, int]:
    """Count the images of `runner` that are identical to one in `fitted_on`, and those that are copies."""
    fitted_keys = set(vocabulary.fitted_on)
    other_indices = [index for index, key in enumerate(runner.lookup.keys) if key not in fitted_keys]
    copy_count = 0
    if references := decode_tokens(vocabulary.fitted_on):
        hashes = runner.session.cache.get_perceptual_hashes(runner.lookup, other_indices)
        copy_count = int(find_copies(hashes, references).sum())
    return len(runner) - len(other_indices), copy_count


def make_leak_notices(vocabulary: Vocabulary, runner: DatasetRunner) -> list[str]:
    """Return one notice if `vocabulary` was tuned on any image of `runner`, and otherwise none."""
    identical_count, copy_count = count_fitted_images(vocabulary, runner)
    if not identical_count + copy_count:
        return []
    copies = f" ({copy_count:,} as re-saved copies or near-identical frames)" if copy_count else ""
    return [
        f"NOT A HELD-OUT FIGURE: the vocabulary {quote_value(vocabulary.name)} was fitted on "
        f"{identical_count + copy_count:,} of these {format_count(len(runner), 'image')}{copies}, so its "
        "scores here are too high. Evaluate it on other images."
    ]
