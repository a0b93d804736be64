"""Telling a device which of its updates have counted."""

from flare_common.protocol.wire import round_pb2 as wire
from flare_server.storage.journal import DeviceRecord
from flare_server.storage.run import Run

RECOVERY_BYTES = 64_000


def fill_train(job: wire.Train, run: Run, device: DeviceRecord, forgot_since: int | None) -> int:
    """Give the verdict, and the counted updates that the device forgot. Returns their bytes."""
    job.counted = device.counted
    if run.algorithm.schedule:
        job.loss_ratio = run.loss_ratio
    if forgot_since is None:
        return 0
    job.recovery.SetInParent()
    if not run.facts["forgotten"] <= forgot_since < device.counted:
        return 0
    updates = run.journal.updates_of(device.id, forgot_since, RECOVERY_BYTES) or {}
    job.recovery.complete = bool(updates)
    job.recovery.updates.update(updates)
    return sum(map(len, updates.values()))
