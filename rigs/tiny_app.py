"""An ordinary Flower app on the tiny task's points, with BatchNorm and a tied weight."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from flare_client import flare_mod, pull
from rigs.tiny_task import FEATURES, points

STEPS = 10


def network(tied=True):
    model = nn.Sequential(
        nn.Linear(FEATURES, 8),
        nn.BatchNorm1d(8),
        nn.Linear(8, 8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.Linear(8, 3),
    )
    model[4].weight = model[2].weight if tied else nn.Parameter(model[2].weight.detach().clone())
    return model


def data(seed):
    inputs, labels = points(200, seed).tensors
    return 10 * inputs + 50, labels  # Far from what BatchNorm's first statistics expect.


def loaded(arrays, tied=True):
    model = network(tied)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


def score(model, seed=0):
    inputs, labels = data(seed)
    return (model.eval()(inputs).argmax(1) == labels).float().mean().item()


def build(mods=(flare_mod,), tied=True):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        model = loaded(message.content["arrays"], tied)
        inputs, labels = data(1 + context.node_config["partition-id"])
        optimizer = torch.optim.SGD(model.parameters(), lr=message.content["config"]["lr"])
        for rows in torch.arange(len(labels)).chunk(context.run_config["steps"]):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            loss.backward()
            pull(model, optimizer)
            optimizer.step()
        metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        accuracy = score(loaded(message.content["arrays"], tied))
        round = message.content["config"]["server-round"]
        metrics = MetricRecord({"accuracy": accuracy, "round": round, "num-examples": 200})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


app = build()
