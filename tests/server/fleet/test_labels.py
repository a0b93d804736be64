import json
import time

import pytest
from typer.testing import CliRunner

from flare_client.link.responder import Answer
from flare_common.errors import FlareError
from flare_common.protocol.link import TIMING
from flare_server.cli import app
from flare_server.transport import Joined, Left
from rigs.link_rig import Rig, eventually


def command(rig, *words):
    return (
        CliRunner()
        .invoke(app, [*words, "--fleet", str(rig.fleet.folder)], catch_exceptions=False)
        .stdout
    )


def test_a_run_with_a_label_hears_only_of_devices_that_have_it(tmp_path):
    with Rig(tmp_path) as rig:
        (first := tmp_path / "first").write_text(command(rig, "invite", "--label", "Canary"))
        rig.invite.write_text(command(rig, "invite", "--label", "canary-2", "--label", "north"))
        events = rig.start(TIMING.scaled(0.05), label="canary")
        rig.device("other")
        eventually(lambda: any(device.software for device in rig.fleet.devices()))
        rig.device("chosen", invite=first)
        chosen = events.next(Joined)
        assert chosen.name == "chosen"
        command(rig, "label", "other", "north", "canary")
        assert events.next(Joined).name == "other"
        command(rig, "label", "chosen")
        assert events.next(Left).node == chosen.node
        assert events.queue.empty()


def test_a_label_that_nobody_has_or_could_have_is_refused(tmp_path):
    with Rig(tmp_path) as rig:
        rig.fleet.invite(labels=["canary"])
        with pytest.raises(FlareError, match="Did you mean 'canary'"):
            rig.start(label="canry")
        with pytest.raises(FlareError, match="cannot be a label"):
            rig.fleet.invite(labels=["two words"])


def test_the_fleet_is_listed_with_labels_versions_and_last_contact(tmp_path):
    with Rig(tmp_path) as rig:
        rig.invite.write_text(rig.fleet.invite(labels=["north"]))
        events = rig.start()
        _, node = rig.join(answer=lambda frame: Answer(frame, pack=frame.decode() or None))
        events.ask(node, b"birds\x1b #7")
        asked = time.time()
        events.ask(node, b"")
    (device,) = json.loads(command(rig, "devices", "--json"))
    assert (device["labels"], device["pack"]) == (["north"], "birds  #7")
    assert device["last_contact"] >= asked
    row = command(rig, "devices").splitlines()[1]
    assert all(word in row for word in ("camera", "north", " ago", "birds", "flare-fl", "torch 2"))
