"""What a change of task costs a device at the socket, both ways, with TLS.

    .venv/bin/python -m benchmarks.pack_bytes

Two devices that hold an invite and a key meet a task, a broken task, and another architecture.
Each figure runs from the start of a server until both devices have joined or refused, and so
includes connecting. Rounds are held back, as the server waits for a third device.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from flare_lab.relay import Relay
from rigs.deployment import wait_until
from rigs.packs import OTHER_MODEL, Field

BROKEN = "def model(site):\n    return nn.Linear(20, 3 if site.name == 'server' else -1)\n"
CHANGES = (
    ("first", "", "Waiting for devices: 2"),
    ("broken", BROKEN, "Device device-{}: The model could not be built"),
    ("second", OTHER_MODEL, "Waiting for devices: 2"),
)


def main():
    with ExitStack() as stack:
        field = stack.enter_context(Field(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        relays = []
        for name, code, sign in CHANGES:
            (field.folder / "server.log").write_text("")
            server = field.serve(name, code, "--min-devices", 3)
            wait_until(field.listening)
            before = [relay.total for relay in relays] or [0, 0]
            for index in range(len(relays), 2):
                relays.append(stack.enter_context(Relay(field.server_port)))
                field.trusting_device(index, 2, address=f"127.0.0.1:{relays[index].port}")
            wait_until(lambda s=sign: all(s.format(i) in field.log("server") for i in (0, 1)))
            spent = [relay.total - earlier for relay, earlier in zip(relays, before, strict=True)]
            size = Path(field.task).stat().st_size
            print(f"{name}: a pack of {size} B; the devices moved {spent} B")
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
