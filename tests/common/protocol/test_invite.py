import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flare_common.errors import FlareError
from flare_common.protocol.invite import Invite, parse_invite, read_invite

INVITE = Invite(bytes(range(32)), bytes(range(100, 118)))
TEXT = INVITE.text()


@pytest.mark.parametrize(
    "content",
    [
        f"{TEXT}\r\n".encode("utf-8-sig"),
        f"{TEXT}\r\n".encode("utf-16"),
        f"  “{TEXT.upper().replace('-', '–')}”\u00a0".encode(),
        ("Your invite:\n> " + "\r\n> ".join(textwrap.wrap(TEXT, 9)) + "\n\nRegards").encode(),
        f'invite = "{TEXT}"\nOnce more: {TEXT}'.encode(),
    ],
)
def test_an_invite_survives_mail_and_editors(tmp_path, content):
    (tmp_path / "invite").write_bytes(content)
    assert read_invite(tmp_path / "invite") == INVITE


@settings(derandomize=True, deadline=None)
@given(st.integers(len("flare-v1-invite-"), len(TEXT) - 1), st.sampled_from(["", *"abcxyz2701"]))
def test_any_mistyped_or_missing_letter_is_noticed(place, letter):
    if letter != TEXT[place]:
        with pytest.raises(FlareError, match="cut short or mistyped"):
            parse_invite(TEXT[:place] + letter + TEXT[place + 1 :])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no invite"),
        (TEXT.replace("v1", "v2", 1), "version 2"),
        (TEXT + Invite(bytes(32), bytes(18)).text(), "2 different invites"),
    ],
)
def test_a_bad_invite_names_the_cause(text, cause):
    with pytest.raises(FlareError, match=cause):
        parse_invite(text)


def test_errors_and_repr_keep_the_token_secret(tmp_path):
    with pytest.raises(FlareError, match="takes a file") as error:
        read_invite(tmp_path / TEXT)
    assert TEXT[-20:] not in str(error.value)
    assert repr(INVITE.token) not in repr(INVITE)
