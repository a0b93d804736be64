"""Tiny Shakespeare (karpathy/char-rnn), as numbered characters."""

import heapq
import re
import string
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Annotated, Literal
from urllib.request import urlopen

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from flare_common import Site
from flare_common.errors import FlareError
from flare_common.storage.files import replacing
from flare_tasks.downloads import data_folder, download
from flare_tasks.options import ANY_CASE, Options

HOME = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
ALPHABET = "\n !$&',-.3:;?" + string.ascii_uppercase + string.ascii_lowercase
TRAINING_SHARE = 0.9
SPEECH_START = re.compile(r"(?<=\n\n)(?=[^\n:]+: *\n)")


class TextOptions(Options):
    """`examples` and `test_examples` count characters."""

    examples: int = Field(1_000_000, ge=1)
    split: Annotated[Literal["even", "speaker"], ANY_CASE] = "even"


def device_share(site: Site, options: TextOptions) -> Tensor:
    text = _read(data_folder(site))[0][: options.examples]
    if options.split == "speaker":
        return _numbered(_by_speaker(text, site.count)[site.index])
    start, stop = (len(text) * index // site.count for index in (site.index, site.index + 1))
    return _numbered(text[start:stop])


def test_set(site: Site, options: TextOptions) -> Tensor:
    return _numbered(_read(data_folder(site))[1][: options.test_examples])


def windows(characters: Tensor, length: int, stride: int) -> Tensor:
    if len(characters) < length:
        raise FlareError(
            f"A share of the text has {len(characters)} characters, and one example needs {length}."
            " Use fewer devices or more text."
        )
    return characters.unfold(0, length, stride)


@cache
def _by_speaker(text: str, devices: int) -> list[str]:
    """Deal whole parts, the longest first, each to the device that holds least."""
    speeches = defaultdict(list)
    for speech in SPEECH_START.split(text):
        speeches[speech.partition(":")[0].strip().lower()].append(speech)
    if len(speeches) < devices:
        raise FlareError(
            f"The text has {len(speeches)} speakers for {devices} devices. Use fewer devices, "
            "or head each speech with an empty line and NAME:."
        )
    shares = [(0, device, "") for device in range(devices)]
    for part in sorted(map("".join, speeches.values()), key=len, reverse=True):
        size, device, held = shares[0]
        heapq.heapreplace(shares, (size + len(part), device, held + part))
    return [held for _, _, held in sorted(shares, key=lambda share: share[1])]


def _numbered(text: str) -> Tensor:
    numbers = np.full(128, ALPHABET.index(" "), dtype=np.int64)
    numbers[list(ALPHABET.encode())] = np.arange(len(ALPHABET))
    codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    return torch.from_numpy(numbers[np.minimum(codes, 127)])


@cache
def _read(folder: Path) -> tuple[str, str]:
    """The text to train on and the text to test on."""
    usual = folder / "shakespeare" / "input.txt"
    path = next((p for p in (folder, folder / "input.txt") if p.is_file()), usual)
    if not path.is_file():
        download("Shakespeare", folder, "shakespeare/input.txt", lambda: _fetch(path))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FlareError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    cut = int(TRAINING_SHARE * len(text))
    return text[:cut], text[cut:]


def _fetch(path: Path) -> None:
    if not path.is_file():
        with urlopen(HOME, timeout=60) as response:
            text = response.read()
        with replacing(path) as draft:
            draft.write_bytes(text)
