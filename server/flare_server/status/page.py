"""The one page behind both the live view and the reports: a single file that draws its own data."""

import base64
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from flare_common.errors import FlareError
from flare_common.storage.files import replacing
from flare_server.status.headlines import STATE_TONES, headlines, notices
from flare_server.status.history import History, Point
from flare_server.status.reading import RunReader, Status
from flare_server.status.tables import tables_in

log = logging.getLogger(__name__)

REPORT = "report.html"
SCRIPTS = ("format.js", "chart.js", "devices.js", "tables.js", "page.js")

View = dict[str, Any]


def view_of(status: Status, history: History) -> View:
    """All that the page shows of one run."""
    curves = [
        {
            "name": name,
            "points": [*map(_columns, curve.points())],
        }
        for name, curve in history.curves.items()
    ]
    return {
        **status,
        "tone": STATE_TONES.get(status["state"], "plain"),
        "headlines": headlines(status),
        "notices": notices(status),
        "curves": curves,
        "tables": [*tables_in(history.last_evaluated)],
    }


def _columns(point: Point) -> tuple[float, ...]:
    measured = point.round, round(point.seconds, 3), point.bytes, float(f"{point.value:.5g}")
    return *measured, round(point.planned_seconds, 3), round(point.carrier_bytes)


def as_json(value: Mapping[str, Any]) -> str:
    # With no "<" in it, the text cannot end the script element that holds it.
    return json.dumps(value, separators=(",", ":")).replace("<", r"\u003c")


def render(runs: Sequence[View], *, polling: bool = False) -> str:
    script, style = "\n".join(map(_asset, SCRIPTS)), _asset("page.css")
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return Template(_asset("page.html")).substitute(
        policy=policy + ("; connect-src 'self'" if polling else ""),
        style=style,
        script=script,
        data=as_json({"runs": runs, "polling": polling}),
    )


def write_page(runs: Sequence[View], path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(render(runs), encoding="utf-8")


def write_report(run: Path) -> None:
    """A report that cannot be written is no reason to fail a run."""
    try:
        reader = RunReader(run)
        write_page([view_of(reader.read(), reader.history)], run / REPORT)
    except FlareError as error:
        log.warning("The run has no new report. %s", error)


def _asset(name: str) -> str:
    return (files("flare_server.status") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
