"""The page in a real browser. With SCREENSHOTS=DIR, pictures of it are left there."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from flare_lab.report import write_comparison
from flare_server.status.liveness import marked_live
from flare_server.status.web import status_page
from rigs.chromium import DESKTOP, PHONE, chromium, open_page
from rigs.deployment import TINY_TASK, Deployment, free_port, wait_until
from rigs.made_up_run import MARKUP, device, record, write_large_run, write_run

expect.set_options(timeout=120_000)

TASK_WITH_A_FAULTY_DEVICE = f"""{TINY_TASK.read_text()}

def train_data(site):
    if site.index == 2:
        raise OSError("<b>disk</b> & <script>window.hacked=1</script>")
    return points(200, seed=1 + site.index)

def optimizer(model, site):
    return torch.optim.SGD(model.parameters(), lr=0.003)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def check_and_picture(page, name):
    for kind, viewport in (("phone", PHONE), ("desktop", DESKTOP)):
        page.set_viewport_size(viewport)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{kind}.png", full_page=True)
    assert not re.search(r"NaN|undefined|Infinity", page.locator("main").inner_html())
    assert page.evaluate("window.hacked") is None
    assert page.locator("main img, main b, main script").count() == 0
    assert page.faults == []


def test_a_live_run_from_waiting_to_its_report(browser, tmp_path):
    task = tmp_path / "points.py"
    task.write_text(TASK_WITH_A_FAULTY_DEVICE)
    with Deployment(tmp_path, task) as fleet:
        address = f"127.0.0.1:{free_port()}"
        pace = ("--every", "200ms", "--set", "eval_every=3", "--rounds", 5000)
        server = fleet.server("--status", address, "--min-devices", 3, *pace)
        wait_until(lambda: "Waiting for devices" in fleet.log("server"))
        page = open_page(browser, f"http://{address}/")
        expect(page.locator("#state")).to_have_text("Waiting")
        check_and_picture(page, "waiting")

        fleet.device(0, 3)
        leaver = fleet.device(1, 3)
        fleet.device(2, 3, "--name", MARKUP)
        wait_until(lambda: len(fleet.records()) >= 30)
        rows, cards = page.locator("#devices tbody tr"), page.locator("#headlines .card")
        expect(rows.first.locator(".name")).to_have_text(MARKUP)
        expect(rows.first.locator(".state")).to_have_text("Failing")
        expect(rows.first).to_contain_text("<b>disk</b> & <script>window.hacked=1</script>")
        expect(cards.nth(0)).to_contain_text(re.compile(r"Accuracy\d+\.\d%"))
        expect(cards.nth(2)).to_contain_text("less than dense")
        expect(cards.nth(3)).to_contain_text(re.compile("About .* left"))

        leaver.kill()
        expect(rows.nth(1)).to_contain_text("device-1Offline")
        expect(cards.nth(1)).to_contain_text("1 failing, 1 offline")
        expect(page.locator("polyline")).to_have_count(3)
        for axis, title in (("Time", "Running time"), ("Bytes", "Payload"), ("Rounds", "Round")):
            page.get_by_role("button", name=axis, exact=True).click()
            expect(page.locator(".plot").first).to_contain_text(title)
        check_and_picture(page, "live")
        assert {url.split("/")[2] for url in page.fetched} == {address}

        server.send_signal(signal.SIGTERM)
        assert server.wait(120) == 0
        expect(page.locator("#lost")).to_contain_text("report.html")
        expect(page.locator("#state")).not_to_have_text("Running")

        url = (fleet.run / "report.html").as_uri()
        report = open_page(browser, url)
        expect(report.locator("#state")).to_have_text("Stopped")
        expect(report.locator("#headlines")).to_contain_text(f"{len(fleet.records()):,} of 5,000")
        expect(report.locator("#devices td.name").first).to_have_text(MARKUP)
        check_and_picture(report, "report")
        assert report.fetched == [url]


def test_a_large_fleet_is_paged_searched_and_sorted(browser, tmp_path):
    run = write_large_run(tmp_path / "large", 5000, 3000, time.time())
    with marked_live(run), status_page(run, "127.0.0.1:0") as url:
        page = open_page(browser, url)
        names = page.locator("#devices td.name")
        expect(names).to_have_count(25)
        expect(page.locator("#headlines")).to_contain_text("100 in trouble")
        check_and_picture(page, "large")
        page.get_by_role("button", name="Next").click()
        expect(page.locator("#shown")).to_contain_text("26–50 of 5,000")
        page.get_by_role("button", name="Device", exact=True).click()
        expect(names.nth(9)).to_have_text("device-10")
        page.get_by_label("Find devices").fill("DEVICE-4999")
        expect(names).to_have_text(["device-4999"])
        page.locator(".plot").first.hover(position={"x": 1, "y": 50})
        expect(page.locator(".readout").first).to_contain_text("round 50,")
        page.close()


def test_suspects_partial_figures_and_a_pause_are_shown(browser, tmp_path):
    def line(round):
        devices, accuracy = (4, round / 20) if round < 8 else (1, 0.9 + round / 200)
        coverage = {"devices": devices, "of": 4, "examples": 300 * devices}
        return record(round, metrics={"accuracy": accuracy}, coverage=coverage)

    fleet = [
        device(1, loss=0.21),
        device(2, loss=0.25, other_task=True),
        device(3, loss=0.3, late=True),
        device(4, loss=4.1, name=MARKUP, suspicion="misfit", named_in=9, discounted=True),
    ]
    run = write_run(tmp_path, map(line, range(1, 13)), fleet, paused=True, notice="Most are away.")
    with marked_live(run), status_page(run, "127.0.0.1:0") as url:
        page = open_page(browser, url)
        expect(page.locator("#state")).to_have_text("Paused")
        expect(page.locator("#notices")).to_contain_text(f"The data or updates of {MARKUP}")
        expect(page.locator("#headlines .card").first).to_contain_text("only 1 of 4 devices")
        expect(page.locator(".legend").first).to_contain_text("Evaluation (partial)")
        expect(page.locator('polyline[stroke-dasharray="6 3"]')).to_have_count(1)
        for words in ("Suspect", "4.1", "labels may be wrong", "Named in round 9"):
            expect(page.locator("#devices tbody tr").first).to_contain_text(words)
        check_and_picture(page, "suspect")
        page.close()


def test_runs_are_laid_over_each_other(browser, tmp_path):
    def lines(size, speed):
        for round in range(1, 101):
            loss = 2.3 * speed**round
            scores = {"accuracy": 1 - loss / 2.5, "loss": loss}
            yield record(round, up_bytes=size, down_bytes=size, train_loss=loss, metrics=scores)

    runs = [
        write_run(
            tmp_path / name, lines(size, speed), [device(1, outcome="finished")], state="complete"
        )
        for name, size, speed in (
            ("sparse", 200, 0.97),
            ("dense", 800_000, 0.95),
            ("<b>", 99, 0.99),
        )
    ]
    page = open_page(browser, write_comparison(runs, tmp_path / "all.html").as_uri())
    expect(page.locator("#runs td.name")).to_have_text(["sparse", "dense", "<b>"])
    expect(page.locator("figure").first.locator("polyline")).to_have_count(3)
    page.get_by_role("button", name="Bytes").click()
    expect(page.locator(".plot").first).to_contain_text("log scale")
    check_and_picture(page, "comparison")


@pytest.mark.parametrize(
    "values", [[0.5], [0, 0, 0], [-3, -3], [1e-30, 3e38], [None, 1.0, None], [-1e300, 1e300]]
)
def test_odd_curves_are_drawn(browser, tmp_path, values):
    lines = [
        record(round, seconds=0, metrics={"loss": value, MARKUP: value, "constructor": value})
        for round, value in enumerate(values, start=1)
    ]
    run = write_run(tmp_path / "run", lines, state="diverged", cause=MARKUP, task=MARKUP)
    page = open_page(browser, write_comparison([run]).as_uri())
    expect(page.locator("#notices")).to_have_text(MARKUP)
    for axis in ("Time", "Bytes", "Rounds"):
        page.get_by_role("button", name=axis, exact=True).click()
        expect(page.locator("polyline")).to_have_count(4)
        check_and_picture(page, "odd")


def test_a_confusion_matrix_and_figures_by_class(browser, tmp_path):
    large = [[90 * (r == c) + 7 * (r == 33 and c == 38) for c in range(40)] for r in range(40)]
    tables = {"confusion": [[1200, 30], [5, 64]], MARKUP: [0.5, None, 0.25], "many": large}
    evaluated = {"tables": tables, "coverage": {"devices": 2, "of": 3, "examples": 1299}}
    run = write_run(tmp_path, [record(1), record(2, metrics={"loss": 1}, **evaluated)])
    page = open_page(browser, write_comparison([run]).as_uri())
    cells = page.get_by_role("table", name="confusion").get_by_role("cell")
    expect(cells).to_have_text(["1,200", "30", "5", "64"])
    expect(page.get_by_role("table", name="many").get_by_role("rowheader").last).to_have_text("38")
    expect(page.locator("#tables")).to_contain_text("16 most confused of 40 classes")
    expect(page.locator("#tables")).to_contain_text("Only 2 of 3 devices")
    check_and_picture(page, "tables")


def test_a_plan_and_curves_against_days_and_carrier_bytes(browser, tmp_path):
    lines = [
        record(k, planned_seconds=3000 * k, every=3000, carrier_bytes=5000 * k)
        | {"metrics": {"accuracy": 1 - 0.9**k}}
        for k in range(1, 101)
    ]
    fleet = [device(1, plan_bytes=500_000), device(2, plan_bytes=4_000_000), device(3)]
    run = write_run(tmp_path, lines, fleet, {"plan": "5MB", "every": "50m"}, state="stopped")
    page = open_page(browser, write_comparison([run]).as_uri())
    expect(page.locator("#headlines .card").last).to_contain_text("4 MB of 5 MB")
    expect(page.locator("#devices td[data-label=Plan]")).to_have_text(
        ["500 kB (10%)", "4 MB (80%)", "–"]
    )
    expect(page.locator(".plot").first).to_contain_text("3 d")
    check_and_picture(page, "plan")
    page.get_by_role("button", name="Carrier").click()
    expect(page.locator(".plot").first).to_contain_text("400 kB")


def test_gateways_and_a_fleet_that_is_listed_in_part(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("flare_server.status.census.MOST_LISTED", 50)
    monkeypatch.setattr("flare_server.status.census.LISTED_OF_MORE", 30)
    gateways = [{"name": MARKUP, "state": "lost", "devices": 0}]
    gateways += [{"name": "edge-2:9092", "state": "serving", "devices": 9000}]
    write_run(tmp_path, [record(1)], map(device, range(1, 101)), gateways=gateways)
    address = f"127.0.0.1:{free_port()}"
    with marked_live(tmp_path), status_page(tmp_path, address):
        page = open_page(browser, f"http://{address}/")
        expect(page.get_by_role("table", name="Gateways")).to_contain_text("9,000")
        expect(page.locator("#shown")).to_contain_text("30 of the 100 are listed")
        check_and_picture(page, "gateways")
