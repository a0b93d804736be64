"""Checks of a private device from outside: what it really draws, and what its frames give away."""

import random
import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import dp_accounting
import numpy as np
import torch
from scipy import optimize, stats
from torch import nn
from torch.utils.data import TensorDataset

from flare_client.privacy import spending
from flare_common import Task, codec
from flare_common.privacy.opacus_parts import DPOptimizer, UniformWithReplacementSampler
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.aggregation import device_privacy
from rigs.rig import Rig


@contextmanager
def repeatable_secrets(seed):
    draw = random.Random(seed)
    with ExitStack() as stack:
        for module in (spending, device_privacy):
            secret = lambda: 1 << 256 | draw.getrandbits(256)  # noqa: E731
            stack.enter_context(patch.object(module, "fresh_secret", secret))
        yield


@contextmanager
def noise_scaled(factor):
    """Break the guarantee behind the ledger's back."""
    add_noise = DPOptimizer.add_noise

    def weaker(optimizer):
        optimizer.noise_multiplier *= factor
        add_noise(optimizer)

    with patch.object(DPOptimizer, "add_noise", weaker):
        yield


def drowned():
    """Take the exact sums out of Opacus's output, as if the noise were infinitely larger."""
    add_noise = DPOptimizer.add_noise

    def noise_alone(optimizer):
        for total in optimizer.params:
            total.summed_grad = torch.zeros_like(total.summed_grad)
        add_noise(optimizer)

    return patch.object(DPOptimizer, "add_noise", noise_alone)


@contextmanager
def watching_opacus():
    """Yields a list of each draw's sampling rate and noise multiplier, as Opacus is given them."""
    draws, rate = [], [1.0]
    add_noise, batches = DPOptimizer.add_noise, UniformWithReplacementSampler.__iter__

    def sampling(sampler):
        for batch in batches(sampler):
            rate[0] = sampler.sample_rate
            yield batch

    def noising(optimizer):
        draws.append((rate[0], optimizer.noise_multiplier))
        rate[0] = 1.0
        add_noise(optimizer)

    with (
        patch.object(UniformWithReplacementSampler, "__iter__", sampling),
        patch.object(DPOptimizer, "add_noise", noising),
    ):
        yield draws


def epsilon_by(accountant, draws, delta=1e-5):
    for (rate, noise), count in Counter(draws).items():
        event = dp_accounting.GaussianDpEvent(noise)
        event = dp_accounting.PoissonSampledDpEvent(rate, event) if rate < 1 else event
        accountant.compose(event, count)
    return accountant.get_epsilon(delta)


class Spent(NamedTuple):
    reported: float
    """In the device's last update."""
    limit: float
    draws: list
    events: Counter


def troubled_run(folder, seed, rounds=16):
    """Device 0 goes through kills, absence and old backups, and the run through new settings."""
    chance, own, reported, events, away = random.Random(seed), [], [], Counter(), []
    settings = {"epsilon": chance.choice([1, 3, 8]), "rounds": rounds, "steps": 2}
    state, backup = folder / "device-0", folder / "backup"

    def boot():
        device = rig.boot(0, objection=lambda round: "".join(away))
        answer = device.answer

        def watched(frame):
            before, reply = len(draws), answer(frame)
            own.extend(draws[before:])
            reported.extend(filter(None, [wire.Reply.FromString(reply.frame).update.epsilon]))
            return reply

        device.answer = watched

    def sit_out():
        away.append("it is away")
        rig.until(rig.run.round + 2)
        away.clear()

    with repeatable_secrets(seed), watching_opacus() as draws, Rig(folder, 2) as rig:
        boot()
        rig.serve(**settings).until(1).devices[0].save()
        shutil.copytree(state, backup)
        kinds = ["kill", "absence", "backup", "settings", "server kill", "save"]
        while rig.run.round < settings["rounds"] - 4:
            event = chance.choice([k for k in kinds if events[k] == min(events[k] for k in kinds)])
            events[event] += 1
            if event in ("absence", "backup"):
                sit_out()
            if event == "backup":
                shutil.rmtree(state)
                shutil.copytree(backup, state)
            if event in ("kill", "backup"):
                boot()
                rig.connect(0)
            if event == "settings":
                settings |= {"steps": chance.randint(1, 3), "batch_size": chance.choice([8, 64])}
                settings["epsilon"] *= chance.choice([1, 1.25])
            if event in ("settings", "server kill"):
                rig.serve(**settings)
            if event == "save":
                rig.devices[0].save()
            rig.until(rig.run.round + 1)
        rig.until()
        assert rig.records()[-1]["epsilon"] >= rig.record_of(0).epsilon
        return Spent(round(reported[-1], 4), settings["epsilon"], own, events)


def audit(folder, seed, planted, guesses, **settings):
    """A lower bound on ε, at 95% confidence, from one run (Steinke et al., arXiv 2305.08846).

    Each planted example is there or not by a coin's toss, and pushes a weight of its own. The
    auditor adds up the updates in the device's frames, and guesses at the highest and the lowest.
    """
    there = np.random.default_rng(seed).random(planted) < 0.5
    task = Task(
        lambda site: nn.Linear(planted, 1, bias=False),
        lambda site: TensorDataset(torch.eye(planted)[there]),
        loss=lambda model, batch: 1 - (model(batch[0]) - model(batch[0]).detach()).mean(),
    )
    pushed = np.zeros(planted)

    def overhear(node, reply):
        if reply.update.payload:
            sent = codec.decode(reply.update.payload, planted)
            pushed[slice(None) if sent.indices is None else sent.indices] += sent.values
        return reply

    with repeatable_secrets(seed), Rig(folder, 1, task) as rig:
        rig.tamper = overhear
        claimed = rig.serve(**settings).until().records()[-1]["epsilon"]
    ranked, half = there[np.argsort(pushed)], guesses // 2
    right = int((~ranked[:half]).sum() + ranked[-half:].sum())

    def chance_of_doing_so_well(epsilon):
        hit, below = 1 / (1 + np.exp(-epsilon)), np.arange(1, right + 1)
        beta = stats.binom.sf(right - 1, guesses, hit)
        alpha = (stats.binom.pmf(right - below, guesses, hit).cumsum() / below).max()
        return beta + alpha * 2 * planted * 1e-5 - 0.05

    bound = optimize.brentq(chance_of_doing_so_well, 0, 20) if chance_of_doing_so_well(0) < 0 else 0
    return claimed, bound, right
