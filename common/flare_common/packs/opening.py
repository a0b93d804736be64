"""A pack that its user has named with `--task`, so that it needs no key to be trusted."""

import atexit
import shutil
import tempfile
from pathlib import Path

from flare_common.packs.archive import Pack, read_pack_file
from flare_common.packs.needs import check_needs


def open_pack(path: Path) -> tuple[Pack, Path]:
    """Return it with its task's file, which lasts as long as this process."""
    pack = read_pack_file(path, None)
    check_needs(pack.manifest)
    folder = tempfile.mkdtemp(prefix="flare-pack-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return pack, pack.unpack(Path(folder))
