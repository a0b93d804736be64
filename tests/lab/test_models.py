"""Models as engineers write them, trained by the simulator."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchvision.models.resnet import BasicBlock

from flare_common import Site
from flare_common.errors import FlareError
from flare_common.storage.tensor_file import TensorFile
from rigs import tiny_task
from rigs.tiny_task import FEATURES, points
from tests.lab.small_runs import rehearse, task_with


class Net(nn.Module):
    """A module with these attributes, whose forward pass is `compute(self, inputs)`."""

    def __init__(self, compute, **attributes):
        super().__init__()
        self.compute = compute
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, inputs):
        return self.compute(self, inputs)


def head(width=FEATURES):
    return nn.Linear(width, 3)


def with_buffer(model, tensor, persistent=True):
    model.register_buffer("held", tensor, persistent=persistent)
    return model


def residual_network(site=None):
    return nn.Sequential(
        nn.Unflatten(1, (5, 2, 2)),
        nn.Conv2d(5, 8, 1),
        nn.BatchNorm2d(8),
        BasicBlock(8, 8),
        nn.Flatten(),
        head(32),
    )


def recurrent(layer):
    return Net(
        lambda net, x: net.head(net.layer(x.view(-1, 2, 10))[0].flatten(1)),
        layer=layer(10, 8, batch_first=True, bidirectional=True),
        head=head(32),
    )


def tied(site=None):
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), head())
    model[2].weight = model[0].weight
    return model


def with_extra_state():
    class Labelled(nn.Linear):
        def get_extra_state(self):
            return torch.tensor([7])

        def set_extra_state(self, state):
            assert state.item() == 7

    return Labelled(FEATURES, 3)


MODELS = {
    "residual": residual_network,
    "channels last": lambda: residual_network().to(memory_format=torch.channels_last),
    "tied": tied,
    "one layer used twice": lambda: nn.Sequential(
        twice := nn.Linear(20, 20), nn.Tanh(), twice, head()
    ),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 10)),
        nn.TransformerEncoderLayer(10, 2, 16, batch_first=True),
        nn.Flatten(),
        head(),
    ),
    "unused and sometimes used": lambda: Net(
        lambda net, x: net.head(x) + (net.rare(x) if net.training and x[0, 0] > 1 else 0),
        head=head(),
        rare=head(),
        never=head(),
    ),
    "scalar, empty and transposed": lambda: Net(
        lambda net, x: net.scale * x @ net.transposed + net.empty.sum(),
        scale=nn.Parameter(torch.tensor(1.0)),
        empty=nn.Parameter(torch.zeros(0, 4)),
        transposed=nn.Parameter(0.1 * torch.randn(3, FEATURES).T),
    ),
    "all zeros at first": lambda: Net(
        lambda net, x: x @ net.weight, weight=nn.Parameter(torch.zeros(FEATURES, 3))
    ),
    "weight norm": lambda: parametrizations.weight_norm(head()),
    "spectral norm": lambda: parametrizations.spectral_norm(head()),
    "checkpointed": lambda: Net(
        lambda net, x: checkpoint(net.body, x, use_reentrant=False), body=residual_network()
    ),
    "batch norm with no momentum": lambda: nn.Sequential(nn.BatchNorm1d(20, momentum=None), head()),
    "a mask that holds infinity": lambda: with_buffer(
        head(), torch.full((3, 3), -torch.inf).triu()
    ),
    "a buffer that holds NaN": lambda: with_buffer(head(), torch.tensor([torch.nan, 1])),
    "a buffer of booleans": lambda: with_buffer(head(), torch.tensor([True, False])),
    "a sparse buffer, not persistent": lambda: with_buffer(head(), torch.eye(3).to_sparse(), False),
    "extra state": with_extra_state,
}


def assert_trains_and_exports(name, folder, tolerance=None, **settings):
    task = task_with(model=lambda site: MODELS[name]())
    outcome = rehearse(task, folder, rounds=12, **settings)
    assert (accuracy := outcome.metrics["accuracy"]) > 0.85
    assert outcome.exported_accuracy() == pytest.approx(accuracy, abs=tolerance)
    assert not any(device.errors for device in outcome.devices().values())


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_and_its_export_scores_what_the_run_reported(name, tmp_path):
    assert_trains_and_exports(name, tmp_path)


def test_batch_norm_statistics_fit_the_data_and_their_bytes_are_counted(tmp_path):
    def shifted(site):
        inputs, labels = points(256, seed=site.index).tensors
        return TensorDataset(inputs * 5 + 100, labels)

    task = task_with(
        model=lambda site: nn.Sequential(nn.BatchNorm1d(FEATURES), head()),
        train_data=shifted,
        test_data=shifted,
    )
    outcome = rehearse(task, tmp_path, uplink="32B")
    norm, inputs = outcome.model()[0], shifted(Site()).tensors[0]
    assert torch.allclose(norm.running_mean, inputs.mean(0), atol=1.5)
    assert torch.allclose(norm.running_var, inputs.var(0), rtol=0.3)
    assert norm.num_batches_tracked.dtype == torch.int64
    *plain, evaluated = (record["up_bytes"] for record in outcome.records)
    assert max(plain) <= 2 * 32
    assert 0 < evaluated - 2 * sum(buffer.nbytes for buffer in norm.buffers()) <= 2 * 32


def test_a_moving_average_that_training_reads_goes_on_from_round_to_round(tmp_path):
    def centred(net, inputs):
        if net.training:
            net.held = net.held.lerp(inputs.mean(0), 0.05)
        return net.head(inputs - net.held)

    def shifted(site):
        inputs, labels = points(100, seed=site.index).tensors
        return TensorDataset(inputs + 5, labels)

    task = task_with(
        model=lambda site: with_buffer(Net(centred, head=head()), torch.zeros(FEATURES)),
        train_data=shifted,
        test_data=shifted,
    )
    outcome = rehearse(task, tmp_path, rounds=30)
    assert torch.allclose(outcome.model().held, shifted(Site()).tensors[0].mean(0), atol=0.5)
    assert outcome.metrics["accuracy"] > 0.9


def test_a_tied_weight_is_counted_and_updated_once(tmp_path):
    data = points(32, seed=1)
    task = task_with(model=tied, train_data=lambda site: data)
    outcome = rehearse(task, tmp_path, devices=1, algorithm="fedavg", rounds=1, steps=1)
    expected = outcome.first_model()
    task.loss(expected, data.tensors).backward()
    task.optimizer(expected, Site()).step()
    assert outcome.facts().trained_weights == 400 + 20 + 20 + 63
    torch.testing.assert_close(outcome.model().state_dict(), expected.state_dict())


def pretrained_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        backbone = nn.Sequential(nn.Linear(FEATURES, 400), nn.BatchNorm1d(400), nn.Dropout(0.5))
        backbone(torch.randn(64, FEATURES))
    return backbone


def frozen_backbone(site=None):
    return nn.Sequential(pretrained_backbone().requires_grad_(False).eval(), head(400))


def test_a_frozen_backbone_costs_nothing_and_keeps_its_statistics(tmp_path):
    outcome = rehearse(task_with(model=frozen_backbone), tmp_path, eval_every=5)
    assert outcome.metrics["accuracy"] > 0.9
    kept, pretrained = outcome.model()[0].state_dict(), pretrained_backbone().state_dict()
    torch.testing.assert_close(kept, pretrained, rtol=0, atol=0)
    assert max(record["up_bytes"] for record in outcome.records) <= 2 * 128
    assert max(record["down_bytes"] for record in outcome.records) <= 2 * 256
    state = TensorFile(next(tmp_path.rglob("device-0/run.safetensors")))
    assert len(state.read("residual")) == len(state.read("replica")) == 400 * 3 + 3


def test_adapters_train_inside_a_frozen_model(tmp_path):
    def adapted(site):
        return Net(
            lambda net, x: net.base(x) + net.up(net.down(x)),
            base=head().requires_grad_(False),
            down=nn.Linear(FEATURES, 4, bias=False),
            up=nn.Linear(4, 3, bias=False),
        ).eval()

    outcome = rehearse(task_with(model=adapted), tmp_path)
    assert outcome.metrics["accuracy"] > 0.9
    assert outcome.facts().trained_weights == 80 + 12
    assert outcome.model().base.weight.equal(outcome.first_model().base.weight)


def dropping():
    return nn.Sequential(nn.Linear(20, 20), nn.BatchNorm1d(20), nn.Dropout(0.1), head())


def with_norm_in_eval(model):
    model[1].eval()
    return model


@pytest.mark.parametrize(
    ("model", "norm_trains", "dropout_trains"),
    [
        (lambda: dropping().eval(), True, True),  # As from_pretrained returns it.
        (lambda: nn.Sequential(dropping().eval()), True, True),
        (lambda: with_norm_in_eval(dropping()), False, True),
        (lambda: nn.Sequential(dropping().requires_grad_(False).eval(), head(3)), False, False),
        (lambda: nn.Sequential(dropping().requires_grad_(False), head(3)), True, True),
    ],
)
def test_only_a_deliberate_eval_mode_is_kept(model, norm_trains, dropout_trains, tmp_path):
    modes = set()

    def loss(model, batch):
        if torch.is_grad_enabled():
            layers = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.Dropout)]
            modes.add(tuple(layer.training for layer in layers))
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    task = task_with(model=lambda site: model(), loss=loss, validation_data=tiny_task.test_data)
    rehearse(task, tmp_path, rounds=2, eval_every=1)
    assert modes == {(norm_trains, dropout_trains)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_train(dtype, tmp_path):
    def data(site):
        inputs, labels = points(200, seed=site.index).tensors
        return TensorDataset(inputs.to(dtype), labels)

    task = task_with(
        model=lambda site: dropping().to(dtype),
        train_data=data,
        test_data=data,
        optimizer=lambda model, site: torch.optim.Adam(model.parameters(), lr=0.01),
    )
    outcome = rehearse(task, tmp_path, rounds=12)
    assert outcome.exported_accuracy() == pytest.approx(outcome.metrics["accuracy"])
    assert outcome.metrics["accuracy"] > 0.85
    assert load_file(outcome.export)["0.weight"].dtype == dtype


@pytest.mark.parametrize("algorithm", ["flare", "fedavg"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_too_small_for_the_type_add_up(dtype, algorithm, tmp_path):
    task = task_with(
        model=lambda site: Net(None, weight=nn.Parameter(torch.ones(2, dtype=dtype))),
        loss=lambda model, batch: -model.weight.sum(),
    )
    step = torch.finfo(dtype).eps / 10
    outcome = rehearse(task, tmp_path, algorithm=algorithm, lr=step)
    assert (outcome.model().weight > 1 + 20 * step).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_embeddings_with_sparse_gradients_train(clip, optimizer, dtype, tmp_path):
    words = torch.arange(12).repeat(10)
    data = TensorDataset(words[:, None], words % 3)
    task = task_with(
        model=lambda site: nn.Sequential(nn.Embedding(50, 3, sparse=True), nn.Flatten()).to(dtype),
        train_data=lambda site: data,
        test_data=lambda site: data,
        optimizer=lambda model, site: optimizer(list(model.parameters()), lr=1.0),
    )
    outcome = rehearse(task, tmp_path, clip=clip)
    assert outcome.metrics["accuracy"] == 1
    assert outcome.model()[0].weight[12:].equal(outcome.first_model()[0].weight[12:])


def test_the_default_loss_reads_an_object_with_logits(tmp_path):
    def model(site):
        return Net(lambda net, x: SimpleNamespace(logits=net.head(x)), head=head())

    assert rehearse(task_with(model=model), tmp_path).metrics["accuracy"] > 0.9


def test_an_optimiser_that_needs_a_closure_is_refused(tmp_path):
    task = task_with(optimizer=lambda model, site: torch.optim.LBFGS(model.parameters()))
    with pytest.raises(FlareError, match="closure"):
        rehearse(task, tmp_path)


def sharing_memory():
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.LazyLinear(3), "'weight' has no shape yet"),
        (lambda: head().requires_grad_(False), "no weights to train"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "'weight' is complex"),
        (sharing_memory, "'1.weight' and '0.weight' share memory"),
        (lambda: with_buffer(head(), torch.eye(3).to_sparse()), "'held' is sparse"),
        (lambda: (head(), "tokenizer"), "returned tuple"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(model, message, tmp_path):
    with pytest.raises(FlareError, match=message):
        rehearse(task_with(model=lambda site: model()), tmp_path)


def test_pretrained_weights_that_devices_hold_are_not_downloaded(tmp_path):
    def model(site):
        return nn.Sequential(pretrained_backbone(), head(400))

    assert rehearse(task_with(model=model), tmp_path, rounds=2).records[0]["down_bytes"] == 0


def test_a_device_downloads_only_the_tensor_that_differs(tmp_path):
    def model(site):
        model = frozen_backbone()
        model[0][0].bias.data += site.name != "server"
        return model

    assert rehearse(task_with(model=model), tmp_path).records[0]["down_bytes"] == 2 * 400 * 4


@pytest.mark.parametrize("name", ["first.safetensors", "first.pt"])
def test_init_reaches_the_frozen_parts_of_devices_and_outlasts_a_resume(name, tmp_path):
    first = task_with(model=frozen_backbone).seeded_model(Site(), 1)
    first[0][0].weight.data.neg_()
    first[0][1].running_mean.neg_()
    init = tmp_path / name
    save_model(first, init) if name.endswith("tensors") else torch.save(first.state_dict(), init)
    task = task_with(model=frozen_backbone, validation_data=tiny_task.test_data)
    rehearse(task, tmp_path / "run", init=init, rounds=5)
    init.unlink()
    outcome = rehearse(task, tmp_path / "run", rounds=10)
    assert outcome.metrics["accuracy"] > 0.9
    assert outcome.metrics["validation_loss"] == pytest.approx(outcome.metrics["loss"])
    torch.testing.assert_close(outcome.model()[0].state_dict(), first[0].state_dict())
    changed = 4 * (400 * FEATURES + 400 + 400 * 3 + 3)
    assert outcome.records[0]["down_bytes"] == 2 * changed
    assert max(record["down_bytes"] for record in outcome.records[1:]) < 2 * 1000


@pytest.mark.parametrize("model", [tied, residual_network])
def test_a_run_starts_from_the_export_of_another(model, tmp_path):
    task = task_with(model=model)
    first = rehearse(task, tmp_path / "first")
    second = rehearse(task, tmp_path / "second", init=first.export, rounds=1, lr=1e-9)
    trained = [dict(outcome.model().named_parameters()) for outcome in (first, second)]
    torch.testing.assert_close(*trained)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: save_file(head().state_dict(), path), "does not fit the task's model"),
        (lambda path: path.write_text("weights"), "Cannot read --init"),
        (lambda path: None, "Cannot read --init"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(write, message, tmp_path):
    write(init := tmp_path / "first.safetensors")
    with pytest.raises(FlareError, match=message):
        rehearse(task_with(), tmp_path / "run", init=init)


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_runs_compiled_and_exports_plain_names(whole, tmp_path):
    def backend(graph, inputs):
        return lambda *arguments: calls.append(None) or graph(*arguments)

    def model(site):
        plain = tiny_task.model(site)
        plain[0] = plain[0] if whole else torch.compile(plain[0], backend=backend)
        return torch.compile(plain, backend=backend) if whole else plain

    calls = []
    torch.compiler.reset()
    outcome = rehearse(task_with(model=model), tmp_path / "compiled", rounds=5)
    plain = rehearse(task_with(), tmp_path / "plain", rounds=5)
    assert len(calls) >= 2 * 5 * 4 and outcome.metrics == plain.metrics
    torch.testing.assert_close(load_file(outcome.export), load_file(plain.export), rtol=0, atol=0)


def test_the_model_stays_where_it_is_unless_a_processor_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert task_with().weights_of(head(), Site()).processor.type == "cpu"
    with pytest.raises(FlareError, match="The processor 'cuda:99' cannot be used"):
        rehearse(task_with(), tmp_path, processor="cuda:99")
