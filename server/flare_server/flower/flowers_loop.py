"""Serving a run whose rounds are called by Flower's own `Strategy.start`, as a wrapper's are."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord

from flare_common.errors import FlareError
from flare_common.flower.frames import content_with, frame_in
from flare_server.flower.grid_transport import GridTransport
from flare_server.flower.steering import NOT_DENSE, Steering
from flare_server.rounds.poll import Job, Poll
from flare_server.transport import Joined, Received


class InFlowersLoop(Steering):
    """That loop carries each poll to its grid's nodes. The server does all else, as ever."""

    _handed_over: dict[int, tuple[Message, dict[str, Any]]] | None = None
    """While the loop has the poll: each node's message, and the config that its frame holds."""

    def configure(self, job: Job, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self.check(arrays)
        self._catch_up(job)
        if job == "train" and not self.run.settings.app:
            config.update(self.terms.train_config | dict(config))
        messages = super().configure(job, ArrayRecord(dict(self.arrays())), config)
        if not (poll := self.paused_at("configure", job)):
            return []
        poll.inspected = True
        poll.invited = self.poller.candidates() if poll.invited is None else poll.invited
        frames, self._handed_over = dict(self.server.coordinator.step(())), {}
        asked = {s.node for s in self.poller.sessions.by_device.values() if s.asked is poll}
        for message in messages:
            node = message.metadata.dst_node_id
            if node in asked and isinstance(self.server.routes[node], GridTransport):
                message.content.pop(self.terms.arrayrecord_key)
                message.content.update(content_with(frames.pop(node), self.terms.weighted_by_key))
                self._handed_over[node] = message, dict(config)
        self.server.send(frames.items())
        return [message for message, _ in self._handed_over.values()]

    def aggregate_scores(self, replies: Iterable[Message]) -> MetricRecord | None:
        metrics = super().aggregate_scores(replies)
        self._catch_up("validate")
        return metrics

    def keep(self, job: Job, replies: Iterable[Message]) -> Poll | None:
        if self._handed_over is None:
            return super().keep(job, replies)
        replies = list(replies)
        self._take_back(replies)
        self.server.next_turn()
        poll = self.paused_at("aggregate", job)
        # Those that Flower's grid does not reach have answered the server directly.
        return poll and super().keep(job, [*self.replies(poll), *replies])

    def _take_back(self, replies: Iterable[Message]) -> None:
        handed_over, self._handed_over = self._handed_over or {}, None
        frames = {reply.metadata.src_node_id: frame_in(reply) for reply in replies}
        present, poll = self.present(), self.poller.polls.current
        for node, (message, config) in handed_over.items():
            if dict(message.content[self.terms.configrecord_key]) != config:
                raise FlareError(
                    "Under Flower's own start(), change the config before FlareStrategy makes "
                    "the messages. After that, the change would not reach the node."
                )
            if (frame := frames.get(node)) is not None:
                self.server.inbox.put(Received(node, frame))
            else:  # Its message or its reply is lost, so it begins a new session.
                self.server.inbox.put(Joined(node))
                if poll and poll.invited and node in present:
                    poll.invited.discard(present[node])

    def _catch_up(self, job: Job) -> None:
        """Serve until this job is to be configured, or it is clear that this round has none."""
        if self._handed_over is not None:  # The wrapper has kept the replies to itself.
            if not self.run.round:
                raise FlareError(f"aggregate_train was never given the replies. {NOT_DENSE}")
            self._take_back(())
        while not (self.paused_at("configure", job) or self.paused_at("configure")):
            if self.paused_at("reported") and job == "validate" and not self.run.complete:
                self.run.publish()  # The loop does not say which round is its last.
                return
            super().keep("train", ())
            if not self.server.next_turn():
                return
