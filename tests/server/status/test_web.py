import gzip
import json
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from flare_common.errors import FlareError
from flare_server.status import web
from flare_server.status.liveness import marked_live
from flare_server.status.prometheus import MOST_NAMED_DEVICES
from flare_server.status.web import status_page
from flare_server.storage.journal import journal_path
from rigs.deployment import wait_until
from rigs.made_up_run import MARKUP, append, device, record, write_run

AWKWARD = 'a"} 1\nflare_round 9\\'


def ask(url, path, method="GET", headers=None):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "FRESH_FOR", 0)
    failed = [device(id, outcome="failing", name=AWKWARD, note=MARKUP) for id in range(2, 150)]
    lines = [record(1, time=time.time(), metrics={AWKWARD: 0.5, "loss": None})]
    return write_run(tmp_path / "run", lines, [device(1), *failed])


@pytest.fixture
def url(run):
    with marked_live(run), status_page(run, "127.0.0.1:0", ["Fleet.example:443"]) as url:
        yield url


def test_the_page_follows_the_run(run, url):
    append(run, [record(2)])
    assert json.loads(ask(url, "/status.json")[1])["round"] == 2
    append(run, [record(3)])
    packed = ask(url, "/view.json?x", headers={"Accept-Encoding": "gzip"})[1]
    assert len(json.loads(gzip.decompress(packed))["curves"][0]["points"]) == 3


def test_a_devices_text_cannot_leave_the_pages_data(url):
    page = ask(url, "/")[1].decode()
    assert "<img" not in page and page.count("</script>") == 2
    data = page.partition('type="application/json">')[2].partition("</script>")[0]
    assert json.loads(data)["runs"][0]["devices"][0]["note"] == MARKUP


def test_metrics_parse_with_awkward_names_and_stay_few(url):
    families = text_string_to_metric_families(ask(url, "/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    assert values("flare_round") == [1]
    assert values("flare_evaluation", metric=AWKWARD) == [0.5]
    assert values("flare_payload_bytes_total", direction="down") == [400]
    assert values("flare_devices", state="failing") == values("flare_devices_in_trouble") == [148]
    assert values("flare_device_trouble", device=AWKWARD) == [1] * MOST_NAMED_DEVICES


def test_it_answers_only_to_names_it_knows(url):
    for host in ("127.0.0.1:1", "localhost", "LOCALHOST.:80", "[::1]:9192", "fleet.example"):
        assert ask(url, "/", headers={"Host": host})[0] == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "", "["):
        for path in ("/", "/status.json", "/view.json", "/metrics"):
            code, body = ask(url, path, headers={"Host": host})
            assert code == 403 and b"--status-name" in body
    assert ask(url, "/healthz", headers={"Host": "server"}) == (200, b"running\n")


def test_it_is_read_only_and_serves_no_files(url):
    assert ask(url, "/", "POST")[0] == ask(url, "/", "DELETE")[0] == 501
    assert ask(url, "/metrics.jsonl")[0] == ask(url, "/../state/journal.sqlite")[0] == 404
    assert ask(url, "/healthz", "HEAD") == (200, b"")


def test_the_health_check_can_fail(run):
    with status_page(run, "127.0.0.1:0") as url:
        assert ask(url, "/healthz") == (503, b"interrupted\n")
        journal_path(run).unlink()
        assert ask(url, "/healthz") == (503, b"unreadable\n")


@pytest.mark.parametrize(
    ("state", "answer"), [("running", (503, b"stalled\n")), ("waiting", (200, b"waiting\n"))]
)
def test_a_stalled_server_is_unhealthy_until_it_is_restarted(tmp_path, state, answer):
    write_run(tmp_path, [record(1, time=time.time() - 900)], state=state)
    with marked_live(tmp_path), status_page(tmp_path, "127.0.0.1:0") as url:
        assert ask(url, "/healthz") == answer


def test_connections_are_limited_and_their_places_come_back(url):
    def healthy():
        try:
            return ask(url, "/healthz")[0] == 200
        except ConnectionError:
            return False

    address = ("127.0.0.1", urlsplit(url).port)
    with ExitStack() as idle:
        for _ in range(web.MOST_CONNECTIONS):
            idle.enter_context(socket.create_connection(address))
        assert not healthy()
    assert wait_until(healthy)


def test_a_busy_port_stops_a_run_only_if_it_was_asked_for(run, url, monkeypatch):
    busy = urlsplit(url).port
    monkeypatch.setattr(web, "DEFAULT_ADDRESS", (web.DEFAULT_ADDRESS[0], busy))
    with status_page(run) as other:
        assert other != url and other.startswith("http://127.0.0.1:")
        assert ask(other, "/healthz")[0] == 200
    with pytest.raises(FlareError, match="already in use"), status_page(run, f"127.0.0.1:{busy}"):
        pass


@pytest.mark.parametrize("address", ["9192", "localhost", ":9192", "[::1]", "localhost:99999", ""])
def test_half_an_address_is_refused(run, address):
    with pytest.raises(FlareError, match="HOST:PORT"), status_page(run, address):
        pass


def test_it_can_be_turned_off(run):
    with status_page(run, " OFF") as url:
        assert url is None
