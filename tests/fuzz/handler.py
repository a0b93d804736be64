"""A live run in which one device's replies are whatever the input makes of them.

    python -m tests.fuzz.handler -max_total_time=600 -rss_limit_mb=2048     (needs atheris)

The quick, seeded form is in tests/server/test_bad_devices.py.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError


class Handler:
    def __init__(self, folder):
        import torch
        from torch import nn

        from rigs import tiny_task
        from rigs.rig import Rig

        torch.set_num_threads(1)
        self.rig = Rig(folder)
        self.rig.task = replace(
            self.rig.task,
            model=lambda site: nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 3)),
            test_data=None,
            validation_data=lambda site: tiny_task.points(4, 0),
        )
        for node in range(3):
            self.rig.boot(node)
        self.rig.tamper = self._tamper
        self._input = None

    def __enter__(self):
        self.rig.serve(steps=1, batch_size=4, eval_every=3, min_devices=2)
        return self

    def __exit__(self, *_):
        self.rig.__exit__()

    def feed(self, data):
        """Go on until a reply has been changed by `data`. The honest majority must stay well."""
        self._input, self._ready_at = data, None
        self.rig.until(lambda: self._ready_at is not None and self.rig.now > self._ready_at)
        if self._silenced:  # A reply with another ticket is no reply: the device has to redial.
            self.rig.connect(2)
        self.rig.requests.clear()
        assert self.rig.run.model.replica.values.isfinite().all()
        assert self.rig.record_of(0).errors == self.rig.record_of(1).errors == 0

    def _tamper(self, node, reply):
        if node != 2 or self._input is None:
            return reply
        data, self._input = self._input, None
        self._ready_at = self.rig.now + self.rig.seconds[node]
        frame = self._mutate(reply, data)
        try:
            self._silenced = reply.FromString(frame).ticket != reply.ticket
        except DecodeError:
            self._silenced = False
        return frame

    def _mutate(self, reply, data):
        how, data = (data[0] % 8, data[1:]) if data else (0, b"")
        honest = reply.SerializeToString()
        ticket, body = honest[:5], bytearray(honest[5:])
        if how == 0:
            return ticket + data
        if how == 1:
            return honest + data  # Later fields win.
        if how == 2 and reply.HasField("update"):
            reply.update.payload = data
        if how in (3, 4) and body:
            for position, byte in zip(data[:4:2], data[1:4:2], strict=False):
                body[position % len(body)] = byte
            return ticket + bytes(body)
        return reply.SerializeToString()


def main():
    import atheris

    with atheris.instrument_imports(include=["flare_server", "flare_common.protocol.brief"]):
        import flare_server.rounds.coordinator  # noqa: F401
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, Handler(Path(folder)) as handler:
        atheris.Setup(sys.argv, handler.feed)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
