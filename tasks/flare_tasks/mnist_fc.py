"""The paper's fully connected model on MNIST: 36,356,525 weights and no activations."""

from itertools import pairwise

from torch import Tensor, nn, optim

from flare_common import Site
from flare_tasks import mnist
from flare_tasks.layers import initialised
from flare_tasks.mnist_paper import options_at, test_data, train_data

__all__ = ["model", "optimizer", "settings", "test_data", "train_data"]

settings = {"steps": 1, "batch_size": 600, "tau": 0.5, "tau_decay": 1.05, "pull_steps": 1}


class LinearChain(nn.Sequential):
    """Dense layers with nothing between them, multiplied out from the narrow end.

    The function and its gradients are those of `nn.Sequential`. Each wide matrix meets ten rows
    instead of a batch of 600.
    """

    def forward(self, images: Tensor) -> Tensor:
        *earlier, last = [layer for layer in self if isinstance(layer, nn.Linear)]
        weight: Tensor = last.weight
        bias: Tensor = last.bias
        for layer in reversed(earlier):
            weight, bias = weight @ layer.weight, weight @ layer.bias + bias
        return nn.functional.linear(images.flatten(1), weight, bias)


def model(site: Site) -> nn.Module:
    sizes = [mnist.SIDE**2, *[options_at(site).scaled(4069)] * 3, mnist.CLASSES]
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    return initialised(LinearChain(nn.Flatten(), *layers), nn.init.xavier_normal_)


def optimizer(model: nn.Module, site: Site) -> optim.Optimizer:
    return optim.SGD(model.parameters(), lr=0.001, momentum=options_at(site).momentum)
