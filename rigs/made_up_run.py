"""Run folders of any size and in any state, written without training anything."""

import json
import math
import random
from contextlib import closing

from flare_common.settings import Settings
from flare_server.storage.facts import Facts
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.roster import DeviceRecord

BEGAN = 1_800_000_000.0
WEIGHTS = 100_000
MARKUP = '</script><img src=x onerror="window.hacked=1">[/b]$x'


def record(round, **changes):
    line = {"round": round, "devices": 2, "up_bytes": 200, "down_bytes": 400, "seconds": 1.0}
    return line | {"time": BEGAN + 2 * (round - 1), "train_loss": 2 / round} | changes


def device(id, **changes):
    usual = {"name": f"device-{id}", "activity": "ready", "counted": 10, "updates": 10}
    usual |= {"last_contact": BEGAN + 19, "seconds": 0.5}
    return DeviceRecord(id, f"identity-{id}", **usual | changes)


def append(folder, records):
    with (folder / "metrics.jsonl").open("a") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)


def write_run(folder, records=(), devices=(), settings=None, **facts):
    journal_path(folder).parent.mkdir(parents=True, exist_ok=True)
    settings = Settings(**settings or {}).for_model(WEIGHTS, 4).model_dump(mode="json")
    usual = {"task": "made-up", "state": "running", "trained_weights": WEIGHTS, "peak_norm": 1.0}
    with closing(Journal(journal_path(folder), durable=False)) as journal:
        journal.facts = Facts(**usual | {"settings": settings} | facts)
        journal.save(list(devices))
    append(folder, records)
    return folder


def write_large_run(folder, devices, rounds, now, eval_every=50):
    """Rounds of two seconds up to `now`. One device in a hundred fails, and one is offline."""
    draw = random.Random(0)

    def line(round):
        loss = 0.1 + 2.2 * math.exp(-5 * round / rounds)
        found = record(round, devices=devices, up_bytes=120 * devices, down_bytes=250 * devices)
        found |= {"time": now - 2 * (rounds - round), "train_loss": loss * draw.uniform(0.8, 1.2)}
        scores = {"loss": loss, "accuracy": 1 - loss / 2.6 + draw.gauss(0, 0.004)}
        return found | ({} if round % eval_every else {"metrics": scores})

    def member(id):
        trouble = {
            7: {"outcome": "failing", "errors": 3, "note": "OSError: No space left on device"},
            8: {"activity": "offline", "last_contact": now - draw.uniform(100, 9000)},
        }
        usual = {"counted": rounds, "updates": rounds, "last_contact": now}
        usual |= {"up_bytes": 120 * rounds, "down_bytes": 250 * rounds}
        usual |= {"seconds": draw.uniform(0.5, 1), "residual_norm": draw.uniform(1, 3)}
        return device(id, **usual | trouble.get(id % 100, {}))

    lines, fleet = map(line, range(1, rounds + 1)), map(member, range(1, devices + 1))
    return write_run(folder, lines, fleet, {"rounds": 2 * rounds})
