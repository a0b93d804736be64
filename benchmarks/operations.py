"""Start-up, export, evaluation and catching up, with a small and a large model.

    .venv/bin/python -m benchmarks.operations

Start-up and export are the real commands. This process then takes the server's place, with the
same gateway and `serve`, and the same flare-client stays connected over TLS. The rounds that it
misses are committed from made-up updates. Every process has one thread, and the data is random.
"""

import argparse
import logging
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from benchmarks import sized_task
from benchmarks.fleet_scale import updates
from flare_common.console.units import format_size
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.storage.files import flush
from flare_common.task import load_task
from flare_server.fleet.register import Fleet
from flare_server.gateway.gateway import Gateway
from flare_server.rounds.poll import Poll, Polls
from flare_server.rounds.reporting import Reporter
from flare_server.rounds.scoring import Scorer, Scoring
from flare_server.serving import serve
from flare_server.storage.opening import open_run
from rigs.deployment import BIN, Deployment, wait_until

TEST_EXAMPLES = {"cnn": 10_000, "fc": 2_000}
TEST_DATA = """

def test_data(site):
    return TensorDataset(torch.rand({count}, 1, 28, 28), torch.randint(10, ({count},)))
"""
HELP = {
    "flare-server": ["", "run", "status", "invite", "revoke", "export"],
    "flare-lab": ["", "simulate", "report", "demo", "paper"],
    "flare-client": ["", "check"],
}
BARE_BATCH = 1000
NEVER = 10**9
OTHER_DEVICES = 3


class RoundClosed(Exception):
    pass


def show(what, processor, clock, remark=""):
    print(f"  {what:<42}{processor:7.3f} s{clock:8.3f} s  {remark}", flush=True)


def spent(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


@contextmanager
def timed(what):
    """Times this process, and the commands that end within the block. Yields a list of remarks."""

    def processor():
        return time.process_time() + sum(os.times()[2:4])

    remarks, began, opened = [], processor(), time.monotonic()
    yield remarks
    show(what, processor() - began, time.monotonic() - opened, ", ".join(remarks))


def start_up(fleet, model):
    """Returns the device, which goes on looking for a server."""
    with timed("bare import of torch"):
        fleet.command("python", "-c", "import os, torch; os._exit(0)")
    settings = "--set", f"task.model={model}", "--set", f"eval_every={NEVER}", "--every", "50s"
    opened = time.monotonic()
    server, device = fleet.server(*settings), fleet.device(0, 1)
    wait_until(fleet.listening)
    show("launch to listening", spent(server), time.monotonic() - opened)
    fleet.wait_for_round(1)
    remark = f"device {spent(device):.2f} s"
    show("launch to the end of round 1", spent(server), time.monotonic() - opened, remark)
    before, opened = spent(server), time.monotonic()
    server.terminate()
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)  # Its times can still be read.
    show("stopping, to the exit", spent(server) - before, time.monotonic() - opened)
    assert server.wait() == 0
    return device


def export(fleet):
    with timed("flare-server export"):
        fleet.command("flare-server", "export", "--run", fleet.run, fleet.folder / "exported")
    with timed("bare copy and fsync"):
        flush(shutil.copyfile(fleet.run / "model.safetensors", fleet.folder / "copied"))


def evaluation(run):
    scorer, model = Scorer(run), run.model.weights.model.eval()
    images, labels = run.task.test_data(run.site).tensors
    with torch.no_grad():
        model(images[:BARE_BATCH])  # The first pass pays for what torch sets up.
        with timed(f"bare loop, batches of {BARE_BATCH:,}"):
            for inputs, truth in zip(
                images.split(BARE_BATCH), labels.split(BARE_BATCH), strict=True
            ):
                logits = model(inputs)
                torch.nn.functional.cross_entropy(logits, truth).item()
                (logits.argmax(1) == truth).sum().item()
    with timed(f"evaluating {len(labels):,} examples"):
        scorer.submit(scoring := Scoring(run.record, run.model.copy(), True))
    assert "accuracy" in scoring.from_server
    with timed("keeping the evaluated model"):
        run.keep_model()


def go_on_without_the_device(run, rounds):
    others = [run.devices[f"other-{number}"] for number in range(OTHER_DEVICES)]
    payloads = updates(run.layout.size, rounds * OTHER_DEVICES, run.settings.uplink)
    polls, reporter = Polls(run), Reporter(run, False, lambda record: None)
    for _ in range(rounds):
        # As late updates, so that the next round does not wait for these devices.
        poll = Poll("train", 0, limit=run.settings.uplink)
        for device in others:
            update = wire.Update(payload=next(payloads), examples=600, loss=1)
            polls.take(device, poll, wire.Reply(update=update), 1)
        polls.decode_arrivals()
        assert len(polls.arrivals) == OTHER_DEVICES
        figures = polls.take_traffic() | {"seconds": 0, "time": time.time()}
        run.commit(polls.take_arrivals(), figures.copy)
        reporter.report()


def serve_one_round(run, gateway):
    def leave(record):
        raise RoundClosed

    with suppress(RoundClosed):
        serve(run, [gateway], on_round=leave)
    assert run.record["devices"] == 1


def catching_up(run, gateway, device):
    serve_one_round(run, gateway)
    for missed, forgotten in ((0, False), (10, False), (1000, False), (10, True)):
        go_on_without_the_device(run, missed)
        if forgotten:  # As it does by itself, once the deltas outweigh the model.
            run.journal.forget(run.round, model_bytes=0)
        before = spent(device)
        count = "more than the journal keeps" if forgotten else f"{missed:,}"
        with timed(f"a round, missed {count}") as remarks:
            serve_one_round(run, gateway)
            remarks += (
                f"device {spent(device) - before:.2f} s",
                format_size(run.record["down_bytes"]),
            )


def help_pages():
    for program, commands in HELP.items():
        for words in (f"{command} --help".split() for command in commands):
            began = time.monotonic()
            subprocess.run([BIN / program, *words], check=True, capture_output=True)
            print(f"{' '.join([program, *words]):<53}{time.monotonic() - began:8.3f} s")


def measure(folder, model):
    task = folder / "task.py"
    task.write_text(
        Path(sized_task.__file__).read_text() + TEST_DATA.format(count=TEST_EXAMPLES[model])
    )
    settings = Settings(task={"model": model}, eval_every=NEVER)
    with Deployment(folder, task) as fleet:
        device = start_up(fleet, model)
        with Gateway(fleet.address, Fleet(fleet.fleet)) as gateway:
            export(fleet)
            with open_run(fleet.run, load_task(str(task)), settings, durable=False) as run:
                evaluation(run)
                catching_up(run, gateway, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=TEST_EXAMPLES, help="Default: both.")
    chosen = parser.parse_args().model
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    help_pages()
    for model in [chosen] if chosen else TEST_EXAMPLES:
        print(f"{model:<44}processor     clock")
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), model)


if __name__ == "__main__":
    main()
