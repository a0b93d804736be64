"""What a gateway on another machine holds of the fleet: a TLS key of its own, vouched for."""

import json
from dataclasses import asdict
from pathlib import Path

from flare_common.errors import FlareError
from flare_common.storage.files import make_folder, replacing
from flare_server.fleet.register import Credentials, Fleet, usual_folder

FORMAT = 1
FILE = "gateway.json"


def write_gateway_key(folder: Path, credentials: Credentials) -> None:
    fields = {name: value.hex() for name, value in asdict(credentials).items()}
    try:
        make_folder(folder, 0o700)
    except OSError as error:
        raise FlareError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    with replacing(folder / FILE, 0o600) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **fields}))


def gateway_credentials(folder: Path | None) -> Credentials:
    """From the key in this folder or, on the server's own machine, from the fleet there."""
    path = (folder or usual_folder()).expanduser() / FILE
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise FlareError(f"{path} has format {version}. Upgrade flare-fl to read it.")
        return Credentials(**{name: bytes.fromhex(value) for name, value in fields.items()})
    except FileNotFoundError:
        if fleet := Fleet.existing(folder):
            return fleet.credentials()
        raise FlareError(
            f"{path.parent} holds no key for a gateway. Run 'flare-server certify DIR' on the "
            "server, copy DIR here, and name it with --fleet."
        ) from None
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FlareError(f"{path} is damaged. Make another with 'flare-server certify'.") from None
