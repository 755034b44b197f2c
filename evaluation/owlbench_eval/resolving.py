"""Loading vocabularies, and resolving them against a data set's classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from owlbench._internal.files import StrPath
from owlbench._internal.prompt_notices import make_prompt_notices
from owlbench._internal.text import (
    escape_surrogates,
    format_count,
    format_list,
    format_suggestion,
    quote_value,
)
from owlbench.errors import InvalidInputError
from owlbench.options import Options, validate_options
from owlbench.request import combine_examples
from owlbench.vocabulary import (
    BUILT_IN_TEMPLATES,
    Vocabulary,
    VocabularySource,
    is_vocabulary_name,
    match_names,
)
from owlbench_eval.datasets import Dataset
from owlbench_eval.datasets.cleaning import list_unnamed_classes
from owlbench_eval.detection_limits import fit_limits
from owlbench_eval.report import disambiguate_run_names, name_results_files
from owlbench_eval.session import Session

_MAX_LISTED_CLASSES = 10  # classes in one notice


def load_vocabularies(
    sources: Sequence[VocabularySource], session: Session
) -> tuple[list[Vocabulary], list[str]]:
    """Return each source's vocabulary, and a notice for each name that was looked up on the server.

    A name means the served vocabulary, or else a built-in one. Raises InvalidInputError if it is neither.
    """
    server, vocabularies, notices = session.config.server_name, [], []
    for source in sources:
        if server and isinstance(source, str) and is_vocabulary_name(source):
            served_names = session.model.server_info().vocabularies
            name = quote_value(source)
            if source in served_names:
                source = session.model.get_vocabulary(source)
                notices.append(f"{name} is the vocabulary that {server} serves.")
            elif source in BUILT_IN_TEMPLATES:
                notices.append(f"{name} is the built-in vocabulary: {server} serves none of that name.")
            else:
                raise InvalidInputError(
                    f"vocabulary {name} is not a file, not one of {', '.join(BUILT_IN_TEMPLATES)}, and not "
                    f"on {server}, which has "
                    f"{format_list(map(quote_value, served_names), 20) or 'none'}"
                )
        vocabularies.append(Vocabulary.load(source))
    return vocabularies, notices


def name_runs(
    vocabularies: Sequence[Vocabulary], sources: Sequence[VocabularySource], result_paths: Sequence[StrPath]
) -> tuple[list[Vocabulary], list[str]]:
    """Return `vocabularies` and the names of the results files, with colliding names taken from the paths."""
    for index, source in enumerate(sources):
        if source in sources[:index]:
            name = quote_value(vocabularies[index].name)
            raise InvalidInputError(f"two runs are named {name}, because that vocabulary is given twice")
    paths = [_get_file_path(source) for source in sources]
    name_counts = Counter(each.name for each in vocabularies)
    names = [
        escape_surrogates(path.stem) if path and name_counts[each.name] > 1 else each.name
        for each, path in zip(vocabularies, paths, strict=True)
    ]
    names = disambiguate_run_names([*names, *name_results_files(result_paths)], [*paths, *result_paths])
    renamed = [
        each if name == each.name else replace(each, name=name)
        for each, name in zip(vocabularies, names, strict=False)
    ]
    return renamed, names[len(renamed) :]


def _get_file_path(source: VocabularySource) -> Path | None:
    is_file = not (isinstance(source, Vocabulary) or (isinstance(source, str) and is_vocabulary_name(source)))
    return Path(str(source)) if is_file else None


def resolve_vocabulary(
    vocabulary: Vocabulary,
    dataset: Dataset,
    options: Options,
    *,
    tuning: bool = False,
    max_detections: int | None = None,
    session: Session | None = None,
) -> tuple[Vocabulary, list[str]]:
    """Return `vocabulary` with the classes of `dataset` and every option set, and notices about it.

    `options` override those of `vocabulary`. `session` resolves its examples, if it has any. Raises
    InvalidInputError if `vocabulary` and `dataset` share no class.
    """
    names = dataset.class_names
    dataset.match_classes(validate_options(options).get("class_thresholds") or (), "class_thresholds")
    known_names = names + dataset.excluded_class_names
    if vocabulary.classes and not match_names(vocabulary.classes, known_names):
        raise InvalidInputError(
            f"the vocabulary {quote_value(vocabulary.name)} has no class in common with the data set: it has "
            f"{format_list(vocabulary.classes)}, and the data set has {format_list(known_names)}; "
            "use those names"
        )
    notices = []
    if unknown := _find_unknown_classes(vocabulary, known_names):
        suggestions = [
            quote_value(key) + format_suggestion(key, known_names) for key in unknown[:_MAX_LISTED_CLASSES]
        ]
        notices.append(
            f"The vocabulary {quote_value(vocabulary.name)} names "
            f"{format_count(len(unknown), 'class', 'classes')} that the data set lacks, which will not be "
            f"scored: {format_list(suggestions + unknown[_MAX_LISTED_CLASSES:], _MAX_LISTED_CLASSES)}."
        )
    if not (tuning or vocabulary.learned):
        _validate_class_names(vocabulary, dataset)
    limits = fit_limits(
        dataset, vocabulary, top_k=options.get("top_k"), max_detections=max_detections, tuning=tuning
    )
    # Before the classes are replaced, so that the queries are those that `detect` and `serve` compute.
    if session and (combined := combine_examples(None, vocabulary, None, None, options)):
        vocabulary = session.resolve_examples(combined[0])
    vocabulary.validate_examples_resolved()
    resolved = vocabulary.resolve(names, **options | {"top_k": limits.top_k})
    notices += [
        f"In the vocabulary {quote_value(vocabulary.name)}: {notice}"
        for notice in make_prompt_notices(resolved)
    ]
    return resolved, notices


def _validate_class_names(vocabulary: Vocabulary, dataset: Dataset) -> None:
    """Raise InvalidInputError if a class would be prompted with the placeholder for its missing name."""
    unnamed_classes = list_unnamed_classes(dataset)
    listed_classes = match_names(vocabulary.classes, unnamed_classes)
    if unlisted_classes := [name for name in unnamed_classes if name not in listed_classes]:
        raise InvalidInputError(
            f"{dataset.source} has no names for {format_list(unlisted_classes)}, and a text prompt needs "
            "one; name them there (`names` in data.yaml), or give their phrases in a vocabulary, as in "
            f"`classes: {{{unlisted_classes[0]}: dog}}`"
        )


def _find_unknown_classes(vocabulary: Vocabulary, names: Sequence[str]) -> list[str]:
    unknown: list[str] = []
    for keys in (
        vocabulary.classes,
        vocabulary.class_templates,
        vocabulary.get_decode_options().class_thresholds,
    ):
        matched = set(match_names(keys, names).values())
        unknown += [key for key in keys if key not in matched]
    return list(dict.fromkeys(unknown))
