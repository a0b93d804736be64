"""nats-server on loopback, and gateways on threads."""

import asyncio
import json
import shutil
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from flare_server.gateway.broker.serving import serve_devices
from rigs.deployment import free_port, is_listening, wait_until


class Nats:
    """`config` is added to its configuration file."""

    def __init__(self, folder, config=""):
        self.port, self._monitor = free_port(), free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._config = folder / "nats.conf"
        places = f"listen: 127.0.0.1:{self.port}\nhttp: 127.0.0.1:{self._monitor}"
        self._config.write_text(f"{places}\n{config}\n")

    def start(self):
        program = shutil.which("nats-server") or "/usr/sbin/nats-server"
        self.process = subprocess.Popen([program, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port) and is_listening(self._monitor), 30)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def bytes_carried(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._monitor}/varz") as page:
            return json.load(page)["in_bytes"]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class GatewayThread:
    """What `flare-server gateway` runs."""

    def __init__(self, broker, credentials, *options):
        self.port, self._stop = free_port(), threading.Event()
        job = serve_devices(broker, f"127.0.0.1:{self.port}", credentials, self._stop, *options)
        self.outcome = ThreadPoolExecutor(1).submit(asyncio.run, job)

    def stop(self):
        self._stop.set()
        self.outcome.result(30)

    def __enter__(self):
        wait_until(lambda: is_listening(self.port) or self.outcome.done(), 30)
        return self

    def __exit__(self, *_):
        self.stop()
