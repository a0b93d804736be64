"""The ClientApp that trains tasks on a stock SuperNode, or in Flower's simulation engine."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flare_client.flower.node import answer_as_node, simulated
from flare_client.training.check_once import CheckOnce
from flare_client.training.learner import Learner
from flare_client.training.task_learner import open_task_learner
from flare_common.errors import FlareError
from flare_common.flower.frames import frame_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.task import load_task

app = ClientApp()


@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    frame = frame_in(message)
    if frame is None:
        raise FlareError("This ClientApp answers only FlareStrategy. Use that on the server.")
    # Only a node's owner names files on it. A simulated node's owner is who started the run.
    config = context.run_config if simulated() else context.node_config

    def open_learner(site: Site, home: Path, brief: wire.Brief, told: TrainingSettings) -> Learner:
        task, data = config.get("task"), config.get("data")
        if told.app:
            raise FlareError("The server runs a Flower app. Use its ClientApp, with flare_mod.")
        if not task and not brief.task_installed:
            raise FlareError(
                f"The server runs the task file {brief.task!r}. "
                """Name a copy with --node-config 'task="FILE.py"'."""
            )
        site = replace(site, data=Path(str(data)).expanduser() if data else None)
        if site.data and not site.data.exists():
            raise FlareError(f"The data folder {site.data} does not exist.")
        loaded = load_task(str(Path(str(task)).expanduser())) if task else None
        check_once = CheckOnce(home / "checked.json", brief.run)
        return open_task_learner(loaded, site, None, brief, told, check_once)

    return answer_as_node(frame, message, context, open_learner)
