"""Vocabularies: the classes to detect, the phrases for each, and the options to decode with."""

from owlbench.vocabulary.example import Example, ExamplesByClass
from owlbench.vocabulary.model import BUILT_IN_TEMPLATES, Vocabulary, VocabularySource, is_vocabulary_name
from owlbench.vocabulary.names import Texts, match_known_names, match_names, validate_texts

__all__ = [
    "BUILT_IN_TEMPLATES",
    "Example",
    "ExamplesByClass",
    "Texts",
    "Vocabulary",
    "VocabularySource",
    "is_vocabulary_name",
    "match_known_names",
    "match_names",
    "validate_texts",
]
