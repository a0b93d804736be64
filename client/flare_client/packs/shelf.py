"""The packs in a device's state folder: the last that it ran, and one on its way."""

import hashlib
import json
import shutil
from collections.abc import Collection
from pathlib import Path

from flare_common.errors import FlareError, TransientError
from flare_common.packs.archive import Pack, check_signer, check_size, read_pack
from flare_common.packs.needs import check_needs
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.storage.files import make_folder, replacing, sweep

FORMAT = 1


class Shelf:
    """Any of its files may be cut short by a kill, so a pack is checked at every use."""

    def __init__(self, state: Path, trusted: Collection[bytes]) -> None:
        self.folder = state / "packs"
        self._trusted = trusted
        self._newest = self.folder / "newest.json"
        self._mismatched = b""
        make_folder(self.folder, 0o700)
        sweep(self.folder)

    def missing_from(self, offer: wire.Offer) -> int | None:
        """Where the download goes on, or None if the pack is here.

        An offer is unsigned, so it can get a pack refused without a download, but never accepted.
        """
        check_size(offer.size)
        check_signer(offer.key, self._trusted)
        self._check_order(offer)
        held = self._read(offer)
        if len(held) < offer.size:
            return len(held)
        if hashlib.sha256(held).digest() == offer.sha256:
            return None
        self._path(offer).unlink(missing_ok=True)
        if self._mismatched == offer.sha256:  # Once may be a power cut.
            self._mismatched = b""
            raise FlareError("The server sends another pack than it names. Restart the run.")
        self._mismatched = offer.sha256
        return 0

    def add(self, offer: wire.Offer, part: wire.PackPart) -> None:
        """Append what `missing_from` has asked for."""
        if part.offset != self.missing_from(offer):
            return
        if not 0 < len(part.data) <= offer.size - part.offset:
            raise FlareError("The server sends a pack of another size than it names.")
        try:
            if not part.offset:
                self._clear(offer)
            with self._path(offer).open("ab") as file:
                file.write(part.data)
        except OSError as error:
            raise TransientError(f"Cannot write in {self.folder}: {error}.") from error

    def take(self, offer: wire.Offer) -> tuple[Pack, Path]:
        """Check a whole pack and unpack it. No older one is taken from then on."""
        pack = read_pack(self._read(offer), self._trusted)
        signed = pack.offer
        self._check_order(signed)
        check_needs(pack.manifest)
        if self._last_run()[1] != signed.sha256:
            record = {"format": FORMAT, "serial": signed.serial, "sha256": signed.sha256.hex()}
            with replacing(self._newest) as draft:
                draft.write_text(json.dumps(record))
        self._clear(offer)
        shutil.rmtree(unpacked := self.folder / "unpacked", ignore_errors=True)
        return pack, pack.unpack(unpacked)

    def _check_order(self, offer: wire.Offer) -> None:
        serial, digest = self._last_run()
        if offer.serial <= serial and offer.sha256 != digest:
            raise FlareError(
                f"The pack #{offer.serial} is no newer than #{serial}, which this device has run. "
                "To go back to its task, pack that again."
            )

    def _last_run(self) -> tuple[int, bytes]:
        try:
            record = json.loads(self._newest.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(f"it has format {record['format']}, not {FORMAT}")
            return int(record["serial"]), bytes.fromhex(record["sha256"])
        except FileNotFoundError:
            return -1, b""
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FlareError(
                f"Cannot read {self._newest} ({error}). Delete it to accept a pack of any age."
            ) from error

    def _clear(self, offer: wire.Offer) -> None:
        kept = {self._path(offer), self._path(wire.Offer(sha256=self._last_run()[1]))}
        for path in {*self.folder.glob("*.flare")} - kept:
            path.unlink()

    def _read(self, offer: wire.Offer) -> bytes:
        path = self._path(offer)
        return path.read_bytes() if path.exists() else b""

    def _path(self, offer: wire.Offer) -> Path:
        return self.folder / f"{offer.sha256[:16].hex()}-task.flare"
