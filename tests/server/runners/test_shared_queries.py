"""Concurrent requests for one new vocabulary share the computation of its queries."""

import threading

import pytest

from owlbench import Vocabulary
from owlbench_server.scheduling.text_embedder import TextEmbedder

TIMEOUT_SECONDS = 120


@pytest.mark.parametrize(("cancel_first", "expected_count"), [(False, 1), (True, 2)])
def test_queries_are_computed_once_unless_cancelled(tiny_detector, monkeypatch, cancel_first, expected_count):
    embed_calls, resume_event, embed = [], threading.Event(), TextEmbedder.embed_texts
    start_event = threading.Event()

    def embed_when_resumed(embedder, texts):
        embed_calls.append(texts)
        start_event.set()
        assert resume_event.wait(TIMEOUT_SECONDS)
        return (yield from embed(embedder, texts))

    monkeypatch.setattr(TextEmbedder, "embed_texts", embed_when_resumed)
    vocabulary = Vocabulary([f"shared {cancel_first}"])
    first, *others = (tiny_detector.runner.submit_queries(vocabulary) for _ in range(4))
    assert start_event.wait(TIMEOUT_SECONDS)
    if cancel_first:
        first.cancel()
    resume_event.set()
    assert len({id(future.result(TIMEOUT_SECONDS)) for future in others}) == 1
    assert len(embed_calls) == expected_count
