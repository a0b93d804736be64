"""A status for a terminal. Plain text, so that nothing in a name is ever interpreted."""

from flare_common.console.progress import format_duration
from flare_common.console.units import format_size
from flare_common.errors import printable
from flare_server.status.devices import DeviceStatus
from flare_server.status.headlines import format_coverage, format_metric, headlines, notices
from flare_server.status.history import PARTIAL
from flare_server.status.reading import Status
from flare_server.wording import aligned

MOST_DEVICES = 20
COLUMNS = ("Device", "State", "Last contact", "Training", "Up", "Down", "Loss", "Residual")


def as_text(status: Status, *, all_devices: bool = False) -> str:
    title = f"{status['name']}: {status['task']}, {status['settings']['algorithm']}"
    summary = [
        (h["title"], f"{h['figure']}. {h['verdict']}." + (h["detail"] and f" {h['detail']}."))
        for h in headlines(status)
    ]
    if metrics := status["metrics"]:
        covered = status["coverage"]
        values = ", ".join(
            f"{name} {format_metric(name, value)}" + PARTIAL * (name in status["partial_metrics"])
            for name, value in metrics.items()
        )
        summary.append(("Last evaluation", values))
        if covered:
            summary.append(("Scored by", format_coverage(covered)))
    lines = [f"{title} ({status['state']})", *notices(status), "", *aligned(summary)]
    if gateways := [(g["name"], g["state"], f"{g['devices']:,}") for g in status["gateways"]]:
        lines += ["", *aligned([("Gateway", "State", "Devices"), *gateways])]
    devices = status["devices"] if all_devices else status["devices"][:MOST_DEVICES]
    if devices:
        columns = (*COLUMNS, *(["Plan"] if status["plan"] else []), "Note")
        lines += ["", *aligned([columns, *(_row(device, status) for device in devices)])]
    if hidden := sum(status["device_states"].values()) - len(devices):
        lines.append(f"And {hidden:,} more, which --all lists.")
    return "\n".join(printable(line, len(line)) for line in lines)


def _row(device: DeviceStatus, status: Status) -> tuple[str, ...]:
    quiet = status["as_of"] - device["last_contact"]
    contact = "just now" if status["live"] else "at the end"
    if quiet >= 1:
        contact = f"{format_duration(quiet)} {'ago' if status['live'] else 'earlier'}"
    used = device["plan_bytes"]
    use = f"{format_size(used)} ({device['plan_share']:.0%})" if used else "-"
    return (
        device["name"],
        device["state"].upper() if device["trouble"] else device["state"],
        contact,
        format_duration(device["seconds"]) if device["updates"] else "-",
        format_size(device["up_bytes"]),
        format_size(device["down_bytes"]),
        "-" if device["loss"] is None else f"{device['loss']:.3g}",
        f"{device['residual_norm']:.3g}",
        *([use] if status["plan"] else []),
        f"{device['remark']} {device['note']}".strip(),
    )
