"""Round frames inside Flower's messages."""

from flwr.app import ConfigRecord, Message, RecordDict

RECORD = "flare"


def content_with(frame: bytes) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({"frame": frame})})


def frame_in(message: Message) -> bytes | None:
    record = message.content.config_records.get(RECORD) if message.has_content() else None
    frame = record.get("frame") if record else None
    return frame if isinstance(frame, bytes) else None
