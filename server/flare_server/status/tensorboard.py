"""Rounds as TensorBoard scalars, for those who ask for them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flare_common.errors import FlareError
from flare_server.status.history import named_metrics
from flare_server.storage.metrics_file import Record

FOLDER = "tensorboard"
FLUSH_EVERY = 10
TAGS = {
    "train_loss": "train/loss",
    "epsilon": "privacy/epsilon",
    "devices": "round/devices",
    "seconds": "round/seconds",
    "up_bytes": "payload_bytes/up",
    "down_bytes": "payload_bytes/down",
}


@contextmanager
def tensorboard_log(run: Path) -> Iterator[Callable[[Record], None]]:
    """Yield a function that writes a round's record."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise FlareError("--tensorboard needs: pip install 'flare-fl[tensorboard]'") from error
    writer = None

    def write(record: Record) -> None:
        nonlocal writer
        round = record["round"]
        if writer is None:
            # Rounds that a crash took back are dropped from the earlier files' curves.
            opened = SummaryWriter(str(run / FOLDER), purge_step=round, flush_secs=FLUSH_EVERY)
            writer = stack.enter_context(opened)
        scalars = {tag: record.get(key) for key, tag in TAGS.items()}
        scalars |= {f"evaluation/{k}": v for k, v in named_metrics(record).items()}
        for tag, value in scalars.items():
            if value is not None:
                writer.add_scalar(tag, value, round)

    with ExitStack() as stack:
        yield write
