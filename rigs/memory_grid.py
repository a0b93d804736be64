"""A Flower grid in one process, whose nodes keep nothing in memory from message to message."""

from itertools import count

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

from flare_common.flower import internals as flower


class MemoryGrid(Grid):
    def __init__(self, app, folder, nodes=2, run_config=None, first_id=10, **node_config):
        self.app = app
        self.run_config = run_config or {}
        self.nodes = {
            first_id + index: node_config
            | {
                "partition-id": index,
                "num-partitions": nodes,
                "flare-state": str(folder / f"node-{index}"),
            }
            for index in range(nodes)
        }
        self.tamper = lambda message, reply: reply
        self.sizes = []
        """Of each message and its reply."""
        self.pulls = 0
        self._run = flower.act_as_server_app(1)
        self._ids = count()
        self._waiting = {}

    @property
    def run(self):
        return self._run

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            flower.set_message_id(message, ids[-1])
            self._waiting[ids[-1]] = flower.write_message(message)
        return ids

    def pull_messages(self, message_ids):
        self.pulls += 1
        replies = [self._answer(self._waiting.pop(id)) for id in message_ids if id in self._waiting]
        return [reply for reply in replies if reply]

    def _answer(self, data):
        message = flower.read_message(data)
        node = message.metadata.dst_node_id
        context = Context(1, node, self.nodes[node], RecordDict(), self.run_config)
        try:
            reply = self.app(message, context)
        except Exception as error:
            reply = Message(Error(2, str(error)), reply_to=message)
        self.sizes.append((len(data), len(flower.write_message(reply))))
        return self.tamper(message, reply)

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    set_run = create_message = None
