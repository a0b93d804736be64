"""The paper's GRU, which predicts each next character of Shakespeare."""

from torch import Tensor, nn, optim
from torch.utils.data import TensorDataset

from flare_common import Site
from flare_tasks import shakespeare
from flare_tasks.options import PaperOptions, read_options

SEQUENCE = 100

settings = {"steps": 8, "batch_size": 8, "tau": 0.01, "tau_decay": 1.01, "pull_steps": 1}


class GruOptions(shakespeare.TextOptions, PaperOptions):
    """The text's options and the paper's."""


class NextCharacter(nn.Module):
    """A GRU that predicts each character from those before it."""

    def __init__(self, embedding: int, units: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(shakespeare.ALPHABET), embedding)
        self.gru = nn.GRU(embedding, units, batch_first=True)
        self.output = nn.Linear(units, len(shakespeare.ALPHABET))

    def forward(self, characters: Tensor) -> Tensor:
        """Scores as (batch, character, position), which is how cross-entropy takes them."""
        states, _ = self.gru(self.embedding(characters))
        scores: Tensor = self.output(states)
        return scores.transpose(1, 2)


def model(site: Site) -> nn.Module:
    return NextCharacter(*map(read_options(GruOptions, site).scaled, (256, 1024)))


def optimizer(model: nn.Module, site: Site) -> optim.Optimizer:
    return optim.SGD(model.parameters(), 0.005, read_options(GruOptions, site).momentum)


def train_data(site: Site) -> TensorDataset:
    return _sequences(shakespeare.device_share(site, read_options(GruOptions, site)))


def test_data(site: Site) -> TensorDataset:
    return _sequences(shakespeare.test_set(site, read_options(GruOptions, site)))


def _sequences(characters: Tensor) -> TensorDataset:
    rows = shakespeare.windows(characters, SEQUENCE + 1, SEQUENCE)
    return TensorDataset(rows[:, :-1], rows[:, 1:])
