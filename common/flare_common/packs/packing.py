"""`flare-server pack`: from a task's file to a signed pack."""

import re
from collections.abc import Iterable
from pathlib import Path

from flare_common.console.config import combine
from flare_common.console.units import format_size
from flare_common.errors import FlareError
from flare_common.packs.archive import Manifest, Pack, write_pack
from flare_common.packs.keys import fingerprint, read_private_key
from flare_common.packs.needs import read_requirement
from flare_common.packs.sources import gather
from flare_common.storage.files import replacing

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----\r?\n")


def pack_task(
    task: Path,
    key: Path,
    output: Path,
    serial: int,
    included: Iterable[Path] = (),
    requires: Iterable[str] = (),
) -> Pack:
    if output.suffix.lower() != ".flare":
        raise FlareError(f"A pack's name ends in .flare, so it cannot be {output}.")
    signer = read_private_key(key)
    files, imports = gather(task, included)
    for name, content in files.items():
        if _PRIVATE_KEY.search(content):
            raise FlareError(f"{name} holds a private key, which every device would get. Move it.")
    wanted = [str(read_requirement(text)) for text in requires]
    fields = {"task": task.resolve().name, "serial": serial, "imports": imports, "requires": wanted}
    pack = write_pack(files, combine(Manifest, fields), signer)
    with replacing(output) as draft:
        draft.write_bytes(pack.data)
    return pack


def describe(pack: Pack, output: Path) -> str:
    manifest, size = pack.manifest, format_size(len(pack.data))
    return (
        f"Wrote {manifest.title} to {output}: {size}, signed by {fingerprint(pack.key)}.\n"
        f"It holds {', '.join(pack.files)}.\n"
        f"It needs {', '.join((*manifest.imports, *manifest.requires)) or 'no package'}."
    )
