"""Flower's own FedAvg, scored on the server."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.peers.learning import Learner, Scorer, first_model

server = ServerApp()
client = ClientApp()


@server.main()
def coordinate(grid, context):
    config = context.run_config
    scorer = Scorer(config["job"], config["data"], config["metrics"], config["eval-every"])

    def close_round(round, arrays):
        if round:
            scorer.close_round(round, arrays.to_torch_state_dict())

    devices = config["devices"]
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=devices, min_available_nodes=devices)
    first = ArrayRecord(first_model(config["job"]).state_dict())
    strategy.start(grid, first, num_rounds=config["rounds"], evaluate_fn=close_round)


@client.train()
def train(message, context):
    config, content = context.run_config, message.content
    index = context.node_config["partition-id"]
    learner = Learner(config["job"], config["data"], index, config["devices"], config["tuned"])
    weights = content["arrays"].to_torch_state_dict()
    weights = learner.train(weights, content["config"]["server-round"], config["steps"])
    size = MetricRecord({"num-examples": len(learner.examples)})
    return Message(RecordDict({"arrays": ArrayRecord(weights), "size": size}), reply_to=message)
