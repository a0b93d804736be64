import ast
from pathlib import Path

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

ROOT = Path(__file__).parents[3]
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}


def test_flower_still_has_the_names_that_it_does_not_promise():
    try:
        from flare_common.flower import internals as flower

        assert flower.run_config_of(flower.act_as_server_app(1)) == {}
        content = RecordDict({"config": ConfigRecord({"key": b"value"})})
        for message in (
            Message(content, 7, "train"),
            flower.message_from_server(content, "train", 1, 7),
        ):
            flower.set_message_id(message, "id")
            copy = flower.read_message(flower.write_message(message))
            assert (copy.metadata.message_id, copy.metadata.dst_node_id) == ("id", 7)
            assert copy.content["config"]["key"] == b"value"
        assert flower.ErrorCode.NODE_UNAVAILABLE != flower.ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    except Exception as error:
        pytest.fail(f"Flower has changed: {error!r}. Update flare_common/flower/internals.py.")


def test_no_other_module_reaches_past_flowers_public_names():
    reaching = {
        path.name
        for path in ROOT.glob("*/flare_*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and (node.module or "").startswith("flwr")
        and node.module not in PUBLIC
    }
    assert reaching == {"internals.py"}
