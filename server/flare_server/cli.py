"""The flare-server command."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from flare_common.console.command import importing, new_command, run_command, stop_on_signals
from flare_common.errors import FlareError, printable
from flare_server import flags

if TYPE_CHECKING:
    from flare_server.fleet.register import Fleet

app = new_command("Train one model across a fleet of devices.")

FleetFolder = Annotated[
    Path | None, Option("--fleet", metavar="DIR", help="Default: the run's, or this account's.")
]

BrokerLogin = Annotated[
    Path | None, Option(metavar="FILE", help="Holds the broker's USER:PASSWORD, or its token.")
]
BrokerCa = Annotated[
    Path | None, Option(metavar="FILE", help="Signed the broker's certificate. Default: any CA.")
]
Insecure = Annotated[bool, Option("--insecure", help="No TLS and no invites.")]
LISTEN = "Default: port 9092, on loopback only if --insecure."


@app.command("run")
def run_server(
    context: typer.Context,
    task: flags.TaskName,
    folder: flags.RunFolder,
    fleet: FleetFolder = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help=f"{LISTEN} With --broker it can be off."),
    ] = None,
    broker: Annotated[
        str | None, Option(metavar="URL", help="Take gateways on this NATS server too.")
    ] = None,
    broker_login: BrokerLogin = None,
    broker_ca: BrokerCa = None,
    data: flags.Data = None,
    label: Annotated[str | None, Option(help="Take only the devices with this label.")] = None,
    min_devices: Annotated[int | None, Option(help="The first round waits for these.")] = None,
    plan: flags.Plan = None,
    every: flags.Every = None,
    insecure: Insecure = False,
    certificate: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="CERT KEY", help="Serve the fleet with your own certificate from now on."),
    ] = None,
    rounds: flags.Rounds = None,
    algorithm: flags.Algorithm = None,
    uplink: flags.Uplink = None,
    downlink: flags.Downlink = None,
    epsilon: flags.Epsilon = None,
    delta: flags.Delta = None,
    seed: flags.Seed = None,
    init: flags.Init = None,
    config: flags.Config = None,
    assignments: flags.Assignments = None,
    threads: flags.Threads = None,
    status: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="The status page, or off. Default: 127.0.0.1:9192."),
    ] = None,
    status_names: Annotated[
        list[str] | None,
        Option("--status-name", metavar="NAME", help="A host name of that page. Repeatable."),
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")] = False,
) -> None:
    """Begin a run, or resume the one in its folder."""
    from flare_server.gateway.broker.address import read_broker

    if insecure and certificate:
        raise FlareError("--insecure turns TLS off, so it cannot go with --certificate.")
    off = (listen or "").strip().lower() == "off"
    if not broker and (off or broker_login or broker_ca):
        raise FlareError("--listen off, --broker-login and --broker-ca need --broker too.")
    nats = read_broker(broker, broker_login, broker_ca) if broker else None
    stop = stop_on_signals()
    loaded, settings = flags.task_and_settings(context.params)
    with importing():
        from flare_server.gateway.process import dedicate_process
        from flare_server.serving import ServerOptions, assembled

    dedicate_process()
    listen = None if off else listen or flags.default_address(insecure)
    shown = status, status_names or (), tensorboard
    options = ServerOptions(data, listen, fleet, insecure, certificate, *shown, broker=nats)
    with assembled(folder, loaded, settings, options, stop) as server:
        server.run_out()


@app.command()
def gateway(
    broker: Annotated[str, Option(metavar="URL", help="The run's, such as nats://HOST:4222.")],
    fleet: Annotated[
        Path | None,
        Option(metavar="DIR", help="A folder from certify, or the fleet. Default: this account's."),
    ] = None,
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help=LISTEN)] = None,
    broker_login: BrokerLogin = None,
    broker_ca: BrokerCa = None,
    insecure: Insecure = False,
) -> None:
    """Hold devices' connections for a run in another process, until stopped."""
    from flare_server.gateway.broker.address import read_broker

    nats, stop = read_broker(broker, broker_login, broker_ca), stop_on_signals()
    with importing():
        import asyncio

        from flare_server.fleet.gateway_key import gateway_credentials
        from flare_server.gateway.broker.serving import serve_devices
        from flare_server.gateway.process import dedicate_process

    credentials = None if insecure else gateway_credentials(fleet)
    dedicate_process()
    asyncio.run(serve_devices(nats, listen or flags.default_address(insecure), credentials, stop))


@app.command()
def certify(
    folder: Annotated[Path, Argument(metavar="DIR", help="To be the gateway's --fleet.")],
    fleet: FleetFolder = None,
    certificate: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="CERT KEY", help="Your own certificate, in place of a new one."),
    ] = None,
) -> None:
    """Make a TLS key that devices trust, for a gateway on another machine."""
    from flare_server.fleet.certificates import new_certificate, read_certificate
    from flare_server.fleet.gateway_key import write_gateway_key

    pair = read_certificate(*certificate) if certificate else new_certificate()
    write_gateway_key(folder, _existing(fleet).certify(*pair))
    print(f"Wrote a gateway's key to {folder}. Keep it secret: it cannot be withdrawn.")


@app.command("status")
def show_status(
    folder: flags.RunFolder,
    as_json: Annotated[bool, Option("--json", help="Print all of it as JSON.")] = False,
    all_devices: Annotated[bool, Option("--all", help="List every device.")] = False,
) -> None:
    """Say how a run is going, or how it went."""
    with importing():
        from flare_server.status.reading import RunReader
        from flare_server.status.text import as_text

    status = RunReader(folder, all_devices=all_devices).read()
    print(json.dumps(status) if as_json else as_text(status, all_devices=all_devices))


@app.command()
def invite(
    fleet: FleetFolder = None,
    devices: Annotated[int, Option(min=0, help="How many may use it; 0 for any number.")] = 1,
    expires: Annotated[
        str | None, Option(metavar="DURATION", help="Such as 2d. Default: never.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option("--label", help="A label for its devices. Repeatable.")
    ] = None,
) -> None:
    """Print an invite, which lets devices into the fleet."""
    from flare_common.console.units import parse_duration
    from flare_server.fleet.register import Fleet

    try:
        seconds = None if expires is None else parse_duration(expires)
    except ValueError as error:
        raise FlareError(f"--expires cannot be {expires!r}: {error}.") from error
    print(Fleet(fleet).invite(devices or None, seconds, labels or ()))


@app.command()
def revoke(
    device: Annotated[str, Argument(help="A device's name or identity, or an invite's text.")],
    fleet: FleetFolder = None,
) -> None:
    """Shut a device out of the fleet, even while it is connected."""
    revoked = _existing(fleet).revoke(device)
    print(f"Revoked {printable(revoked.name)}." if revoked else "Withdrew the invite.")


@app.command("devices")
def list_devices(
    fleet: FleetFolder = None,
    as_json: Annotated[bool, Option("--json", help="Print them as JSON.")] = False,
) -> None:
    """List the fleet, with each device's labels, versions and last contact."""
    from flare_server.fleet.listing import as_text

    members = _existing(fleet).devices()
    print(json.dumps([*map(asdict, members)]) if as_json else as_text(members, time.time()))


@app.command("label")
def label_device(
    device: Annotated[str, Argument(help="A device's name or identity.")],
    labels: Annotated[list[str] | None, Argument(help="With none, it loses them all.")] = None,
    fleet: FleetFolder = None,
) -> None:
    """Give an enrolled device these labels, in place of those it has."""
    member = _existing(fleet).relabel(device, labels or ())
    print(f"The labels of {printable(member.name)}: {', '.join(member.labels) or 'none'}.")


@app.command()
def keygen(file: Annotated[Path, Argument(help="For the private key.")]) -> None:
    """Make a key that signs tasks. Devices get FILE.pub, and the server needs neither."""
    from flare_common.packs.keys import fingerprint, read_public_key, write_new_key

    public = write_new_key(file)
    print(
        f"Wrote the key {fingerprint(read_public_key(public))}. Keep {file} secret and backed up, "
        f"and start devices with --trust {public}."
    )


@app.command()
def pack(
    task: Annotated[Path, Argument(help="A task file.")],
    key: Annotated[Path, Option(metavar="FILE", help="The private key from keygen.")],
    output: Annotated[Path, Option(metavar="TASK.flare", help="The pack to write.")],
    include: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A file or folder beside it that it reads. Repeatable."),
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="PACKAGE", help="One it needs, such as 'peft>=0.17'. Repeatable."),
    ] = None,
    serial: Annotated[
        int | None, Option(help="Must rise from pack to pack. Default: milliseconds since 1970.")
    ] = None,
) -> None:
    """Sign a task and the files that it imports, for devices that trust the key."""
    from flare_common.packs.packing import describe, pack_task

    serial = time.time_ns() // 1_000_000 if serial is None else serial
    print(describe(pack_task(task, key, output, serial, include or (), require or ()), output))


@app.command()
def export(
    folder: flags.RunFolder,
    output: Annotated[Path, Argument(metavar="FILE", help="What to write: a folder for adapter.")],
    round: Annotated[str, Option(help="best, latest, or a kept round's number.")] = "latest",
    format: Annotated[str, Option(help="safetensors, adapter (for peft) or onnx.")] = "safetensors",
    task: Annotated[
        str | None, Option(help="For adapter and onnx. Default: the one that the run was given.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="For onnx, a few examples. Default: the run's.")
    ] = None,
) -> None:
    """Write one of a run's kept models, for use without flare-fl."""
    from flare_server.exporting.export import export

    chosen = export(folder, output, round, format, task, data)
    print(f"Wrote the model of {chosen} to {output}, in {format.strip().lower()} format.")


def _existing(folder: Path | None) -> "Fleet":
    from flare_server.fleet.register import Fleet, usual_folder

    if (fleet := Fleet.existing(folder)) is None:
        raise FlareError(f"There is no fleet in {folder or usual_folder()}. Check --fleet.")
    return fleet


def main() -> None:
    run_command(app)
