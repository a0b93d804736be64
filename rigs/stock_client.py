"""A device made of grpcio, numpy and the manual's reference pages. It imports nothing of flare-fl.

    python stock_client.py HOST PORT INVITE DATA.npz OUTPUT.npy

It needs the modules that protoc makes of proto/ on its path, and trains one linear layer. It lives
for one stream, so it never has a state to restore.
"""

import base64
import hashlib
import json
import queue
import re
import secrets
import ssl
import sys
from pathlib import Path

import grpc
import link_pb2 as link
import link_pb2_grpc
import numpy as np
import round_pb2 as rounds
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

MASK = 2**64 - 1


def frames(host, port, invite, outbox):
    """Enrol, and yield each request."""
    letters = re.sub("[^a-z0-9]", "", invite.lower()).removeprefix("flarev1invite")
    content = base64.b32decode(letters.upper())
    assert hashlib.sha256(content[:50]).digest()[:5] == content[50:]
    seen = ssl.get_server_certificate((host, port))
    channel = grpc.secure_channel(
        f"{host}:{port}",
        grpc.ssl_channel_credentials(seen.encode()),
        [("grpc.ssl_target_name_override", "flare"), ("grpc.enable_http_proxy", 0)],
    )
    inbox = link_pb2_grpc.LinkStub(channel).Open(iter(outbox.get, None))
    outbox.put(link.Up(challenge=True))
    signed = b"flare link certificate\0" + ssl.PEM_cert_to_DER_cert(seen)
    Ed25519PublicKey.from_public_bytes(content[:32]).verify(next(inbox).proof, signed)
    hello = link.Hello(
        version=1, secret=secrets.token_bytes(16), name="stock", token=content[32:50]
    )
    outbox.put(link.Up(hello=hello))
    assert next(inbox).welcome
    parts = b""
    for message in inbox:
        parts += message.part
        if message.HasField("frame"):
            yield rounds.Request.FromString(parts + message.frame)
            parts = b""


class Bits:
    def __init__(self, payload=b""):
        self.value, self.at = int.from_bytes(payload, "little"), 0

    def read(self, width):
        self.at += width
        return self.value >> (self.at - width) & ((1 << width) - 1)

    def write(self, number, width):
        self.value |= number << self.at
        self.at += width

    def pad(self):
        self.at += -self.at % 8


def levels(count, size, offsets):
    """Yield, for each step, its nodes as (i, least offset, width, first, extended)."""
    step = 1 << count.bit_length()
    while step := step // 2:
        nodes = []
        for i in range(step, count + 1, 2 * step):
            low = offsets.get(i - step, 0)
            choices = offsets.get(i + step, size - count) - low + 1
            width = choices.bit_length() - 1
            extended = choices - 2**width
            nodes.append((i, low, width, (2**width - extended) // 2, extended))
        yield nodes


def decode(payload, size):
    bits = Bits(payload)
    if (kind := bits.read(3)) == 0:
        return [], np.float32([])
    if kind == 1:
        return slice(None), np.frombuffer(payload[1:], "<f4")
    zeros = 0
    while not bits.read(1):
        zeros += 1
    count = 2 ** (6 + zeros) + bits.read(6 + zeros) - 63
    if kind == 2:
        values = np.frombuffer(payload[-4 * count :], "<f4")
    else:
        magnitude = bits.read(15)
        bits.read(7 if kind in (4, 6) else 0)
        values = np.uint32([bits.read(1) << 31 | magnitude << 16 for _ in range(count)]).view("f4")
    if kind in (5, 6):
        width = bits.read(5)
        last = count - 1 + 2**width + bits.read(width)
        values = np.float32(values * np.diff([-1, *read_indices(bits, count - 1, last), last]))
    return read_indices(bits, count, size), values


def read_indices(bits, count, size):
    offsets = {}
    for nodes in levels(count, size, offsets):
        codes = [bits.read(node[2]) for node in nodes]
        for (i, low, _, first, extended), code in zip(nodes, codes, strict=True):
            if code >= first + extended:
                code += extended
            elif code >= first:
                code = 2 * code - first + bits.read(1)
            offsets[i] = low + code
    return [offsets[i] + i - 1 for i in range(1, count + 1)]


def encode_floats(indices, values, size):
    bits, count = Bits(), len(indices)
    assert 1 <= count <= 64
    bits.write(2, 3)
    bits.write(1 | (count - 1) << 1, 7)
    offsets = {i + 1: int(index) - i for i, index in enumerate(indices)}
    for nodes in levels(count, size, offsets):
        extras = []
        for i, low, width, first, extended in nodes:
            code = offsets[i] - low
            if code >= first + 2 * extended:
                code -= extended
            elif code >= first:
                extras.append((code - first) % 2)
                code = first + (code - first) // 2
            bits.write(code, width)
        for extra in extras:
            bits.write(extra, 1)
    bits.pad()
    return bits.value.to_bytes(bits.at // 8, "little") + values.astype("<f4").tobytes()


def digest(words, first_key=0):
    total = 0
    for i, word in enumerate(words, first_key + 1):
        z = i * 0x9E3779B97F4A7C15 & MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        total += (z ^ z >> 31 | 1) * int(word)
    return total & MASK


class Device:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels
        self.pending = None

    def reply(self, request):
        if request.HasField("greeting"):
            assert request.greeting.version == 2
            return {"unbriefed": {}}
        if request.HasField("brief"):
            (tensor,) = request.brief.tensors  # Small enough to be one block.
            self.shape = tuple(tensor.shape)
            self.replica = np.zeros(np.prod(self.shape), "<f4")
            self.residual = self.replica.copy()
            self.uplink = int(json.loads(request.brief.settings)["uplink"].removesuffix("B"))
            return {"status": {"ticket": secrets.randbits(32)}}
        for delta in request.deltas:
            indices, values = decode(delta, self.replica.size)
            self.replica[indices] += values
        for block in request.blocks:
            self.replica[:] = np.frombuffer(block.data, "<f4")
        if not request.HasField("digest"):
            return {"done": {}}
        own = digest(self.replica.view("<u4"))
        if digest([own], first_key=65536) != request.digest:
            print("digests differ")
            return {"digests": own.to_bytes(8, "little")}
        if request.HasField("train"):
            return {"update": self.train(request.round + 1, request.train.counted)}
        return {"done": {}}

    def train(self, round, counted):
        if self.pending and self.pending[0] == round:
            return self.pending[1]
        if self.pending and self.pending[0] != counted:
            indices, values = decode(self.pending[1]["payload"], self.replica.size)
            self.residual[indices] += values
        scores = np.exp(self.inputs @ self.replica.reshape(self.shape).T)
        errors, rows = scores / scores.sum(1, keepdims=True), np.arange(len(self.labels))
        loss = -np.log(errors[rows, self.labels]).mean()
        errors[rows, self.labels] -= 1
        self.residual -= 0.1 * (errors.T @ self.inputs).ravel() / len(rows)
        indices = np.sort(np.argsort(-abs(self.residual))[: self.uplink // 6])
        payload = encode_floats(indices, self.residual[indices], self.replica.size)
        self.residual[indices] = 0
        self.pending = round, {"payload": payload, "examples": len(rows), "loss": loss}
        return self.pending[1]


def main(host, port, invite, data, output):
    device, outbox = Device(**np.load(data)), queue.SimpleQueue()
    for request in frames(host, int(port), Path(invite).read_text(), outbox):
        reply = rounds.Reply(ticket=request.ticket, **device.reply(request))
        last = request.HasField("finish") and reply.HasField("done")
        outbox.put(link.Up(frame=reply.SerializeToString(), leaving=last))
    outbox.put(None)
    np.save(output, device.replica)


if __name__ == "__main__":
    main(*sys.argv[1:])
