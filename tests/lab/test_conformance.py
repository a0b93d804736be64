"""One device under `fedavg` against a plain loop on the same batches.

The loop keeps one optimiser throughout. The only differences allowed are the manual's: the random
first weights are rounded, and SGD, Adam and AdamW (without amsgrad) forget their state when a round
begins.
"""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from flare_client.training.data import draw_batches
from flare_common import Site
from flare_common.learning.randomness import seeded
from flare_common.settings import Settings
from flare_server.storage.opening import open_run
from rigs import tiny_task
from tests.lab.small_runs import rehearse, task_with
from tests.lab.test_models import MODELS, Net, dropping, head

ROUNDS, STEPS, BATCH = 4, 3, 16


class Lion(optim.Optimizer):
    """A third party's, with state in its groups too."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                p.sub_(mean.tanh(), alpha=group["lr"] * group["count"])


def using(kind, **options):
    return {"optimizer": lambda model, site: kind(model.parameters(), **options)}


def halves(model, site):
    return [optim.RAdam(model[0].parameters(), 0.01), optim.SGD(model[2].parameters(), 0.1)]


def private(model, site):
    noise = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": BATCH}
    return DPOptimizer(optim.RMSprop(model.parameters(), 0.01), **noise)


def in_turns(model, batch, optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
    model.zero_grad()
    return loss


def by_closure(model, batch, optimizers):
    def closure():
        optimizers[0].zero_grad()
        loss = cross_entropy(model(inputs), labels, label_smoothing=0.3)
        loss.backward()
        return loss

    inputs, labels = tiny_task.points(200, seed=1).tensors  # It is unstable on small batches.
    return optimizers[0].step(closure)


def scaled(model, batch, optimizers):
    scaler, loss = torch.amp.GradScaler("cpu"), cross_entropy(model(batch[0]), batch[1])
    optimizers[0].zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizers[0])
    return loss


class TakesKeywords(nn.Linear):
    def __init__(self, wrap):
        super().__init__(tiny_task.FEATURES, 3)
        self.wrap = wrap

    def forward(self, features, labels):
        return self.wrap(logits := super().forward(features), cross_entropy(logits, labels))


def keywords(wrap):
    def collate(examples):
        features, labels = map(torch.stack, zip(*examples, strict=True))
        return {"features": features, "labels": labels}

    return {"model": lambda site: TakesKeywords(wrap), "collate": collate}


OF_MODELS = (
    *("residual", "channels last", "tied", "one layer used twice", "lstm", "gru", "transformer"),
    *("unused and sometimes used", "weight norm", "spectral norm", "checkpointed", "extra state"),
)
KINDS = {name: {"model": lambda site, name=name: MODELS[name]()} for name in OF_MODELS} | {
    "dropout": {"model": lambda site: dropping()},
    "personal head": {"personal": ["2.*"]} | using(optim.RAdam, lr=0.01),
    "embedding": {
        "model": lambda site: Net(
            lambda net, x: net.head(net.words((x > 0).long() + 2 * torch.arange(20))),
            words=nn.EmbeddingBag(40, 8),
            head=head(8),
        )
    },
    "an output's loss": keywords(lambda logits, loss: SimpleNamespace(loss=loss)),
    "an output's key": keywords(lambda logits, loss: OrderedDict(logits=logits, loss=loss)),
    "a dict of losses": keywords(lambda logits, loss: {"a": loss, "b": logits.square().mean()}),
    "Nesterov": using(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": using(optim.Adam, lr=0.01),
    "AdamW": using(optim.AdamW, lr=0.01, fused=True),
    "AMSGrad": using(optim.Adam, lr=0.01, amsgrad=True),
    **{
        name: using(getattr(optim, name), lr=0.01)
        for name in ("RAdam", "NAdam", "Adamax", "Adagrad", "RMSprop", "ASGD", "Rprop", "Adafactor")
    },
    "Adadelta": using(optim.Adadelta),
    "a third party's": using(Lion, lr=0.1),
    "Opacus": {"model": lambda site: GradSampleModule(tiny_task.model(site)), "optimizer": private},
    "two optimisers": {"optimizer": halves},
    "two optimisers in turn": {"optimizer": halves, "train_step": in_turns},
    "L-BFGS": using(optim.LBFGS, lr=0.1, max_iter=1) | {"train_step": by_closure},
    "GradScaler": using(optim.SGD, lr=0.1, fused=True) | {"train_step": scaled},
    "cosine": {"scheduler": lambda sgd, site: lr_scheduler.CosineAnnealingLR(sgd, ROUNDS)},
    "one cycle": using(optim.RMSprop, momentum=0.5)
    | {"scheduler": lambda rms, site: lr_scheduler.OneCycleLR(rms, 0.01, 10)},
    "a schedule for each optimiser": {
        "optimizer": halves,
        "scheduler": lambda optimizer, site: lr_scheduler.StepLR(optimizer, 2, 0.3),
    },
}


def forgets(optimizer):
    forgetful = type(optimizer) in (optim.SGD, optim.Adam, optim.AdamW)
    return forgetful and not optimizer.defaults.get("amsgrad")


def plain_loss(model, batch):
    if not isinstance(batch, dict):
        return cross_entropy(model(batch[0]), batch[1])
    out = model(**batch)
    return out.loss if hasattr(out, "loss") else out.get("loss") or sum(out.values())


def first_weights(task, folder):
    with open_run(folder, task, Settings(), durable=False) as run:
        return [p.detach().clone() for p in run.model.loaded().model.parameters()]


def plain_loop(task, parts, start):
    with seeded(0):
        model, data = task.model(Site()), task.train_data(Site())
    for drawn, rounded in zip(model.parameters(), start, strict=True):
        assert (drawn - rounded).abs().max() <= drawn.abs().max() / 20
        drawn.detach().copy_(rounded)
    made = parts.get("optimizer", using(optim.SGD, lr=0.1)["optimizer"])(model, Site())
    optimizers = made if isinstance(made, list) else [made]
    schedulers = [task.scheduler(o, Site()) for o in optimizers if task.scheduler]
    for k in range(1, ROUNDS + 1):
        for optimizer in filter(forgets, optimizers):
            optimizer.state.clear()
        with seeded(0, 0, k):
            for rows in draw_batches(len(data), BATCH, STEPS, (0, 0, k)):
                batch = task.collate([data[row] for row in rows])
                (task.train_step or plain_step)(model, batch, optimizers)
        for scheduler in schedulers:
            scheduler.step()
    return model


def plain_step(model, batch, optimizers):
    plain_loss(model, batch).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", KINDS)
def test_the_weights_are_the_plain_loops(name, tmp_path):
    task = task_with(**KINDS[name], test_data=None)
    settings = {"algorithm": "fedavg", "steps": STEPS, "batch_size": BATCH}
    rehearse(task, tmp_path, 1, rounds=ROUNDS // 2, **settings)  # The device restarts halfway.
    outcome = rehearse(task, tmp_path, 1, rounds=ROUNDS, **settings)
    start = first_weights(task, tmp_path / "start")
    models = outcome.model(), plain_loop(task, KINDS[name], start)
    ours, plain = (
        torch.cat([p.flatten() for p in (m[0] if task.personal else m).parameters()])
        for m in models
    )
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=5e-6)
    first = torch.cat([p.flatten() for p in start])[: len(plain)]
    assert (plain - first).abs().max() > 1e-3
