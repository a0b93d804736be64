"""What the paper's three VGG tasks on CIFAR-10 share: all but their depth."""

from collections.abc import Sequence

from torch import nn, optim
from torch.utils.data import TensorDataset

from flare_common import Site
from flare_tasks import cifar
from flare_tasks.layers import ConvNet, initialised, vgg_blocks
from flare_tasks.options import PaperOptions, read_options
from flare_tasks.splits import LabelledOptions

CHANNELS = (64, 128, 256, 512, 512)

# With the paper's four devices, 25 steps are one pass over a device's images.
settings = {"steps": 25, "batch_size": 500, "tau": 0.05, "tau_decay": 1.01, "pull_steps": 5}


class VggOptions(LabelledOptions, PaperOptions):
    """The split's options and the paper's."""


def network(site: Site, depths: Sequence[int]) -> nn.Module:
    """VGG without BatchNorm, with `depths[i]` convolutions before the i-th pooling."""
    scaled = read_options(VggOptions, site).scaled
    dense = scaled(CHANNELS[-1])
    layers = ConvNet(
        cifar.Standardise(),
        *vgg_blocks([scaled(c)] * depth for c, depth in zip(CHANNELS, depths, strict=True)),
        nn.Flatten(),
        nn.Linear(dense, dense),
        nn.ReLU(),
        nn.Linear(dense, dense),
        nn.ReLU(),
        nn.Linear(dense, len(cifar.CLASSES)),
    )
    return initialised(layers, nn.init.kaiming_normal_)


def optimizer(model: nn.Module, site: Site) -> optim.Optimizer:
    return optim.SGD(model.parameters(), 0.002, read_options(VggOptions, site).momentum)


def train_data(site: Site) -> TensorDataset:
    return cifar.device_share(site, read_options(VggOptions, site))


def test_data(site: Site) -> TensorDataset:
    return cifar.test_set(site, read_options(VggOptions, site))
