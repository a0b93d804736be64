import pytest
import torch
from torch import nn

from flare_common.errors import FlareError
from flare_server.storage.first_model import load_init


def cut_short(path):
    torch.save(nn.Linear(2, 2).state_dict(), path)
    path.write_bytes(path.read_bytes()[:-50])


@pytest.mark.parametrize("name", ["first.pt", "first.safetensors"])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "damaged"),
        (lambda path: path.write_text("<html>"), "damaged"),
        (cut_short, "damaged"),
        (lambda path: torch.save(nn.Linear(2, 2), path), "of another kind"),
        (lambda path: torch.save([1, 2], path), "of another kind"),
    ],
)
def test_an_unreadable_file_is_named_so_without_advice_to_unpickle_it(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(FlareError, match=rf"Cannot read --init .*{cause}") as raised:
        load_init(nn.Linear(2, 2), tmp_path / name)
    assert "weights_only" not in str(raised.value)
