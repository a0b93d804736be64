import pytest

from flare_common.errors import FlareError, TransientError
from flare_common.storage.mounts import reading_data


def test_a_bare_mount_point_is_worth_a_retry_and_a_filled_folder_is_not(tmp_path):
    with pytest.raises(TransientError, match="is empty"), reading_data(tmp_path):
        (tmp_path / "classes.txt").read_text()
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(FileNotFoundError), reading_data(tmp_path):
        (tmp_path / "classes.txt").read_text()


def test_an_empty_folder_excuses_no_other_fault(tmp_path):
    with pytest.raises(FlareError, match=r"^The model differs") as caught, reading_data(tmp_path):
        raise FlareError("The model differs.")
    assert caught.value.exit_code == 2
