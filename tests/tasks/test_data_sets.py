import gzip
import hashlib
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10, MNIST

from flare_common import Site
from flare_common.errors import FlareError
from flare_common.learning.batches import make_batch
from flare_common.task import load_task
from flare_tasks import downloads, shakespeare
from tests.tasks import made_up_data


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Stands in for every data set's home, so that no test reaches the network."""
    folder = tmp_path_factory.mktemp("home")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [address])
        monkeypatch.setattr(CIFAR10, "url", address + CIFAR10.filename)
        monkeypatch.setattr(shakespeare, "HOME", address + "input.txt")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder
        server.shutdown()


def train(task, data, index=0, count=1, **options):
    site = Site(data=data, index=index, count=count, options=options)
    return load_task(task).train_data(site)[:]


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_devices_share_the_first_examples_of_mnist(tmp_path):
    made_up_data.write_mnist(tmp_path)
    parts = [train("mnist-cnn", tmp_path, index, 3, examples=30) for index in range(3)]
    images, labels = map(torch.cat, zip(*parts, strict=True))
    numbers = (images[:, 0, 0, 0] * 255).round().long()
    assert sorted(numbers.tolist()) == list(range(30))
    assert torch.equal(labels, numbers % 10)
    assert images.max() == 1
    assert len(load_task("mnist-cnn").test_data(Site(data=tmp_path))) == 40


def test_a_batch_of_mnist_is_its_examples(tmp_path):
    made_up_data.write_mnist(tmp_path)
    task, rows = load_task("mnist-cnn"), [5, 0, 5]
    data = task.train_data(Site(data=tmp_path))
    images, labels = make_batch(task, data, rows, torch.device("cpu"))
    assert images.shape == (3, 1, 28, 28)
    assert (images[:, 0, 0, 0] * 255).round().tolist() == labels.tolist() == rows
    assert images[0].equal(data[5][0])


@pytest.mark.parametrize("inner", ["MNIST", "MNIST/raw"])
def test_data_may_name_an_inner_folder(tmp_path, inner):
    made_up_data.write_mnist(tmp_path)
    assert len(train("mnist-cnn", tmp_path / inner)[0]) == 80


@pytest.mark.parametrize("damage", [lambda b: b[:-900], lambda b: b[:3], gzip.compress])
def test_a_damaged_mnist_file_is_named(tmp_path, damage):
    path = made_up_data.write_mnist(tmp_path) / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FlareError, match="train-images-idx3-ubyte is cut short"):
        train("mnist-cnn", tmp_path)


def test_a_device_with_mnist_at_hand_does_not_import_torchvision(tmp_path):
    made_up_data.write_mnist(tmp_path)
    script = (
        "import sys, pathlib, flare_common, flare_tasks.mnist_cnn as task;"
        "task.train_data(flare_common.Site(pathlib.Path(sys.argv[1])));"
        "sys.exit('torchvision' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0


def test_mnist_is_downloaded_once_to_a_lasting_folder(tmp_path, home, monkeypatch):
    for name, content in made_up_data.mnist_files().items():
        (home / f"{name}.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(MNIST, "resources", [(path.name, md5(path)) for path in home.iterdir()])
    monkeypatch.setattr(downloads, "user_cache_path", lambda name: tmp_path / name)
    assert len(train("mnist-cnn", None)[0]) == 80
    shutil.rmtree(home)
    assert len(train("mnist-cnn", None)[0]) == 80


@pytest.mark.parametrize("task", ["mnist-cnn", "cifar-vgg11", "shakespeare-gru"])
def test_a_failed_download_says_what_to_do(tmp_path, task):
    with pytest.raises(FlareError, match=r"downloading it failed: .*404.* Pass --data"):
        train(task, tmp_path)


def test_cifar_labels_do_not_depend_on_which_folders_a_device_has(tmp_path):
    folder = made_up_data.write_cifar(tmp_path) / "train"
    shutil.rmtree(folder / "airplane")
    (folder / "cat").rename(folder / "Cat")
    (folder / "dog" / "._0.png").write_bytes(b"left by a Mac")
    (folder / "dog" / "Thumbs.db").write_bytes(b"left by Windows")
    images, labels = train("cifar-vgg11", tmp_path, examples=18)
    assert labels.bincount().tolist() == [0] + [2] * 9
    assert images.shape == (18, 3, 32, 32)
    assert torch.equal(images[:, 0, 0, 0].long(), 25 * labels)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "cat").rename(folder / "cats"), "Did you mean 'cat'"),
        (lambda folder: (folder / "cat/0.png").write_text("?"), "Cannot read the image .*0.png"),
        (lambda folder: Image.new("L", (9, 9)).save(folder / "cat/0.png"), "is not 32×32"),
    ],
)
def test_a_fault_in_the_cifar_folders_is_named(tmp_path, spoil, message):
    spoil(made_up_data.write_cifar(tmp_path) / "train")
    with pytest.raises(FlareError, match=message):
        train("cifar-vgg11", tmp_path)


def test_cifar_is_downloaded_and_read_in_torchvisions_layout(tmp_path, home, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 3 * 32 * 32), dtype=np.uint8)
    batch = home / CIFAR10.base_folder / "batch"
    batch.parent.mkdir()
    batch.write_bytes(pickle.dumps({"data": pixels, "labels": [3] * 6, "label_names": []}))
    shutil.make_archive(home / "cifar-10-python", "gztar", home, CIFAR10.base_folder)
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(home / CIFAR10.filename))
    monkeypatch.setattr(CIFAR10, "train_list", [["batch", md5(batch)]])
    monkeypatch.setattr(CIFAR10, "test_list", [["batch", md5(batch)]])
    monkeypatch.setattr(CIFAR10, "meta", CIFAR10.meta | {"filename": "batch", "md5": md5(batch)})
    images, labels = train("cifar-vgg11", tmp_path)
    assert np.array_equal(images.flatten(1), pixels)
    assert labels.tolist() == [3] * 6


def text_of(numbers):
    return "".join(shakespeare.ALPHABET[number] for number in numbers.flatten())


def test_shakespeare_is_downloaded_and_each_label_is_the_next_character(tmp_path, home):
    (home / "input.txt").write_text(made_up_data.play())
    inputs, labels = train("shakespeare-gru", tmp_path)
    assert made_up_data.play().startswith(text_of(inputs))
    assert made_up_data.play()[1:].startswith(text_of(labels))


def test_text_saved_on_windows_reads_the_same(tmp_path):
    plain = made_up_data.write_shakespeare(tmp_path)
    windows = tmp_path / "windows.txt"
    windows.write_text(made_up_data.play(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(train("shakespeare-gru", windows)[0], train("shakespeare-gru", plain)[0])


def test_a_character_outside_the_alphabet_reads_as_a_space(tmp_path):
    (tmp_path / "input.txt").write_text("aé[b" * 100, encoding="utf-8")
    assert text_of(train("shakespeare-gru", tmp_path)[0]).startswith("a  ba")


def test_each_speaker_is_on_one_device(tmp_path):
    made_up_data.write_shakespeare(tmp_path)
    texts = [
        text_of(train("shakespeare-gru", tmp_path, i, 3, split="speaker")[0]) for i in range(3)
    ]
    for name, words in made_up_data.SPEECHES.items():
        assert sum(name in text for text in texts) == 1
        assert all((name in text) == (words in text) for text in texts)
    with pytest.raises(FlareError, match="speakers for 9 devices"):
        train("shakespeare-gru", tmp_path, 0, 9, split="speaker")
