"""Prometheus metrics. No label contains text from a client."""

from collections.abc import Mapping

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from owlbench_server.service.admission import Admission
from owlbench_server.service.transfers import TransferLimiter
from owlbench_server.service.weights_cache import WeightsCache

_SECONDS_BUCKETS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    120,
)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "owlbench_requests", "Calls and stream items, by outcome", ["method", "code"], registry=registry
        )
        self._request_seconds = Histogram(
            "owlbench_request_seconds",
            "Latency of successes",
            ["method"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self._stage_seconds = Histogram(
            "owlbench_stage_seconds",
            "Time in each stage",
            ["stage"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "owlbench_batch_size",
            "Images in one pass of the tower",
            buckets=_BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self._queued_requests = Gauge(
            "owlbench_queue_requests", "Accepted and not yet answered", registry=registry
        )
        self._queued_bytes = Gauge("owlbench_queue_bytes", "Bytes reserved by admission", registry=registry)
        self._weights_bytes = Gauge(
            "owlbench_weights_bytes", "Cached second-stage weights", registry=registry
        )

    def watch_admission(self, admission: Admission) -> None:
        self._queued_requests.set_function(lambda: admission.request_count)
        self._queued_bytes.set_function(lambda: admission.byte_count)

    def watch_weights(self, cache: WeightsCache) -> None:
        self._weights_bytes.set_function(lambda: cache.byte_count)

    def watch_transfers(self, limiter: TransferLimiter) -> None:
        for name, description, get_value in (
            ("open_calls", "Calls that are open, admitted or not", lambda: limiter.call_count),
            ("upload_bytes", "Received and not yet admitted", lambda: limiter.upload_bytes),
            ("reply_bytes", "Replies not yet sent", lambda: limiter.reply_bytes),
        ):
            Gauge(f"owlbench_{name}", description, registry=self.registry).set_function(get_value)
        limiter.on_eviction = Counter(
            "owlbench_evictions",
            "Calls ended to limit open calls, upload bytes and reply bytes",
            registry=self.registry,
        ).inc

    def count_request(self, method: str, code: grpc.StatusCode) -> None:
        self._requests.labels(method, code.name).inc()

    def record_timings(self, method: str, seconds: float, stages: Mapping[str, float]) -> None:
        self._request_seconds.labels(method).observe(seconds)
        for stage, stage_seconds in stages.items():
            self._stage_seconds.labels(stage).observe(stage_seconds)
