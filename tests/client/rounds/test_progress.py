import logging

from flare_client.rounds.progress import DownloadProgress, RoundProgress
from flare_common.console.units import format_size
from flare_common.model.layout import BLOCK_BYTES
from flare_common.protocol.wire import round_pb2 as wire


def test_each_download_is_announced_and_summed_up(caplog):
    caplog.set_level(logging.INFO)
    show = DownloadProgress()
    for left in [3, 2, 1, 0] * 2:
        show(wire.Request(blocks=[{"data": bytes(BLOCK_BYTES)}], blocks_left=left))
        show(wire.Request(deltas=[b"x"]))
    one, all = format_size(BLOCK_BYTES), format_size(4 * BLOCK_BYTES)
    lines = [f"Downloading the model: 25%, {one} of at most {all}", f"Downloaded the model: {all}"]
    assert caplog.messages == lines * 2


def test_a_rounded_block_counts_with_its_codes(caplog):
    caplog.set_level(logging.INFO)
    request = wire.Request(blocks=[{"data": bytes(8), "codes": bytes(100)}], finish={})
    DownloadProgress()(request)
    RoundProgress()(request, wire.Reply(done={}))
    assert caplog.messages == [
        "Downloaded the model: 108 B",
        "Finished with round 0: payload so far 0 B up, 108 B down",
    ]
