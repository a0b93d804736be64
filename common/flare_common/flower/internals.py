"""Everything that is needed of Flower beyond its public names. No other module reaches there."""

import time
from contextlib import suppress

from flwr.app import DEFAULT_TTL, Message, Metadata, RecordDict, UserConfig
from flwr.common.config import get_fused_config
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["ErrorCode", "Run"]


def act_as_server_app(run_id: int) -> Run:
    """Let `Message(content, node, type)` work where Flower's runtime has not prepared for it."""
    with suppress(RuntimeError):
        return Run.create_empty(TaskIdentity.run_id)
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, SUPERLINK_NODE_ID
    return Run.create_empty(run_id)


def run_config_of(run: Run) -> UserConfig:
    """The app's defaults with what `flwr run -c` gave. Empty where no bundle is installed."""
    return get_fused_config(run)


def message_from_server(content: RecordDict, message_type: str, run: int, node: int) -> Message:
    """A message as a ClientApp receives it."""
    metadata = Metadata(
        run, "", SUPERLINK_NODE_ID, node, "", "", time.time(), DEFAULT_TTL, message_type
    )
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def set_message_id(message: Message, id: str) -> None:
    vars(message.metadata)["_message_id"] = id


def write_message(message: Message) -> bytes:
    return message_to_proto(message).SerializeToString()


def read_message(data: bytes) -> Message:
    """Only protobuf is parsed. Arrays stay bytes until they are asked for."""
    return message_from_proto(ProtoMessage.FromString(data))
