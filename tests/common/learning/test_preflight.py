"""What the check before round 1 finds, and that each remedy it names works."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.ao import quantization
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from flare_common import Site
from flare_common.errors import FlareError
from rigs import tiny_task
from rigs.rig import Rig
from tests.lab.small_runs import Outcome, rehearse, task_with
from tests.lab.test_models import Net, dropping, head, with_buffer

pytestmark = pytest.mark.filterwarnings("ignore:.*(quant|reduce_range)")


def with_teacher(site):
    def follow(net, inputs):
        if net.training:
            net.teacher.weight.data.lerp_(net.student.weight.data, 0.1)
        return net.student(inputs)

    student = head()
    return Net(follow, student=student, teacher=copy.deepcopy(student).requires_grad_(False))


def quantised(site, warmed=False):
    model = nn.Sequential(quantization.QuantStub(), head(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    if warmed:
        model(torch.randn(8, tiny_task.FEATURES))
    return model


class Counting(nn.Linear):
    def __init__(self, pack):
        super().__init__(tiny_task.FEATURES, 3)
        self.pack, self.calls = pack, 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return self.pack([self.calls])


def with_a_scheduler(returned):
    def optimizer(model, site):
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        return returned(sgd, StepLR(sgd, 1))

    return {"optimizer": optimizer}


UNFIT = {
    "'teacher.weight', which is frozen": {"model": with_teacher},
    "resizes or replaces '1.weight_fake_quant.scale'": {"model": quantised},
    "'_extra_state' is a list": {"model": lambda site: Counting(list)},
    "changes '_extra_state'": {"model": lambda site: Counting(torch.tensor)},
    "attaches a scheduler": with_a_scheduler(lambda sgd, steps: sgd),
    r"def scheduler\(optimizer, site\)": with_a_scheduler(lambda sgd, steps: (sgd, steps)),
    "returned a dict, which is no optimiser": {"optimizer": lambda model, site: {}},
    "needs no metric": {"scheduler": lambda sgd, site: ReduceLROnPlateau(sgd)},
    "no such part. Did you mean '2.bias'": {"personal": ["2.bais"]},
}


@pytest.mark.parametrize("test_data", [tiny_task.test_data, None])
@pytest.mark.parametrize("message", UNFIT)
def test_it_is_refused_before_any_round(message, test_data, tmp_path):
    task = task_with(**UNFIT[message], test_data=test_data)
    with pytest.raises(FlareError, match=message):
        rehearse(task, tmp_path)
    assert not Outcome(task, tmp_path).records


@pytest.mark.parametrize(
    "parts",
    [
        {"model": with_teacher, "personal": ["teacher"]},
        {"model": lambda site: quantised(site, warmed=True)},
    ],
)
def test_the_remedy_works(parts, tmp_path):
    assert rehearse(task_with(**parts), tmp_path).metrics["accuracy"] > 0.9


def test_a_device_whose_data_comes_later_is_checked_then(tmp_path):
    examples, failures = [], []
    task = task_with(model=with_teacher, train_data=lambda site: examples, test_data=None)
    with Rig(tmp_path, 1, task) as rig:
        rig.tamper = lambda node, reply: failures.append(reply.failure.text) or reply
        rig.serve().until(lambda: len(failures) > 3)
        assert not any(failures)
        examples += tiny_task.train_data(Site())
        rig.until(lambda: any(failures))
    assert "which is frozen" in failures[-1] and not rig.records()


class Folding(nn.Linear):
    """An adapter that is added into its frozen weight for as long as it is in eval mode."""

    def __init__(self):
        super().__init__(tiny_task.FEATURES, 3)
        self.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros_like(self.weight))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data.add_(self.adapter.data, alpha=-1 if mode else 1)
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + self.training * inputs @ self.adapter.T


def fusing(model, batch):
    if isinstance(model[1], nn.BatchNorm1d):
        model[0], model[1] = nn.utils.fuse_linear_bn_eval(model[0], model[1]), nn.Identity()
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()}


@pytest.mark.parametrize(
    ("parts", "changed"),
    [
        ({"model": lambda site: Folding()}, "weight"),
        ({"model": lambda site: dropping(), "metrics": fusing}, "1"),
    ],
)
def test_evaluation_that_changes_the_model_gets_a_copy(parts, changed, tmp_path, caplog):
    task = task_with(**parts, validation_data=tiny_task.test_data)
    outcome = rehearse(task, tmp_path / "often", eval_every=2, batch_size=300)
    assert f"'{changed}' is not as it was" in caplog.text
    load_model(model := task.model(Site()), outcome.export)
    inputs, labels = tiny_task.test_data(Site()).tensors
    accuracy = (model.eval()(inputs).argmax(1) == labels).double().mean().item()
    assert outcome.metrics["accuracy"] == outcome.metrics["validation_accuracy"] == accuracy > 0.9
    never = replace(task, test_data=None, validation_data=None)
    unscored = rehearse(never, tmp_path / "never", batch_size=300)
    assert all(map(torch.equal, outcome.model().parameters(), unscored.model().parameters()))


def weighted(weights_at, **parts):
    def loss(model, batch):
        if len(batch[0]) == 32 and torch.is_grad_enabled():
            used.add(model.held[0].item())
        return cross_entropy(model(batch[0]), batch[1], model.held)

    def model(site):
        return with_buffer(head(), torch.tensor([weights_at[site.name], 1.0, 1.0]))

    used = set()
    return task_with(model=model, loss=loss, **parts), used


def test_a_buffer_that_differs_by_device_must_be_personal(tmp_path):
    own = {"server": 1, "device-0": 1, "device-1": 3}
    with pytest.raises(FlareError, match=r"personal = \['held'\]"):
        rehearse(weighted(own)[0], tmp_path / "shared")
    task, used = weighted(own, personal=["held"])
    rehearse(task, tmp_path / "personal")
    assert used == {1, 3}


def test_a_buffer_that_differs_by_rounding_or_by_init_is_the_servers(tmp_path):
    task, used = weighted({"server": 2, "device-0": 2.000001, "device-1": 2})
    first = rehearse(task, tmp_path / "first", rounds=1)
    task, used_later = weighted({"server": 1, "device-0": 1, "device-1": 1})
    rehearse(task, tmp_path / "second", rounds=1, init=first.export)
    assert used == used_later == {2}
