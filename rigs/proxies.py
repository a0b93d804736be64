"""Debian's HAProxy and nginx on loopback, set up from the manual's own text."""

import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from rigs.deployment import free_port, is_listening, wait_until

PAGE = (Path(__file__).parents[1] / "docs" / "guides" / "proxies.md").read_text()
TITLES = {
    "haproxy-tcp": "frontend flare_tls",
    "haproxy-http": "frontend flare_grpc",
    "nginx": "server {",
}
NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    {temporary}
    {site}
}}
"""


def from_manual(beginning, folder):
    (text,) = re.findall(rf"```\w+\n({re.escape(beginning)}.*?)```", PAGE, re.DOTALL)
    return text.replace("/etc/flare", str(folder)).replace("fl.example.org", "localhost")


def make_certificate(folder):
    script = from_manual("openssl", folder)
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)
    return folder / "tls.crt", folder / "tls.key"


class Balancer(ExitStack):
    """`idle` replaces the manual's timeouts."""

    def __init__(self, kind, folder, target, idle="1d"):
        super().__init__()
        self.port = free_port()
        self._nginx = kind == "nginx"
        text = from_manual(TITLES[kind], folder).replace(" 1d", f" {idle}")
        text = re.sub(":?443", f"127.0.0.1:{self.port}", text).replace(":9092", f":{target}")
        config = folder / "balancer.conf"
        if self._nginx:
            uses = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
            temporary = " ".join(f"{use}_temp_path {folder}/{use};" for use in uses)
            config.write_text(NGINX.format(folder=folder, temporary=temporary, site=text))
            command = ["nginx", "-e", "stderr", "-c", config]
        else:
            config.write_text(f"global\n    nbthread 1\n    maxconn 100\n{text}")
            command = ["haproxy", "-W", "-db", "-f", config]
        self._process = self.enter_context(subprocess.Popen(command))
        self.callback(self._process.terminate)
        wait_until(lambda: self._process.poll() is not None or is_listening(self.port), 20)
        assert self._process.poll() is None, "the configuration was refused"

    def reload(self):
        self._process.send_signal(signal.SIGHUP if self._nginx else signal.SIGUSR2)
