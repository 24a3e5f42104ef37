"""Prometheus metrics. Those that vLLM has too bear its names, so its dashboards and benchmark read them."""

from collections.abc import Iterator
from typing import Any

import jax
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tts_jax.serving.scheduler import Scheduler

# Each name, with its field of the scheduler's totals or occupancy, and its help.
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Tokens in prompts that were not read again."),
    "vllm:generation_tokens": ("tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Times that an answer was set aside for want of memory."),
    "vllm:spec_decode_num_drafts": ("drafted_rounds", "Rounds with a draft, counted for each answer."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens drafted."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens that were accepted."),
    "tts_jax:rounds": ("rounds", "Rounds with or without a draft, counted for each answer."),
    "tts_jax:updates": ("updates", "Training steps of the drafter."),
    "tts_jax:rollbacks": ("rollbacks", "Returns to the last good adapter."),
}
_GAUGES = {
    "vllm:num_requests_running": ("running", "Answers that have a row."),
    "vllm:num_requests_waiting": ("waiting", "Answers that wait for a row."),
    "vllm:kv_cache_usage_perc": ("cache_share", "The share of the KV cache in use, from 0 to 1."),
}
_SECONDS = [step * 10.0**power for power in range(-2, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """The scheduler's counts are read when they are scraped, so they cost a step nothing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.answers = prometheus.Counter(
            "vllm:request_success", "Answers finished.", ["finished_reason"], registry=registry
        )
        self.first_token, self.latency = (
            prometheus.Histogram(name, description, buckets=_SECONDS, registry=registry)
            for name, description in (
                ("vllm:time_to_first_token_seconds", "From a request's arrival to its first token."),
                ("vllm:e2e_request_latency_seconds", "From a request's arrival to its last token."),
            )
        )
        self._compilations = prometheus.Counter(
            "tts_jax:compilations", "Programs compiled since the warm-up. It should be 0.", registry=registry
        )
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)

    def collect(self) -> Iterator[Metric]:
        totals, occupancy = self._scheduler.totals, self._scheduler.occupancy
        for name, (field, description) in _COUNTERS.items():
            yield CounterMetricFamily(name, description, getattr(totals, field))
        for name, (field, description) in _GAUGES.items():
            yield GaugeMetricFamily(name, description, getattr(occupancy, field))
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens that were accepted, by their position in the draft.",
            labels=["position"],
        )
        for position, count in sorted(dict(totals.accepted_by_position).items()):
            by_position.add_metric([str(position)], count)
        yield by_position

    def _count_compilation(self, event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            self._compilations.inc()
