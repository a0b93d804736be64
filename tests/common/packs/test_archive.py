import random
import tracemalloc
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from flare_common.errors import FlareError
from flare_common.packs import archive
from flare_common.packs.archive import Manifest, read_pack, sealed, write_pack
from rigs.packs import signed, zipped

KEY, FOREIGN = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
TRUSTED = [KEY.public_key().public_bytes_raw()]
FILES = {"task.py": b"import parts.net\n", "parts/net.py": b"WIDTH = 3\n" * 20, "größe.txt": b""}
PACK = write_pack(FILES, Manifest(task="task.py", serial=7, imports=["torch"]), KEY)


def test_a_pack_is_a_zip_file_that_gives_back_what_went_in(tmp_path):
    pack = read_pack(PACK.data, [bytes(32), *TRUSTED])
    assert (pack.files, pack.manifest.title) == (FILES, "task #7")
    assert pack.unpack(tmp_path / "in") == tmp_path / "in" / "task.py"
    (tmp_path / "pack").write_bytes(PACK.data)
    with zipfile.ZipFile(tmp_path / "pack") as plain:
        assert all(plain.read(name) == (tmp_path / "in" / name).read_bytes() for name in FILES)


def test_no_altered_cut_or_lengthened_pack_reaches_the_parser(monkeypatch):
    monkeypatch.setattr(zipfile, "ZipFile", lambda *_: pytest.fail("it was parsed"))
    data = PACK.data
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for other in (flipped, data[:at], data[:at] + b"0" + data[at:], data + data[at:]):
            with pytest.raises(FlareError, match=r"altered|no signature|does not trust"):
                read_pack(other, TRUSTED)


def test_another_key_is_refused_even_under_the_trusted_keys_name():
    foreign = signed(FOREIGN)
    with pytest.raises(FlareError, match="does not trust"):
        read_pack(foreign, TRUSTED)
    with pytest.raises(FlareError, match="altered"):
        read_pack(foreign[:-192] + TRUSTED[0].hex().encode() + foreign[-128:], TRUSTED)


ESCAPING = ["../x", "a/../../x", "/x", "a//x", "..", ".", "a/", "..\\x", "C:x", "a/.. /x", "x."]


@pytest.mark.parametrize("path", [*ESCAPING, "", "NUL.py", "a\nb", "x" * 300])
def test_a_signed_pack_with_an_unsafe_path_is_refused(path):
    with pytest.raises(FlareError, match="cannot hold the path"):
        read_pack(signed(KEY, [(path, "")]), TRUSTED)


@pytest.mark.parametrize("path", ["task.py", "TASK.py", "task.py/x", "flare-pack.json"])
def test_no_file_can_replace_another(path):
    with pytest.raises(FlareError, match="two things named"):
        read_pack(signed(KEY, [(path, "")]), TRUSTED)


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"task": "../task.py"}, "malformed"),
        ({"serial": -1}, "malformed"),
        ({"imports": ["os.path"]}, "malformed"),
        ({"method": zipfile.ZIP_BZIP2}, "malformed"),
        ({"format": 2}, "Upgrade flare-fl"),
    ],
)
def test_a_signed_pack_that_makes_no_sense_is_refused(manifest, cause):
    with pytest.raises(FlareError, match=cause):
        read_pack(signed(KEY, **manifest), TRUSTED)


def test_a_link_is_unpacked_as_a_plain_file(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    read_pack(signed(KEY, [(link, "..")]), TRUSTED).unpack(tmp_path)
    assert (tmp_path / "link").read_text() == ".."


def test_what_is_too_large_is_refused_without_being_unpacked():
    noise = random.Random(0).randbytes(archive.MOST_BYTES)
    size = archive.MOST_UNPACKED_BYTES
    bomb = zipped([("task.py", bytes(size))])
    understated = bomb.replace(size.to_bytes(4, "little"), (9).to_bytes(4, "little"))
    packs = [
        (signed(KEY, [("noise", noise)]), "over the limit of 4"),
        (sealed(bomb, KEY), "unpacks to over"),
        (signed(KEY, [(f"{n}", "") for n in range(archive.MOST_FILES)]), "unpacks to over"),
        (sealed(understated, KEY), "malformed"),
    ]
    tracemalloc.start()
    try:
        for data, cause in packs:
            with pytest.raises(FlareError, match=cause):
                read_pack(data, TRUSTED)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def stays_inside(data, folder):
    """Whether the pack was accepted."""
    try:
        pack = read_pack(data, TRUSTED)
    except FlareError:
        return False
    assert all(folder in (folder / name).resolve().parents for name in pack.files)
    return True


def test_signed_bytes_of_any_kind_are_refused_or_stay_inside(tmp_path):
    """Each is signed again, or the fuzzing would never get past the signature."""
    draw, accepted = random.Random(0), 0
    bodies = [zipped(FILES.items(), method) for method in (zipfile.ZIP_STORED, 8)]
    for _ in range(3000):
        body = bytearray(draw.choice(bodies))
        for _ in range(draw.randint(1, 3)):
            at, size = draw.randrange(len(body)), draw.choice([1, 1, 2, 4])
            new = draw.choice([draw.randbytes(size), b"\xff" * size, bytes(size), b"/../"[:size]])
            body[at : at + draw.choice([size, size, size, 0, 9])] = new
        accepted += stays_inside(sealed(bytes(body), KEY), tmp_path)
    assert 30 < accepted < 1500


@given(path=st.text("./\\:a ~\0", max_size=8))
def test_any_path_is_refused_or_stays_inside(tmp_path_factory, path):
    stays_inside(signed(KEY, [(path, "")]), tmp_path_factory.getbasetemp())
