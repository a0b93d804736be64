"""A served run as a strategy sees it: polls as Flower's messages, and the model as arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)

from flare_common.console.config import combine
from flare_common.errors import FlareError, printable
from flare_common.flower.app_terms import AppTerms, write_config
from flare_common.flower.frames import readable
from flare_common.flower.internals import ErrorCode, set_message_id
from flare_common.model.weights import Weights
from flare_common.protocol.brief import PER_REQUEST
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_server.flower.results import train_metrics
from flare_server.rounds.poll import Job, Poll
from flare_server.rounds.pooling import pooled
from flare_server.serving import Server
from flare_server.storage.roster import DeviceRecord

TYPES = {"train": MessageType.TRAIN, "validate": MessageType.EVALUATE}
ROUND_KEY = "server-round"
NOT_DENSE = (
    "FlareStrategy moves the model only by sparse deltas, and its replies hold no arrays. So it "
    "cannot serve a wrapper or subclass that needs dense replies or changes the arrays, as "
    "Flower's differential privacy wrappers do."
)


class Steering:
    """What the strategy's four methods do, each at the turn where the server has paused."""

    def __init__(
        self, server: Server, terms: AppTerms, arrays_of: Callable[[Weights], ArrayRecord]
    ) -> None:
        """`terms` holds the configs that devices assume, so that only changes need travel."""
        server.coordinator.steered = True
        self.server, self.run, self.terms = server, server.run, terms
        self.arrays_of = arrays_of
        self.poller = server.coordinator.poller
        self._arrays = ArrayRecord()
        self._shown: tuple[int, dict[str, bytes]] = (-1, {})
        """The round of those arrays, and what they held."""

    def configure(self, job: Job, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """As FedAvg makes them, one for each device that the poll would ask."""
        if not (poll := self.paused_at("configure", job)):
            return []
        self.check(arrays)
        config[ROUND_KEY] = poll.round + (job == "train")
        poll.configs = {None: self._changes(poll, config)}
        model = {self.terms.arrayrecord_key: arrays} if arrays else {}
        key = self.terms.configrecord_key
        return [
            Message(RecordDict({**model, key: ConfigRecord(dict(config))}), node, TYPES[job])
            for node, device in sorted(self.present().items())
            if poll.invited is None or device in poll.invited
        ]

    def aggregate_updates(
        self, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if poll := self.keep("train", replies):
            self.server.next_turn()
        if not poll or self.run.round == poll.round:
            return None, None
        return self.arrays() if poll.inspected else None, train_metrics(self.run.record)

    def aggregate_scores(self, replies: Iterable[Message]) -> MetricRecord | None:
        poll = self.keep("validate", replies)
        metrics = poll and pooled(reply.scores for reply in poll.answers.values())
        return MetricRecord(dict(metrics)) if metrics else None

    def paused_at(self, step: str, job: Job = "train") -> Poll | None:
        turn = self.server.coordinator.turn
        return turn.poll if turn and (turn.step, turn.poll.job) == (step, job) else None

    def present(self) -> dict[int, DeviceRecord]:
        """The devices that could be asked now, by node."""
        nodes = self.poller.sessions.nodes
        return {nodes[device]: device for device in self.poller.candidates() if device in nodes}

    def arrays(self) -> ArrayRecord:
        if self._shown[0] != self.run.round:
            self._arrays = self.arrays_of(self.run.model.loaded())
            self._shown = self.run.round, {name: a.data for name, a in self._arrays.items()}
        return self._arrays

    def check(self, arrays: ArrayRecord) -> None:
        """Refuse arrays that differ from those handed out, since no device would get them."""
        round, shown = self._shown
        if round == self.run.round and {name: a.data for name, a in arrays.items()} != shown:
            raise FlareError(f"The model's arrays were changed. {NOT_DENSE}")

    def address(self, poll: Poll, messages: Iterable[Message]) -> None:
        """Make the poll ask only those that the messages name, each with its own config."""
        known = {node: device for device, node in self.poller.sessions.nodes.items()}
        poll.invited, poll.configs = set(), {}
        for message in messages:
            if (device := known.get(node := message.metadata.dst_node_id)) is None:
                raise FlareError(f"No node {node} is in this run. Pick from grid.get_node_ids().")
            for arrays in message.content.array_records.values():
                self.check(arrays)
            poll.invited.add(device)
            config = message.content.config_records.get(self.terms.configrecord_key)
            poll.configs[device] = "" if config is None else self._changes(poll, config)

    def replies(self, poll: Poll) -> list[Message]:
        """Updates as their sparse frames and their metrics, scores as metrics, and errors."""
        key, outcomes = self.terms.weighted_by_key, dict[DeviceRecord, RecordDict | Error]()
        for device, answer in poll.answers.items():
            if answer.HasField("scores"):
                outcomes[device] = readable(answer, key)
            elif answer.HasField("skipped"):
                outcomes[device] = Error(ErrorCode.NODE_UNAVAILABLE, printable(answer.skipped))
            elif device.outcome == "failing":
                outcomes[device] = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, device.note)
        for device, sent in self.poller.polls.arrivals.items() if poll.job == "train" else ():
            update = wire.Update(
                payload=sent.payload,
                examples=int(sent.examples),
                loss=sent.loss,
                metrics=sent.metrics,
            )
            outcomes[device] = readable(wire.Reply(update=update), key)
        replies = []
        for device, outcome in outcomes.items():
            asked = Message(RecordDict(), self.poller.sessions.nodes[device], TYPES[poll.job])
            set_message_id(asked, str(poll.round))
            replies.append(Message(outcome, reply_to=asked))
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    def keep(self, job: Job, replies: Iterable[Message]) -> Poll | None:
        """Leave out the answers that are not among `replies`, and weigh the rest as those say."""
        if not (poll := self.paused_at("aggregate", job)):
            return None
        kept = {r.metadata.src_node_id: r.content for r in replies if r.has_content()}
        arrivals, nodes = self.poller.polls.arrivals, self.poller.sessions.nodes
        answers: dict[DeviceRecord, Any] = arrivals if job == "train" else poll.answers
        for device in list(answers):
            if (content := kept.get(nodes[device])) is None:
                del answers[device]  # An update that does not count returns to the residual.
            elif content.array_records:
                raise FlareError(f"A reply was given arrays. {NOT_DENSE}")
            elif job == "train":
                weight = content.metric_records.get("metrics", MetricRecord()).get(
                    self.terms.weighted_by_key
                )
                if isinstance(weight, int | float):
                    arrivals[device].examples = weight
        return poll

    def _changes(self, poll: Poll, config: Mapping[str, Any]) -> str:
        terms, app = self.terms, self.run.settings.app
        assumed = terms.train_config if poll.job == "train" else terms.evaluate_config
        changes: dict[str, Any] = {key: None for key in assumed if app and key not in config}
        changes |= {k: v for k, v in config.items() if v != assumed.get(k) and k != ROUND_KEY}
        if changes and not app:
            if unknown := [key for key in changes if poll.job != "train" or key not in PER_REQUEST]:
                raise FlareError(
                    f"A task has no use for '{unknown[0]}' in its config. Its train config may "
                    f"hold {', '.join(PER_REQUEST)}."
                )
            combine(TrainingSettings, changes)
        return write_config(changes) if changes else ""
