"""Prometheus metrics. Those that vLLM has too go by its names, so that its dashboards and routers work."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..events import Delta
from ..hardware.processes import resident_bytes
from .admission import Admission
from .models import Models, Served
from .outputs import Usage
from .plan_report import engine_stats
from .request_log import RequestRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    """Has its own registry, since a process may have several apps, and the host program's metrics too."""

    def __init__(self, models: Models, admission: Admission) -> None:
        self._models, self._admission = models, admission
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(name, meaning, ["model_name", label], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            made = Histogram(name, meaning, ["model_name"], registry=registry, buckets=buckets)
            for served in models.planned():  # so that each is there before its first request
                made.labels(served.name)
            return made

        self._first = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token")
        self._between = histogram("vllm:inter_token_latency_seconds", "From one token to the next")
        self._whole = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token")
        self._prompt = histogram("vllm:request_prompt_tokens", "Tokens in a prompt")
        self._generated = histogram("vllm:request_generation_tokens", "Tokens in a reply")
        self._successes = counter("vllm:request_success", "Finished replies", "finished_reason")
        self._failures = counter("snugllm:request_failure", "Requests refused or failed", "status")

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_failure(self, model: str, status: int) -> None:
        self._failures.labels(model or self._models.default_name, status).inc()

    def observer(self, record: RequestRecord) -> Callable[[Delta, Usage], None]:
        """A callback for one request's deltas, which records its TTFT, inter-token latency and totals."""
        model, arrived_at = record.model, record.arrived_at
        last, histogram, between = arrived_at, self._first.labels(model), self._between.labels(model)

        def observe(delta: Delta, usage: Usage) -> None:
            nonlocal last, histogram
            now = time.monotonic()
            histogram.observe(now - last)
            last, histogram = now, between
            record.first_token_at, record.last_token_at = record.first_token_at or now, now
            if delta.finish_reason:
                self._whole.labels(model).observe(now - arrived_at)
                self._prompt.labels(model).observe(usage.prompt)
                self._generated.labels(model).observe(usage.generated)
                reason = "length" if delta.finish_reason == "length" else "stop"
                self._successes.labels(model, reason).inc()

        return observe

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        readings = [(each.name, reading) for each in self._models.planned() for reading in _readings(each)]
        of_the_process = (
            ("snugllm:resident_bytes", "The process's RAM", resident_bytes()),
            ("snugllm:request_bytes", "RAM held by requests in flight", self._admission.held_bytes),
        )
        readings += ((self._models.default_name, reading) for reading in of_the_process)
        for model, (name, meaning, value) in readings:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families.setdefault(name, kind(name, meaning, labels=["model_name"])).add_metric([model], value)
        yield from families.values()


def _readings(served: Served) -> tuple[tuple[str, str, float], ...]:
    """A model's counters start again when it is loaded again."""
    stats = engine_stats(served.service)
    kv_cache_usage = stats.held_pages / (stats.pages or 1)
    return (
        ("vllm:num_requests_running", "Replies in the batch", stats.running),
        ("vllm:num_requests_waiting", "Replies in the queue", stats.waiting),
        ("vllm:kv_cache_usage_perc", "The KV cache in use, from 0 to 1", kv_cache_usage),
        ("vllm:num_preemptions_total", "Requests preempted for lack of KV cache", stats.preemptions),
        ("vllm:prompt_tokens_total", "Prompt tokens", stats.prompt_tokens),
        ("vllm:generation_tokens_total", "Generated tokens", stats.generated_tokens),
        ("vllm:prefix_cache_queries_total", "Prefix cache queries, in tokens", stats.prompt_tokens),
        ("vllm:prefix_cache_hits_total", "Prefix cache hits, in tokens", stats.cached_tokens),
        ("vllm:spec_decode_num_draft_tokens_total", "Draft tokens proposed", stats.draft_tokens),
        ("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens accepted", stats.accepted_tokens),
        ("snugllm:expert_cache_queries_total", "Experts looked up while decoding", stats.expert_lookups),
        ("snugllm:expert_cache_hits_total", "Experts found in the expert cache", stats.expert_hits),
        (
            "snugllm:planned_bytes",
            "The plan's total, on its device",
            served.plan.total_bytes if served.plan else 0,
        ),
        ("snugllm:model_loaded", "1 if the model is loaded", served.service is not None),
    )
