from dataclasses import replace

import pytest
from torch import nn
from torch.utils.data import TensorDataset

from flare_common.task import load_task
from flare_server.status.reading import RunReader
from rigs import tiny_task
from rigs.deployment import TINY_TASK
from rigs.faults import with_fault
from rigs.rig import Rig


def normalised(gain=1.0, one_label=False):
    def scaled(data, label=None):
        points, labels = data.tensors
        kept = slice(None) if label is None else labels == label
        return TensorDataset(gain * (points[kept] + 2), labels[kept])

    return replace(
        load_task(str(TINY_TASK)),
        model=lambda site: nn.Sequential(nn.BatchNorm1d(20), tiny_task.model(site)),
        train_data=lambda s: scaled(tiny_task.train_data(s), s.index % 3 if one_label else None),
        test_data=lambda site: scaled(tiny_task.test_data(site)),
    )


def trained(folder, task):
    with Rig(folder, 4, task) as rig:
        rig.serve(rounds=6, eval_every=3).until()
        status = RunReader(rig.run.folder).read()
        named = {d["name"]: d["suspicion"] for d in status["devices"] if d["suspicion"]}
        return status["metrics"]["accuracy"], rig.run.model.buffers["0.running_mean"], named


@pytest.mark.parametrize(("fault", "gain"), [("times 10", 1), ("times 10", 0.03), ("over 255", 1)])
def test_a_wrongly_scaled_devices_whole_report_is_left_out_and_it_is_named(tmp_path, fault, gain):
    accuracy, means, named = trained(tmp_path, with_fault(normalised(gain), fault, [1]))
    true_means = gain * (tiny_task.points(5000, 0).tensors[0].mean(0) + 2)
    assert (means - true_means).abs().max() < 0.25 * gain
    assert accuracy > 0.95 and named == {"device-1": "buffers"}


def test_devices_with_different_labels_are_all_pooled(tmp_path):
    assert trained(tmp_path, normalised(one_label=True))[2] == {}
