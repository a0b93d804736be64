"""`--epsilon` and nothing else, against tuned dense FedAvg, no privacy and Flower's LocalDpMod.

python -m benchmarks.privacy.accuracy --data DIR [--case mnist] [--epsilon 3] [--arm flare]
"""

import argparse
import logging
import math
import tempfile
from contextlib import nullcontext
from copy import deepcopy

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp.mod import LocalDpMod

import flare_lab
from benchmarks.privacy import plain
from benchmarks.privacy.cases import CASES
from benchmarks.privacy.closed_form import closed_form
from flare_common.flower.internals import act_as_server_app, message_from_server

DEVICES = 10


def flare(case, epsilon):
    with tempfile.TemporaryDirectory() as folder:
        lines = flare_lab.simulate(
            case.task(), DEVICES, run=folder, progress=False, epsilon=epsilon
        ).history
    up = max(line["up_bytes"] for line in lines) / DEVICES
    return f"{lines[-1]['metrics']['accuracy']:.4f} at ε {lines[-1].get('epsilon')}, {up:.0f} B up"


def dense(case, epsilon):
    accuracy, lr, clip, batch = plain.tune(case, epsilon)
    return f"{accuracy:.4f} with lr {lr:g}, clip {clip:g} and batches of {batch}"


def local_dp_mod(case, epsilon):
    """Its ε is for one round. It gets the least noise with which all rounds stay within ours."""
    act_as_server_app(1)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    tried = {rounds: _with_local_dp_mod(case, epsilon, rounds) for rounds in (1, 5)}
    return f"{max(tried.values()):.4f}, the better of {[*tried]} rounds"


def _with_local_dp_mod(case, epsilon, rounds, clip=1.0):
    noise = plain.noise_for(epsilon, 1.0, rounds)
    mod = LocalDpMod(clip, clip, math.sqrt(2 * math.log(1.25 / plain.DELTA)) / noise, plain.DELTA)
    torch.manual_seed(0)
    model = case.model()

    def train(message, share):
        optimizer = torch.optim.SGD((local := deepcopy(model)).parameters(), 0.1)
        for rows in torch.randint(len(share[1]), (20, 32)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(local(share[0][rows]), share[1][rows]).backward()
            optimizer.step()
        return Message(RecordDict({"arrays": ArrayRecord(local.state_dict())}), reply_to=message)

    for _ in range(rounds):
        replies = []
        for node in range(DEVICES):
            content = RecordDict({"arrays": ArrayRecord(model.state_dict())})
            message = message_from_server(content, "train", 1, node + 2)
            reply = mod(message, case.share(node, DEVICES), train)
            replies.append(reply.content["arrays"].to_torch_state_dict())
        model.load_state_dict({k: sum(r[k] for r in replies) / DEVICES for k in replies[0]})
    return plain.accuracy_of(model, case)


ARMS = {"flare": flare, "dense": dense, "LocalDpMod": local_dp_mod}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--case", nargs="+", default=[*CASES], choices=CASES)
    parser.add_argument("--epsilon", nargs="+", type=float, default=[1, 3, 8])
    parser.add_argument("--arm", nargs="+", default=["open", *ARMS], choices=["open", *ARMS])
    parser.add_argument("--closed-form", action="store_true", help="in place of vmap: quicker")
    given = parser.parse_args()
    with closed_form() if given.closed_form else nullcontext():
        compare(given)


def compare(given):
    for name in given.case:
        case = CASES[name](given.data)
        if "open" in given.arm:
            print(f"{name}, no privacy: {flare(case, None)}", flush=True)
        for epsilon in given.epsilon:
            for arm in (arm for arm in given.arm if arm in ARMS):
                print(f"{name}, ε {epsilon:g}, {arm}: {ARMS[arm](case, epsilon)}", flush=True)


if __name__ == "__main__":
    main()
