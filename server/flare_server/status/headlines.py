"""A status in words, for the top of the page and for the terminal."""

from typing import Literal, TypedDict

from flare_common.console.progress import format_duration
from flare_common.console.units import format_size
from flare_server.status.devices import TROUBLES, USED_UP
from flare_server.status.history import PARTIAL
from flare_server.status.reading import Coverage, PlanUse, Privacy, Status
from flare_server.wording import count_of

Tone = Literal["good", "plain", "warning", "bad"]

MOST_NAMES = 5
STATE_TONES: dict[str, Tone] = {
    "running": "good",
    "complete": "good",
    "paused": "warning",
    "stalled": "warning",
    "interrupted": "warning",
    "diverged": "bad",
}
TREND_TONES: dict[str, Tone] = {
    "improving": "good",
    "not improving": "warning",
    "getting worse": "warning",
}


class Headline(TypedDict):
    """One of the tiles at the top."""

    title: str
    figure: str
    verdict: str
    detail: str
    tone: Tone


def headlines(status: Status) -> list[Headline]:
    usual = [_learning(status), _fleet(status), _traffic(status), _progress(status)]
    usual += [_plan(plan)] if (plan := status["plan"]) else []
    return usual + ([_privacy(privacy)] if (privacy := status["privacy"]) else [])


def notices(status: Status) -> list[str]:
    """What needs saying before anything else."""
    quiet = format_duration(status["as_of"] - (status["last_round_at"] or status["as_of"]))
    notice = {
        "diverged": status["cause"],
        "interrupted": "No server is working on this run, and the last one did not stop cleanly. "
        "The same command resumes it.",
        "stalled": f"No round has closed for {quiet}. Devices are missing, or are slow to score.",
    }.get(status["state"])
    found = [text for text in (notice, status["notice"]) if text]
    if others := _names(status, "other_task"):
        found.append(f"The task file differs from the server's on {others}.")
    found += doubts(status)
    if count := status["unreadable_lines"]:
        found.append(f"The totals leave out {count_of(count, 'unreadable line')} of metrics.jsonl.")
    return found


def doubts(status: Status) -> list[str]:
    """Reasons not to trust the model, which a run's log also ends with."""
    found = []
    if suspects := _names(status, "suspicion"):
        found.append(
            f"The data or updates of {suspects} look wrong, and may have harmed the model. "
            "Status gives the reason for each suspect."
        )
    if status["state"] != "diverged" and (cause := status["learning"]["nothing_learnt"]):
        found.append(cause)
    return found


def format_coverage(covered: Coverage) -> str:
    devices = f"{covered['devices']:,} of {count_of(covered['of'], 'device')}"
    return f"{devices}, {count_of(covered['examples'], 'example')}"


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.4g}"


def _names(status: Status, flag: Literal["suspicion", "other_task"]) -> str:
    names = [device["name"] for device in status["devices"] if device[flag]]
    counted = {
        "suspicion": status["device_states"].get("suspect", 0),
        "other_task": status["other_tasks"],
    }
    more = max(len(names), counted[flag]) - min(len(names), MOST_NAMES)
    return ", ".join(names[:MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _learning(status: Status) -> Headline:
    learning = status["learning"]
    name, trend = learning["metric"], learning["trend"]
    if name is None:
        verdict = "Nothing scored yet" if status["round"] else "No round yet"
        return Headline(title="Learning", figure="–", verdict=verdict, detail="", tone="plain")
    detail = f"In round {learning['latest_round']:,}"
    if learning["first_round"] != learning["latest_round"]:
        first = format_metric(name, learning["first"])
        detail += f", from {first} in round {learning['first_round']:,}"
    diverged = status["state"] == "diverged"
    title, tone = name.replace("_", " ").capitalize(), TREND_TONES.get(trend, "plain")
    if covered := learning["partial"]:
        title, tone = title + PARTIAL, "warning"
        detail = f"In round {learning['latest_round']:,}, on only {format_coverage(covered)}"
    return Headline(
        title=title,
        figure=format_metric(name, learning["latest"]),
        verdict="Diverged" if diverged else trend.capitalize(),
        detail=detail,
        tone="bad" if diverged else tone,
    )


def _fleet(status: Status) -> Headline:
    states, troubled = status["device_states"], status["in_trouble"]
    count = sum(states.values())
    shown = [state for state in TROUBLES if state in states] or sorted(states)
    tone: Tone = (
        "bad" if states.keys() & {"failing", "suspect"} else "warning" if troubled else "good"
    )
    verdict = f"{troubled:,} in trouble" if troubled else "None in trouble"
    return Headline(
        title="Devices",
        figure=f"{count:,}",
        verdict=verdict if count else "None has joined",
        detail=", ".join(f"{states[state]:,} {state}" for state in shown),
        tone=tone if count else "plain",
    )


def _traffic(status: Status) -> Headline:
    traffic = status["traffic"]
    up, down, dense = traffic["up_bytes"], traffic["down_bytes"], traffic["dense_bytes"]
    verdict, detail = "Nothing counted yet", ""
    if up + down and dense:
        saving = dense / (up + down)
        times = f"{saving:,.0f}" if saving >= 10 else f"{saving:.1f}"
        verdict = f"{times}× less than dense" if saving >= 2 else f"{1 / saving:.0%} of dense"
        each = [format_size(size / traffic["updates"]) for size in (up, down)]
        detail = f"{each[0]} up, {each[1]} down per update. Dense would total {format_size(dense)}"
    return Headline(
        title="Payload traffic",
        figure=format_size(up + down),
        verdict=verdict,
        detail=detail,
        tone="plain",
    )


def _plan(plan: PlanUse) -> Headline:
    used = plan["most_used"] or 0
    whose = "A device's estimated use" if plan["estimated"] else "The most that a device has used"
    return Headline(
        title="Plan",
        figure=f"{format_size(used) if used else '–'} of {format_size(plan['bytes'])}",
        verdict=f"A round every {format_duration(plan['every'])}",
        detail=f"{whose} in 30 days, as a carrier counts",
        tone="warning" if used >= USED_UP * plan["bytes"] else "plain",
    )


def _privacy(privacy: Privacy) -> Headline:
    against = "the server too" if privacy["unit"] == "example" else "all but the server"
    return Headline(
        title="Privacy",
        figure=f"ε {privacy['epsilon']:g}",
        verdict=f"Of at most {privacy['limit']:g}, with δ {privacy['delta']:g}",
        detail=f"For each {privacy['unit']}, against {against}",
        tone="plain",
    )


def _progress(status: Status) -> Headline:
    state, rounds, left = status["state"], status["rounds"], status["seconds_left"]
    verdict = state.capitalize()
    if state == "waiting":
        awaited = "updates" if "training" in status["device_states"] else "devices"
        verdict = "Resuming" if status["round"] else f"Waiting for {awaited}"
    if left is not None:
        verdict = f"About {format_duration(left)} left"
        if status["round"] == rounds:
            verdict = "Handing out the final model"
    detail = ""
    if (pace := status["seconds_per_round"]) is not None:
        detail = f"{format_duration(status['seconds'])} of running, {format_duration(pace)} a round"
    if planned := status["planned_seconds"]:
        detail += f"; {format_duration(planned)} at the planned pace"
    return Headline(
        title="Round",
        figure=f"{status['round']:,}" + (f" of {rounds:,}" if rounds else ""),
        verdict=verdict,
        detail=detail,
        tone="plain" if state == "running" else STATE_TONES.get(state, "plain"),
    )
