"""The manual's table of what a device sends, against the wire and against the code."""

import re
from pathlib import Path

from flare_common.privacy.disclosure import DISCLOSED, WITHHELD_TEXT, withhold
from flare_common.protocol.wire import link_pb2, round_pb2

MANUAL = Path(__file__).parents[3] / "docs" / "reference" / "privacy.md"
TREATMENTS = {"noised", "derived", "withheld", "no data"}


def fields_under(message):
    for field in message.fields:
        yield f"{message.name}.{field.name}"
        if inner := field.message_type:
            if inner.GetOptions().map_entry:
                inner = inner.fields_by_name["value"].message_type
            yield from fields_under(inner) if inner else ()


def table():
    rows = re.findall(r"^\| (`\w+\.\w+`.*?) \| (.*?) \|", MANUAL.read_text(), re.MULTILINE)
    return {name: how for names, how in rows for name in re.findall("`(.*?)`", names)}


def test_every_field_that_a_device_can_send_is_in_the_manual():
    """A new field needs a row there, and is withheld until `DISCLOSED` names it."""
    sent = {*fields_under(round_pb2.Reply.DESCRIPTOR), *fields_under(link_pb2.Up.DESCRIPTOR)}
    assert table().keys() == sent
    assert {*table().values()} == TREATMENTS


def test_a_reply_keeps_just_what_the_manual_does_not_call_withheld():
    told = {
        name for name in fields_under(round_pb2.Reply.DESCRIPTOR) if table()[name] != "withheld"
    }
    told -= {name for name in told if "usage" in name.lower()}  # The link adds it afterwards.
    assert told == {f"{message}.{name}" for message, names in DISCLOSED.items() for name in names}


def test_withholding_reaches_into_a_reply():
    update = round_pb2.Update(payload=b"a", loss=1, start_loss=2, data_scale=3, metrics={"a": 1})
    for reply, left in [
        ({"update": update}, {"update": {"payload": b"a"}}),
        ({"buffers": {"tensors": {0: b"a"}}}, {"buffers": {}}),
        ({"scores": {"examples": 3}}, {}),
        ({"failure": {"text": "row 7"}}, {"failure": {"text": WITHHELD_TEXT}}),
    ]:
        withhold(sent := round_pb2.Reply(**reply))
        assert sent == round_pb2.Reply(**left)
