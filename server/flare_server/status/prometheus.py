"""A status in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from heapq import nlargest
from operator import itemgetter
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from flare_server.status.devices import SOUND_STATES, TROUBLES
from flare_server.status.reading import Status

MOST_NAMED_DEVICES = 100
"""A series for every device of a large fleet would swamp a Prometheus server."""
LIVE_STATES = ("waiting", "running", "paused", "stalled")
RUN_STATES = (*LIVE_STATES, "complete", "stopped", "interrupted", "diverged")


def exposition(status: Status) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, traffic = self._status, self._status["traffic"]
        about = (status["name"], status["task"], status["settings"]["algorithm"])
        yield _gauges("run_info", "Which run this is.", "run task algorithm", {about: 1})
        states = {(state,): state == status["state"] for state in RUN_STATES}
        yield _gauges("run_state", "1 for the state that the run is in.", "state", states)
        covered: Mapping[str, Any] = status["coverage"] or {}
        plan: Mapping[str, Any] = status["plan"] or {}
        privacy: Mapping[str, Any] = status["privacy"] or {}
        nothing_learnt = int(bool(status["learning"]["nothing_learnt"]))
        other_tasks = status["other_tasks"]
        for name, help, value in (
            ("round", "The last round.", status["round"]),
            ("rounds_planned", "The round that ends the run.", status["rounds"]),
            ("last_round_timestamp_seconds", "When it closed.", status["last_round_at"]),
            ("round_interval_seconds", "From round to round.", status["seconds_per_round"]),
            ("remaining_seconds", "An estimate of the time left.", status["seconds_left"]),
            ("plan_bytes", "A device's plan for 30 days.", plan.get("bytes")),
            ("plan_most_used_bytes", "The most that a device has used.", plan.get("most_used")),
            ("plan_interval_seconds", "The pace that the plan allows.", plan.get("every")),
            ("train_loss", "The devices' median in the last round.", status["train_loss"]),
            ("epsilon", "The most privacy that any device has spent.", privacy.get("epsilon")),
            ("epsilon_limit", "The most that the run may spend.", privacy.get("limit")),
            ("delta", "The δ of that guarantee.", privacy.get("delta")),
            ("devices_in_trouble", "How many devices are in trouble.", status["in_trouble"]),
            ("nothing_learnt", "1 if the model is no better than at first.", nothing_learnt),
            ("devices_with_other_task", "Their task file is not the server's.", other_tasks),
            ("evaluation_devices", "How many scored in the last one.", covered.get("devices")),
            ("evaluation_devices_expected", "How many make it full.", covered.get("of")),
            ("evaluation_examples", "How many examples they scored.", covered.get("examples")),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"flare_{name}", help, value)
        scores = {(k,): float("nan") if v is None else v for k, v in status["metrics"].items()}
        partial = {(name,): scores.pop((name,)) for name in status["partial_metrics"]}
        yield _gauges("evaluation", "The last evaluation's full metrics.", "metric", scores)
        yield _gauges("partial_evaluation", "Those that lack some devices.", "metric", partial)
        counts = {(s,): status["device_states"].get(s, 0) for s in (*TROUBLES, *SOUND_STATES)}
        yield _gauges("devices", "How many devices are in each state.", "state", counts)
        named = status["devices"][: min(status["in_trouble"], MOST_NAMED_DEVICES)]
        troubled = {(str(d["id"]), d["name"], d["state"]): 1 for d in named}
        yield _gauges("device_trouble", "The devices in most trouble.", "id device state", troubled)
        suspects = {(str(d["id"]), d["name"], d["suspicion"]): 1 for d in named if d["suspicion"]}
        yield _gauges("device_suspect", "Whose data look wrong.", "id device reason", suspects)
        first = status["devices"][:MOST_NAMED_DEVICES]
        losses = {(str(d["id"]), d["name"]): d["loss"] for d in first if d["loss"] is not None}
        yield _gauges("device_loss", "The global model's, on its data.", "id device", losses)
        held = {(g["name"], g["state"]): g["devices"] for g in status["gateways"]}
        yield _gauges("gateway_devices", "How many each gateway holds.", "gateway state", held)
        if plan:
            counted = (d for d in status["devices"] if d["plan_bytes"])
            most = nlargest(MOST_NAMED_DEVICES, counted, key=itemgetter("plan_bytes"))
            used = {(str(d["id"]), d["name"]): d["plan_bytes"] or 0 for d in most}
            yield _gauges("device_plan_used_bytes", "In the last 30 days.", "id device", used)
        payload = CounterMetricFamily("flare_payload_bytes", "Payload.", labels=["direction"])
        payload.add_metric(["up"], traffic["up_bytes"])
        payload.add_metric(["down"], traffic["down_bytes"])
        yield payload
        for name, help, total in (
            ("dense_bytes", "What whole models would have cost.", traffic["dense_bytes"]),
            ("updates", "Updates that were counted.", traffic["updates"]),
            ("device_errors", "Devices' errors.", status["device_errors"]),
        ):
            yield CounterMetricFamily(f"flare_{name}", help, total)


def _gauges(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"flare_{name}", help, labels=labels.split())
    for label_values, value in values.items():
        family.add_metric(label_values, float(value))
    return family
