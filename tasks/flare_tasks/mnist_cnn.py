"""A CNN of 582,026 weights on MNIST, with the product's default settings."""

from torch import nn
from torch.utils.data import TensorDataset

from flare_common import Site
from flare_tasks import mnist
from flare_tasks.layers import ConvNet, initialised
from flare_tasks.options import Options, read_options


def model(site: Site) -> nn.Module:
    return network(read_options(mnist.MnistOptions, site))


def train_data(site: Site) -> mnist.Digits:
    return mnist.device_share(site, read_options(mnist.MnistOptions, site))


def test_data(site: Site) -> TensorDataset:
    return mnist.test_set(site, read_options(mnist.MnistOptions, site))


def network(options: Options) -> nn.Sequential:
    first, second, dense = map(options.scaled, (32, 64, 512))
    # Pooling before the ReLU gives the same result from a quarter of the values.
    layers = ConvNet(
        nn.Conv2d(1, first, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(first, second, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second * 4 * 4, dense),
        nn.ReLU(),
        nn.Linear(dense, mnist.CLASSES),
    )
    return initialised(layers, nn.init.xavier_normal_)
