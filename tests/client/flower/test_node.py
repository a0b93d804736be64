import pytest
from flwr.app import Context, RecordDict

from flare_client import client_app
from flare_common.errors import FlareError
from flare_common.flower.frames import content_with
from flare_common.flower.internals import message_from_server
from flare_common.protocol.wire import round_pb2 as wire


def ask(folder, node, run_config=None, request=None):
    frame = (request or wire.Request()).SerializeToString()
    message = message_from_server(content_with(frame), "train", 1, node)
    context = Context(1, node, {"flare-state": str(folder)}, RecordDict(), run_config or {})
    return wire.Reply.FromString(client_app.app(message, context).content["flare"]["frame"])


def test_two_live_supernodes_cannot_share_a_folder(tmp_path):
    ask(tmp_path, 10)
    ask(tmp_path, 11)
    with pytest.raises(FlareError, match="flare-state"):
        ask(tmp_path, 10)


def test_a_damaged_identity_is_named(tmp_path):
    (tmp_path / "node.json").write_text("{")
    with pytest.raises(FlareError, match=r"node\.json is damaged"):
        ask(tmp_path, 10)


def test_a_supernode_imports_no_file_that_the_server_names(tmp_path):
    (task := tmp_path / "task.py").write_text("raise SystemExit")
    request = wire.Request(brief=wire.Brief(task=str(task), settings="{}"))
    reply = ask(tmp_path, 10, {"task": str(task)}, request)
    assert "--node-config" in reply.failure.text
