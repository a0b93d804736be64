"""What a device costs beyond plain training: time a round, and peak memory.

    .venv/bin/python -m benchmarks.device_cost [--text FILE] [CASE ...]

Time is one thread's processor time for a whole request, beside the same steps in a bare loop.
Memory is the peak of a real flare-client that downloads the model, trains, saves and restarts,
beside that of a process that only trains. The case distilgpt2 needs --text and the extra
`examples`.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_model

from flare_common.site import Site
from flare_common.task import load_task
from rigs.deployment import Deployment
from rigs.rig import Rig

TASK = Path(__file__).with_name("sized_task.py")
LANGUAGE_TASK = Path(__file__).parents[1] / "examples/language-model/task.py"
SHORT_TEXT = {"length": 16, "held_out": 0.0005}
TIMED_ROUNDS = {"cnn": 60, "resnet18": 9}
CASES = [*TIMED_ROUNDS, "fc", "fc-adam", "fc-frozen", "distilgpt2"]


def bare_steps(task, model, optimizer, data):
    for _ in range(4):
        optimizer.zero_grad()
        rows = torch.randint(len(data), (task.settings.get("batch_size", 32),))
        task.loss(model, data[rows]).backward()
        optimizer.step()


def round_time(name, rounds):
    task, site = load_task(str(TASK)), Site(options={"model": name})
    model, data = task.model(site), task.train_data(site)
    optimizer, whole, bare = task.optimizer(model, site), [], []
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), 1, task) as rig:
        answer = rig.devices[0].answer

        def timed(frame):
            began = time.process_time()
            bare_steps(task, model, optimizer, data)
            middle, result = time.process_time(), answer(frame)
            whole.append(time.process_time() - middle)
            bare.append(middle - began)
            return result

        rig.serve(task=site.options, eval_every=10**6).until(2)
        rig.devices[0].answer = timed
        rig.until(2 + rounds)
    whole, bare = median(whole), median(bare)
    print(
        f"{name}: {1000 * whole:.1f} ms a round, {1000 * bare:.1f} bare, {whole / bare:.2f} times"
    )


def high_water_mark(pid):
    """Linux's own. getrusage's would include the parent's."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def peak(process):
    mark = 0
    while process.poll() is None:
        mark = max(mark, high_water_mark(process.pid))
        time.sleep(0.01)
    assert process.returncode == 0
    return mark


def train_plainly(file, options, text, result):
    """Returns this process's peak, and how many weights it trained."""
    torch.set_num_threads(1)
    task = load_task(str(file))
    site = Site(text, options=task.settings.get("task", {}) | options)
    model, data = task.model(site).train(), task.train_data(site)
    bare_steps(task, model, task.optimizer(model, site), data)
    mark = high_water_mark("self")
    save_model(model, result)
    return mark, sum(p.numel() for p in model.parameters() if p.requires_grad)


def memory(name, file, options, text=None):
    data = ["--data", text] if text else []
    settings = [word for key in options for word in ("--set", f"task.{key}={options[key]}")]
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder), file) as fleet:
        # The run starts from what plain training leaves, so the device has to download it.
        first = Path(folder, "first.safetensors")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            plain, trained = pool.submit(train_plainly, file, options, text, first).result()
        peaks = []
        for rounds in (2, 3):
            server = fleet.server("--rounds", rounds, "--init", first, *data, *settings)
            peaks.append(peak(fleet.device(0, 1, *data)))
            assert server.wait() == 0
    extra = max(peaks) - plain
    print(
        f"{name}: {peaks[0] / 1e6:.0f} MB, restarted {peaks[1] / 1e6:.0f} MB, "
        f"plain {plain / 1e6:.0f} MB; {extra / 1e6:.0f} MB more, "
        f"or {extra / trained:.1f} B for each of {trained:,} trained weights"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--text", type=Path, help="any text, such as Tiny Shakespeare")
    flags = parser.parse_args()
    if unknown := {*flags.cases} - {*CASES}:
        parser.error(f"there is no case {unknown.pop()}")
    torch.set_num_threads(1)
    for name in flags.cases or CASES:
        if name in TIMED_ROUNDS:
            round_time(name, TIMED_ROUNDS[name])
        elif name != "distilgpt2":
            memory(name, TASK, {"model": name})
        elif flags.text:
            memory(name, LANGUAGE_TASK, SHORT_TEXT, flags.text)
        else:
            print(f"{name}: not run, as it needs --text")


if __name__ == "__main__":
    main()
