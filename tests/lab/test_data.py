"""Data as devices really hold it, and the metrics that come of it."""

import itertools
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

from flare_client.training import data as fresh_data
from flare_common import Site
from flare_common.errors import FlareError
from rigs import tiny_task
from rigs.tiny_task import FEATURES, points
from tests.lab.small_runs import rehearse, task_with


def one_weight(site):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def pushed_by_the_data(model, batch):
    """One step of SGD at rate 1 adds the batch's mean to the weight."""
    return -(model.weight * batch.mean()).sum()


def test_ragged_batches_in_dicts_and_a_model_that_returns_a_dict(tmp_path):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.GRU(1, 8), nn.Linear(8, 1)

        def forward(self, readings):
            return {"mean": self.head(self.layer(readings)[1][0]).squeeze(1)}

    def data(site):
        return [torch.randn(1) + 0.1 * torch.randn(1 + i % 5, 1) for i in range(64)]

    def collate(examples):
        means = torch.stack([example.mean() for example in examples])
        return {"readings": pack_sequence(examples, enforce_sorted=False), "means": means}

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch["readings"])["mean"], batch["means"])

    parts = {"train_data": data, "test_data": data, "collate": collate, "loss": loss}
    outcome = rehearse(task_with(model=lambda site: Summing(), **parts), tmp_path)
    assert list(outcome.metrics) == ["loss"]
    assert outcome.metrics["loss"] < 0.1 * outcome.records[0]["train_loss"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_numpy_examples_with_narrow_labels(dtype, tmp_path):
    def data(site):
        inputs, labels = points(100, site.index).tensors
        return list(zip(inputs.numpy(), labels.numpy().astype(dtype), strict=True))

    outcome = rehearse(task_with(train_data=data, test_data=data), tmp_path)
    assert outcome.metrics["accuracy"] > 0.9


def test_soft_labels_train_with_the_default_loss(tmp_path):
    def data(site):
        inputs, labels = points(100, site.index).tensors
        return TensorDataset(inputs, 0.7 * nn.functional.one_hot(labels) + 0.1)

    assert rehearse(task_with(train_data=data), tmp_path).metrics["accuracy"] > 0.9


def test_a_regression_whose_targets_are_far_from_zero(tmp_path):
    def data(site):
        inputs = torch.randn(100, 3)
        return TensorDataset(inputs, 20 + 5 * inputs[:, :1])

    task = task_with(
        model=lambda site: nn.Linear(3, 1),
        train_data=data,
        test_data=data,
        loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
    )
    assert rehearse(task, tmp_path, rounds=60).metrics["loss"] < 0.1


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_regression_without_its_loss_is_refused(shape, tmp_path):
    task = task_with(
        model=lambda site: nn.Linear(FEATURES, max(shape, default=1)),
        train_data=lambda site: TensorDataset(torch.randn(9, FEATURES), torch.rand(9, *shape)),
    )
    with pytest.raises(FlareError, match=r"needs loss\(model, batch\)"):
        rehearse(task, tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(points(9, 0)),
        lambda: points(9, 0).tensors,
        lambda: dict(zip("xy", points(9, 0).tensors, strict=True)),
        lambda: iter(points(9, 0)),
        lambda: None,
    ],
)
def test_what_is_not_a_data_set_is_refused(data, tmp_path):
    with pytest.raises(FlareError, match="Return a Dataset"):
        rehearse(task_with(train_data=lambda site: data()), tmp_path)


@pytest.mark.parametrize("function", ["train_data", "test_data"])
def test_a_forgotten_data_flag_is_named(function, tmp_path):
    with pytest.raises(FlareError, match="--data"):
        rehearse(task_with(**{function: lambda site: torch.load(site.data / "x.pt")}), tmp_path)


def test_devices_with_no_example_one_example_or_one_over_a_batch(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    task = task_with(
        model=lambda site: nn.Sequential(nn.Linear(20, 9), nn.BatchNorm1d(9), nn.Linear(9, 3)),
        train_data=lambda site: points([0, 1, 5, 33, 65][site.index], site.index),
        test_data=lambda site: points(97, seed=9),
    )
    outcome = rehearse(task, tmp_path, devices=5)
    assert {record["devices"] for record in outcome.records} == {4}
    assert outcome.metrics["accuracy"] > 0.85
    assert caplog.text.count("device-0 sits out: it has no examples yet") == 1
    assert not any(device.errors for device in outcome.devices().values())


def test_a_fleet_with_no_data_says_so(tmp_path):
    with pytest.raises(FlareError, match="no examples"):
        rehearse(task_with(train_data=lambda site: []), tmp_path)


def test_empty_test_data_is_named(tmp_path, caplog):
    assert rehearse(task_with(test_data=lambda site: []), tmp_path, rounds=1).metrics == {}
    assert "test_data() holds no examples" in caplog.text


@pytest.mark.parametrize(("examples", "share"), [(5, 0.5 / 2.5), (15, 1.5 / 3.5), (10**6, 2 / 4)])
def test_a_device_weighs_by_its_examples_up_to_twice_the_median(examples, share, tmp_path):
    task = task_with(
        model=one_weight,
        loss=pushed_by_the_data,
        train_data=lambda site: torch.ones(examples) if site.index == 0 else torch.zeros(10),
        test_data=None,
    )
    outcome = rehearse(task, tmp_path, devices=3, algorithm="fedavg", rounds=1, steps=1, lr=1)
    assert outcome.model().weight.item() == pytest.approx(share)


def test_new_data_is_picked_up_and_a_random_split_stays_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(fresh_data, "LATEST_RELOAD", 0)
    splits = []

    def growing(site):
        splits.append(tuple(random_split(range(100), [0.5, 0.5])[0]))
        return points(10 * len(splits), seed=1)

    outcome = rehearse(task_with(train_data=growing), tmp_path, devices=1, rounds=4)
    assert outcome.devices()["device-0"].examples == 10 * len(splits) >= 40
    assert len(set(splits)) == 1


def test_metrics_pool_exactly_over_batches_and_devices(tmp_path):
    held = [torch.arange(70.0), torch.arange(100.0, 103.0), torch.zeros(0)]

    def metrics(model, batch):
        large = batch[batch > 60]
        return {"mean": batch.mean(), "large": (large.sum(), len(large)), "never": (0, 0)}

    parts = {"model": one_weight, "loss": pushed_by_the_data, "metrics": metrics}
    parts |= {"train_data": lambda site: torch.ones(4), "validation_data": lambda s: held[s.index]}
    everything = torch.cat(held)
    pooled = {"mean": everything.mean().item(), "large": everything[everything > 60].mean().item()}
    alone = rehearse(task_with(**parts, test_data=None), tmp_path / "a", devices=3, rounds=1)
    assert alone.metrics == pytest.approx(pooled)
    both = rehearse(task_with(**parts, test_data=lambda s: held[0]), tmp_path / "b", 3, rounds=1)
    prefixed = {f"validation_{name}": value for name, value in pooled.items()}
    assert both.metrics == pytest.approx({"mean": 34.5, "large": 65} | prefixed)


def test_devices_validate_the_model_that_the_server_tests(tmp_path):
    task = task_with(
        model=lambda site: nn.Sequential(nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 3)),
        validation_data=tiny_task.test_data,
    )
    records = rehearse(task, tmp_path, rounds=7, eval_every=3).records
    evaluated = {record["round"]: record["metrics"] for record in records if "metrics" in record}
    assert list(evaluated) == [3, 6, 7]
    for metrics in evaluated.values():
        assert metrics["validation_loss"] == pytest.approx(metrics["loss"])
        assert metrics["validation_accuracy"] == pytest.approx(metrics["accuracy"])


def test_evaluating_does_not_change_what_is_learnt(tmp_path):
    task = task_with(
        model=lambda site: nn.Sequential(nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 3)),
        validation_data=tiny_task.test_data,
    )
    often, once = (rehearse(task, tmp_path / str(n), rounds=6, eval_every=n) for n in (1, 6))
    torch.testing.assert_close(
        often.model().state_dict(), once.model().state_dict(), rtol=0, atol=0
    )


def test_accuracy_leaves_out_ignored_labels_of_a_sequence(tmp_path):
    def data(site):
        inputs, labels = points(120, site.index).tensors
        labels[::4] = -100
        return TensorDataset(inputs.view(40, 3, FEATURES).mT, labels.view(40, 3))

    task = task_with(model=lambda site: nn.Conv1d(FEATURES, 3, 1), train_data=data, test_data=data)
    assert rehearse(task, tmp_path).metrics["accuracy"] > 0.9


@pytest.mark.parametrize(("lr", "rates"), [(None, [0.5, 0.05]), (2.0, [2.0, 0.2])])
def test_lr_scales_every_group_of_the_optimiser(lr, rates, tmp_path):
    task = task_with(
        model=lambda site: nn.ParameterList([torch.zeros(1), torch.zeros(1)]),
        loss=lambda model, batch: -(model[0] + model[1]).sum(),
        optimizer=lambda model, site: torch.optim.SGD(
            [{"params": [model[0]]}, {"params": [model[1]], "lr": 0.05}], lr=0.5
        ),
    )
    outcome = rehearse(task, tmp_path, algorithm="fedavg", rounds=1, steps=1, lr=lr)
    assert [weight.item() for weight in outcome.model()] == pytest.approx(rates)


def test_each_function_learns_its_site(tmp_path):
    seen = []

    def data(site):
        seen.append((site.name, site.index, site.count, site.options, site.state.is_dir()))
        return tiny_task.train_data(Site())

    rehearse(task_with(train_data=data, test_data=data), tmp_path, rounds=1, task={"width": 4})
    places = [("device-0", 0, 2), ("device-1", 1, 2), ("server", 0, 1)]
    assert sorted(seen) == [(*place, {"width": 4}, True) for place in places]


def test_a_data_set_that_fetches_whole_batches_is_asked_for_them(tmp_path):
    class Table(Dataset):
        rows = points(100, seed=1)

        def __len__(self):
            return 100

        def __getitems__(self, indices):
            return [self.rows[index] for index in indices]

    class Flipped(Subset):
        def __getitem__(self, index):
            return self.dataset[index][0], 2 - self.dataset[index][1]

        __getitems__ = None

    flipped = Flipped(Table.rows, range(100))
    task = task_with(train_data=lambda site: Table(), test_data=lambda site: flipped)
    outcome = rehearse(task, tmp_path)
    unchanged = (Table.rows.tensors[1] == 1).float().mean().item()
    assert outcome.metrics["accuracy"] == pytest.approx(unchanged, abs=0.05)


def test_a_stream_with_no_length_is_refused(tmp_path):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    with pytest.raises(FlareError, match="Add __len__"):
        rehearse(task_with(train_data=lambda site: Endless()), tmp_path)


def test_devices_with_a_folder_each_do_not_draw_alike(tmp_path):
    draws = []

    def loss(model, batch):
        draws.append(torch.rand(()).item())
        return model(batch[0]).sum()

    task = task_with(loss=loss, test_data=None)
    rehearse(task, tmp_path / "run", [tmp_path / "north", tmp_path / "south"], rounds=1, steps=1)
    north, south = draws[-2:]
    assert north != south
