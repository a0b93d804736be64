"""The client mod that lets an ordinary Flower app answer `FlareStrategy`."""

from flwr.app import Context, Message

from flare_client.flower.app_learner import AppLearner, Handler
from flare_client.flower.node import answer_as_node
from flare_common.flower.frames import frame_in


def flare_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Rebuild the whole arrays for the app, and send a sparse update in place of its reply.

    Mods listed after this one see whole arrays. Other strategies' messages pass unchanged.
    """
    frame = frame_in(message)
    if frame is None:
        return call_next(message, context)
    return answer_as_node(
        frame,
        message,
        context,
        lambda place, *run: AppLearner(call_next, context, place.folder, 0, *run),
    )
