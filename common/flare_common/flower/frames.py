"""Round frames inside Flower's messages."""

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from flare_common.protocol.wire import round_pb2 as wire

RECORD = "flare"


def content_with(frame: bytes, weighted_by_key: str = "") -> RecordDict:
    """With that key, a request asks for a reply that is `readable`."""
    wish = {"weighted-by": weighted_by_key} if weighted_by_key else {}
    return RecordDict({RECORD: ConfigRecord({"frame": frame, **wish})})


def frame_in(message: Message) -> bytes | None:
    record = message.content.config_records.get(RECORD) if message.has_content() else None
    frame = record.get("frame") if record else None
    return frame if isinstance(frame, bytes) else None


def reply_to(message: Message, frame: bytes) -> Message:
    key = message.content.config_records[RECORD].get("weighted-by")
    content = readable(wire.Reply.FromString(frame), str(key)) if key else content_with(frame)
    return Message(content, reply_to=message)


def readable(reply: wire.Reply, weighted_by_key: str) -> RecordDict:
    """A reply's frame, and beside it the metrics that a strategy expects of a node."""
    content, update = content_with(reply.SerializeToString()), reply.update
    if reply.HasField("update"):
        metrics = {"train_loss": update.loss, **update.metrics, weighted_by_key: update.examples}
        content["metrics"] = MetricRecord(dict(metrics))
    elif totals := {name: total for name, total in reply.scores.totals.items() if total.count}:
        means = {name: total.sum / total.count for name, total in totals.items()}
        examples = min(total.count for total in totals.values())
        content["metrics"] = MetricRecord({**means, weighted_by_key: examples})
    return content
