"""The jobs' data: MNIST and Tiny Shakespeare from a folder, scikit-learn's tables, and formulas."""

import re
from collections import Counter
from functools import cache

import torch
from sklearn import datasets
from torch.nn import functional as F

from flare_common import Site
from flare_tasks import mnist, shakespeare

WORDS = 2000
PASSAGE = 24


def generator():
    return torch.Generator().manual_seed(0)


def shuffled(x, y, most=None):
    order = torch.randperm(len(y), generator=generator())[:most]
    return x[order], y[order]


def table(x, y):
    """Integer targets are classes, and others a column to regress on."""
    x, y = torch.tensor(x).float(), torch.tensor(y)
    return shuffled(x, y.float().view(len(y), -1) if y.is_floating_point() else y)


def prices(folder, unit=1.0):
    draw = generator()
    x, worth = torch.randn(2000, 100, generator=draw), torch.randn(100, 1, generator=draw)
    noise = torch.randn(2000, 1, generator=draw)
    return x, unit * (200_000 + 6000 * x @ worth + 10_000 * noise)


def tumours(folder):
    """Wolberg, Street and Mangasarian's measurements, which run from 0.001 to 4,000."""
    return table(*datasets.load_breast_cancer(return_X_y=True))


def diabetes(folder):
    """Efron, Hastie, Johnstone and Tibshirani's patients, with targets from 25 to 346."""
    x, y = datasets.load_diabetes(return_X_y=True)
    return table(x / x.std(0), y)


def friedman(folder):
    return table(*datasets.make_friedman1(4000, noise=0.5, random_state=0))


@cache
def digits(folder):
    """MNIST at 14 × 14."""
    images, labels = mnist.test_set(Site(folder, "server"), mnist.MnistOptions()).tensors
    return shuffled(F.avg_pool2d(images, 2).flatten(1), labels, 5000)


def digits_alone(folder):
    return digits(folder)[0], digits(folder)[0]


def strokes(folder):
    """Noisy digits, and which of their pixels are ink."""
    images = digits(folder)[0][:1500].view(-1, 1, 14, 14)
    noise = torch.randn(images.shape, generator=generator())
    return images + 0.4 * noise, (images[:, 0] > 0.3).long()


def blob(folder):
    points = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(3000, 2, generator=generator())
    return points, points


def ratings(folder):
    """200 users' ratings of 200 items, of rank 4."""
    draw = generator()
    users, items = torch.randn(2, 200, 4, generator=draw)
    pairs = torch.randint(200, (12_000, 2), generator=draw)
    liking = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1) / 2
    return pairs, liking + 0.3 * torch.randn(len(pairs), generator=draw)


@cache
def text(folder):
    return (folder / "shakespeare" / "input.txt").read_text(encoding="utf-8")


@cache
def characters(folder):
    """Twelve characters, and the one after each."""
    codes = torch.tensor([shakespeare.ALPHABET.index(c) for c in text(folder)[:130_000]])
    return shuffled(codes.view(-1, 13)[:, :-1], codes.view(-1, 13)[:, 1:], 4000)


@cache
def words(folder):
    """The text as the ranks of its words, with 0 for a rare one."""
    found = re.findall("[a-z]+", text(folder).lower())
    ranks = {word: n for n, (word, _) in enumerate(Counter(found).most_common(WORDS - 1), 1)}
    return torch.tensor([ranks.get(word, 0) for word in found])


def passages(folder):
    """Short passages, and the quarter of the text that each is from."""
    rows = words(folder).unfold(0, PASSAGE, PASSAGE)
    return shuffled(rows, torch.arange(len(rows)) * 4 // len(rows), 5000)


@cache
def embedded_passages(folder):
    """The same as word vectors, which are pretrained by factoring the words' counts by page."""
    pages = words(folder).unfold(0, 500, 500)
    counts = torch.zeros(len(pages), WORDS).scatter_add_(1, pages, torch.ones(pages.shape)).log1p()
    vectors = torch.linalg.svd(counts - counts.mean(0), full_matrices=False).Vh[:32].T
    rows, quarters = passages(folder)
    return F.layer_norm(vectors, (32,))[rows[:, :12]], quarters
