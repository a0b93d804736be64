"""Strategies as Flower's users write them."""

import torch
from flwr.serverapp.strategy import Strategy

from flare_server import FlareStrategy
from rigs.deployment import TINY_TASK

NOTING_THE_RATE = """
def optimizer(model, site):
    def note(sgd, *_):
        with (site.state / "rates").open("a") as rates:
            print(sgd.param_groups[0]["lr"], file=rates)

    sgd = torch.optim.SGD(model.parameters(), lr=0.08)
    sgd.register_step_pre_hook(note)
    return sgd
"""


def task_that_notes_its_rates(folder):
    (folder / "noting.py").write_text(TINY_TASK.read_text() + NOTING_THE_RATE)
    return folder / "noting.py"


def last_rates(state, count):
    return [float(line) for line in (state / "task" / "rates").read_text().split()[-count:]]


class HalvesAndSaves:
    """Halves the rate every `period` rounds, and saves each round's arrays in `saves`."""

    period = 10

    def configure_train(self, server_round, arrays, config, grid):
        if server_round % self.period == 0:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.saves.mkdir(exist_ok=True)
        torch.save(dict(arrays.to_torch_state_dict()), self.saves / f"{server_round}.pt")
        return arrays, metrics


class Halving(HalvesAndSaves, FlareStrategy):
    pass


class Delegating(Strategy):
    """Runs under Flower's own `start`, and notes the train replies."""

    def __init__(self, inner):
        self.inner, self.replies = inner, []

    def configure_train(self, server_round, arrays, config, grid):
        return self.inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        self.replies += replies
        return self.inner.aggregate_train(server_round, replies)

    def configure_evaluate(self, server_round, arrays, config, grid):
        return self.inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round, replies):
        return self.inner.aggregate_evaluate(server_round, replies)

    def summary(self):
        self.inner.summary()
