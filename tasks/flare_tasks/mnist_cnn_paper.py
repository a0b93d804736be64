"""The paper's CNN on MNIST.

The authors' model ends in a softmax and their loss applies another. Their rate suits only that.
"""

from torch import nn, optim

from flare_common import Site
from flare_tasks import mnist_cnn
from flare_tasks.mnist_paper import options_at, test_data, train_data

__all__ = ["model", "optimizer", "settings", "test_data", "train_data"]

settings = {"steps": 1, "batch_size": 600, "tau": 0.05, "tau_decay": 1.1, "pull_steps": 1}


def model(site: Site) -> nn.Module:
    return mnist_cnn.network(options_at(site)).append(nn.Softmax(dim=1))


def optimizer(model: nn.Module, site: Site) -> optim.Optimizer:
    return optim.SGD(model.parameters(), lr=0.215, momentum=options_at(site).momentum)
