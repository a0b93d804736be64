"""What the paper's two tasks on MNIST share: their options and their data."""

from torch.utils.data import TensorDataset

from flare_common import Site
from flare_tasks import mnist
from flare_tasks.options import PaperOptions, read_options


class PaperMnistOptions(mnist.MnistOptions, PaperOptions):
    """MNIST's options and the paper's."""


def options_at(site: Site) -> PaperMnistOptions:
    return read_options(PaperMnistOptions, site)


def train_data(site: Site) -> mnist.Digits:
    return mnist.device_share(site, options_at(site))


def test_data(site: Site) -> TensorDataset:
    return mnist.test_set(site, options_at(site))
