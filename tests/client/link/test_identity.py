import pytest

from flare_client.link.identity import FILE, Identity
from flare_common.errors import FlareError
from flare_common.protocol.invite import Invite


def invite(folder, number):
    path = folder / f"invite{number}"
    path.write_text(Invite(bytes([number]) * 32, bytes([number]) * 18).text())
    return path


def test_a_crash_before_the_welcome_needs_no_second_invite(tmp_path):
    first = Identity(tmp_path, invite(tmp_path, 1), insecure=False)
    second = Identity(tmp_path, None, insecure=False)
    assert (second.secret, second.token) == (first.secret, bytes([1]) * 18)
    second.welcomed()
    assert Identity(tmp_path, tmp_path / "deleted", insecure=False).token == b""
    assert (tmp_path / FILE).stat().st_mode & 0o777 == 0o600


def test_each_fleet_and_plain_text_get_their_own_secret(tmp_path):
    one, two = (Identity(tmp_path, invite(tmp_path, n), insecure=False) for n in (1, 2))
    plain = Identity(tmp_path, None, insecure=True)
    assert len({one.secret, two.secret, plain.secret}) == 3
    assert plain.token == b""
    assert Identity(tmp_path, None, insecure=True).secret == plain.secret


def test_no_invite(tmp_path):
    with pytest.raises(FlareError, match="not enrolled"):
        Identity(tmp_path, None, insecure=False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("0101", "0102", "damaged"), ("{", "", "damaged"), ('"format": 1', '"format": 7', "format 7")],
)
def test_a_changed_file_is_refused(tmp_path, old, new, cause):
    path = Identity(tmp_path, invite(tmp_path, 1), insecure=False).path
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FlareError, match=cause):
        Identity(tmp_path, None, insecure=False)
