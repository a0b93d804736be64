"""A device as a process: its folder and its connection."""

import threading

from flare_client.link.connection import serve
from flare_client.options import Options
from flare_common.console.command import importing
from flare_common.errors import FlareError
from flare_common.storage.files import owning
from flare_common.storage.mounts import require_data


def run_device(options: Options, stop: threading.Event) -> None:
    if options.server is None:
        raise FlareError("Name the server: flare-client --server HOST:9092.")
    if options.export and options.export.is_dir():
        raise FlareError(f"--export {options.export} is a folder. Name the file to write.")
    if options.trust and options.app:
        raise FlareError("A Flower app does not come in a pack. Leave out --trust or --app.")
    require_data(options.data)
    with owning(options.state_folder):
        (_supervise if options.trust else _train)(options, stop)


def _train(options: Options, stop: threading.Event) -> None:
    with importing():
        from flare_client.assembly import assemble_device

    device, responder = assemble_device(options, stop)
    try:
        serve(responder, options, options.state_folder, options.device_name, stop)
    except FlareError:
        device.save()
        raise
    device.close()


def _supervise(options: Options, stop: threading.Event) -> None:
    from flare_client.packs.supervisor import Supervisor

    supervisor, state = Supervisor(options, stop), options.state_folder
    try:
        serve(supervisor, options, state, options.device_name, stop, overhear=supervisor.overhear)
        supervisor.close()
    finally:
        supervisor.dismiss_worker()
