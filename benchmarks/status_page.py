"""What watching costs at 5,000 devices and 100,000 rounds: python -m benchmarks.status_page

The run folder is made up, and served by the real page. Times are processor times.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from flare_common.console.units import format_size
from flare_server.status import web
from flare_server.status.liveness import marked_live
from flare_server.status.page import REPORT, write_report
from rigs.chromium import chromium, open_page
from rigs.made_up_run import append, record, write_large_run

DEVICES, ROUNDS, REPEATS = 5000, 100_000, 5


def show(what, seconds, size=None):
    print(f"{what:<44}{1000 * seconds:7.0f} ms{f'  {format_size(size)}' if size else ''}")


def timed(work):
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def fetch(url):
    request = Request(url, headers={"Accept-Encoding": "gzip"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return len(response.read())


def command_time(run):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    program = Path(sys.executable).with_name("flare-server")
    subprocess.run([program, "status", "--run", run], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_server(run, url):
    show("server: first page, reading every round", *timed(lambda: fetch(url)))
    round = ROUNDS
    for what, path in (("refresh", "view.json"), ("/metrics", "metrics"), ("/healthz", "healthz")):
        results = []
        for _ in range(REPEATS):
            append(run, [record(round := round + 1, time=time.time())])
            time.sleep(web.FRESH_FOR)  # So that nothing comes from the cache.
            results.append(timed(lambda path=path: fetch(url + path)))
        show(f"server: {what}", median(seconds for seconds, _ in results), results[-1][1])


def measure_browser(url):
    with chromium() as browser:
        page = open_page(browser, "about:blank")
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy():
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        page.goto(url)
        show("browser: load and draw", busy())
        for what, script in (
            ("refresh", "refresh()"),
            ("sort by name", "document.querySelector('th.name').click()"),
        ):
            before = busy()
            for _ in range(REPEATS):
                page.evaluate(script)
                after = busy()
            show(f"browser: {what}", (after - before) / REPEATS)
        assert not page.faults, page.faults


def main():
    with tempfile.TemporaryDirectory() as scratch:
        run = write_large_run(Path(scratch), DEVICES, ROUNDS, time.time())
        show("flare-server status", median(command_time(run) for _ in range(REPEATS)))
        show(
            "writing the report", timed(lambda: write_report(run))[0], (run / REPORT).stat().st_size
        )
        with marked_live(run), web.status_page(run, "127.0.0.1:0") as url:
            measure_server(run, url)
            measure_browser(url)


if __name__ == "__main__":
    main()
