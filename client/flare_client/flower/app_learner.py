"""Local training by a Flower app's own functions, which take and return whole arrays."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from torch import Tensor

from flare_client.flower.node import answer_as_node, protection_of
from flare_client.flower.pull import guided
from flare_client.training.learner import DivergedError, Learner, SittingOut, Trained
from flare_common.algorithms.base import Guide
from flare_common.errors import DamagedFileError, FlareError
from flare_common.flower.app_terms import AppTerms
from flare_common.flower.array_model import arrays_of, holder_of, tensors_in
from flare_common.flower.frames import frame_in
from flare_common.flower.internals import message_from_server
from flare_common.learning.figures import Scores
from flare_common.model.weights import Weights
from flare_common.protocol.brief import layout_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.storage.tensor_file import TensorFile

log = logging.getLogger(__name__)

Handler = Callable[[Message, Context], Message]


class AppLearner(Learner):
    """Buffers, such as BatchNorm's statistics, stay on the device from round to round.

    The app's training keeps them current, as it does under FedAvg, and the server pools them
    when it evaluates.
    """

    def __init__(
        self,
        handler: Handler,
        context: Context,
        folder: Path,
        brief: wire.Brief,
        settings: TrainingSettings,
    ) -> None:
        sources = settings.task.get("arrays")
        if not settings.app or not isinstance(sources, dict):
            raise FlareError(
                f"The server runs the task {brief.task!r}, and this device a Flower app. "
                "Run the task here, or the app's ServerApp there."
            )
        self._sources = {name: str(source) for name, source in sources.items()}
        specs = {spec.name: spec for spec in layout_in(brief).tensors}
        held = [specs[name] for name in self._sources.values()]
        zeros = {s.name: (torch.zeros(s.shape, dtype=s.torch_dtype), s.role) for s in held}
        self.weights = Weights(holder_of(zeros))
        self._handler = handler
        self._context = context
        self._buffers = self._buffers_in(folder / "buffers.safetensors", brief.run.hex())

    def state(self) -> dict[str, Any]:
        return {"buffers": self._buffers}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._buffers = state.get("buffers", self._buffers)

    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained:
        weights, terms = self.weights, AppTerms.read(settings.app)
        start = weights.flat.clone()
        weights.load(start, self._buffers)
        given = arrays_of(weights, self._sources)
        with guided(weights, guides) as guiding:
            reply = self._ask(MessageType.TRAIN, given, terms.train_config, round, terms)
        if settings.clip is not None and not guiding.reached:
            raise FlareError("The run sets clip, which needs pull(model, optimizer) in the loop.")
        before, after = tensors_in(given), self._returned(reply, given)
        metrics, examples = _metrics_in(reply, terms)
        loss = next((value for name, value in metrics.items() if "loss" in name.lower()), 0.0)
        if not math.isfinite(loss):
            raise DivergedError(f"the loss is {loss}")
        # The change, not the result: a half-precision array was rounded on its way to the app.
        shadowed, layout = guiding.shadowed | self._shadowed(given, reply), weights.layout
        for at, (spec, span) in enumerate(zip(layout.trained, layout.spans, strict=True)):
            if at in guiding.reached:  # What guides did to these is part of the app's change.
                weights.flat[span] = start[span]
            if spec.name not in shadowed:
                change = after[spec.name].to(start.dtype) - before[spec.name].to(start.dtype)
                weights.flat[span] += change.reshape(-1)
        buffers = {s.name: after[s.name].to(s.torch_dtype).contiguous() for s in layout.travelling}
        if any(buffer.isnan().any() for buffer in buffers.values()):
            raise DivergedError("a buffer holds NaN")
        self._buffers = buffers
        return Trained(loss, examples, metrics, guiding.noised(after), private=guiding.private)

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        if self._buffers is None:  # It has joined since the last round, or lost its folder.
            self.train(round, settings, ())
        assert self._buffers is not None
        origin = self.weights.origin
        return {name: now for name, now in self._buffers.items() if not now.equal(origin[name])}

    def validate(self, round: int, settings: TrainingSettings) -> Scores:
        terms, arrays = AppTerms.read(settings.app), arrays_of(self.weights, self._sources)
        reply = self._ask(MessageType.EVALUATE, arrays, terms.evaluate_config, round, terms)
        metrics, examples = _metrics_in(reply, terms)
        totals = {name: (value * examples, float(examples)) for name, value in metrics.items()}
        return Scores(totals, int(examples))

    def _ask(
        self, kind: str, arrays: ArrayRecord, config: dict[str, Any], round: int, terms: AppTerms
    ) -> RecordDict:
        """Call the app with the message that FedAvg would have sent."""
        context, content = self._context, RecordDict()
        content[terms.arrayrecord_key] = ArrayRecord(dict(arrays))
        content[terms.configrecord_key] = ConfigRecord(config | {"server-round": round})
        message = message_from_server(content, kind, context.run_id, context.node_id)
        # A SuperNode has the run config from Flower, and flare-client has it from the terms.
        run_config = terms.run_config | context.run_config
        reply = self._handler(message, replace(context, run_config=run_config))
        if reply.has_error():
            raise FlareError(f"The app answered with an error: {reply.error.reason}")
        return reply.content

    def _returned(self, reply: RecordDict, given: ArrayRecord) -> dict[str, Tensor]:
        if len(reply.array_records) != 1:
            raise FlareError("The app's train function must reply with one ArrayRecord.")
        (arrays,) = reply.array_records.values()
        tensors = tensors_in(arrays)
        for name, array in given.items():
            if name not in tensors or tensors[name].shape != tuple(array.shape):
                raise FlareError(
                    f"The app's reply lacks the array '{name}' of shape {list(array.shape)}. "
                    "Its train function must return the arrays that it was sent."
                )
        return tensors

    def _shadowed(self, given: ArrayRecord, reply: RecordDict) -> set[str]:
        """Arrays that differed from a later one and came back equal to it, and so are tied to it.

        Loading overwrote them, so how they differ from what was sent is not training's work.
        """
        (arrays,) = reply.array_records.values()
        trained = {spec.name for spec in self.weights.layout.trained}
        last = {arrays[name].data: name for name in self._sources if name in trained}
        return {name for name in trained if given[name].data != given[last[arrays[name].data]].data}

    def _buffers_in(self, path: Path, run: str) -> dict[str, Tensor] | None:
        """Where the state's first format kept them."""
        if not path.exists():
            return None
        try:
            file = TensorFile(path)
            if file.facts["run"] != run:
                return None
            return {s.name: file.read(s.name).view(s.shape) for s in self.weights.layout.travelling}
        except DamagedFileError as error:
            log.warning("%s This device measures its buffers afresh.", error)
            return None


def _metrics_in(reply: RecordDict, terms: AppTerms) -> tuple[dict[str, float], int]:
    metrics = {
        name: float(value)
        for record in reply.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
    if terms.weighted_by_key not in metrics:
        raise FlareError(
            f"The app's reply has no metric '{terms.weighted_by_key}'. "
            "Add it, or give FlareStrategy the weighted_by_key that the app uses."
        )
    examples = int(metrics.pop(terms.weighted_by_key))
    if examples <= 0:
        raise SittingOut("it has no data")
    return metrics, examples


def flare_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Rebuild the whole arrays for the app, and send a sparse update in place of its reply.

    Mods listed after this one see whole arrays. Other strategies' messages pass unchanged.
    """
    frame = frame_in(message)
    if frame is None:
        if objection := protection_of(context).objection():
            raise FlareError(f"This node sits out: {objection}.")
        return call_next(message, context)
    return answer_as_node(
        frame, message, context, lambda _, *run: AppLearner(call_next, context, *run)
    )
