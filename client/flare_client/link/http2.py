"""One gRPC call as HTTP/2 carries it: how it is opened, and what each way of ending it means."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame

from flare_common.errors import printable
from flare_common.protocol.link import METHOD, SERVICE

STREAM = 1


class _WindowOnly(Settings):
    """Leaves unsaid the settings that are at their defaults, since every dial pays for them."""

    def __iter__(self) -> Iterator[int]:
        yield SettingCodes.INITIAL_WINDOW_SIZE


class Call(H2Connection):
    """A connection whose one stream is the link's. `name` is what a proxy may route it by."""

    def __init__(self, name: str | None, secure: bool, window: int) -> None:
        super().__init__(H2Configuration(client_side=True, header_encoding="latin-1"))
        self.draining = False
        """The other end will finish this call, but wants the connection closed."""
        self.local_settings = _WindowOnly(initial_values={SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.initiate_connection()
        if window > self.inbound_flow_control_window:
            self.increment_flow_control_window(window - self.inbound_flow_control_window)
        headers = {
            ":method": "POST",
            ":scheme": "https" if secure else "http",
            ":authority": name or "flare",
            ":path": f"/{SERVICE}/{METHOD}",
            "content-type": "application/grpc",
            "te": "trailers",
        }
        self.send_headers(STREAM, list(headers.items()))

    def narrow(self, window: int) -> None:
        if window < self.local_settings.initial_window_size:
            self.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        # h2 ends every stream here. By RFC 9113, section 6.8, those up to the last one go on.
        if frame.error_code or frame.last_stream_id < STREAM:
            return super()._receive_goaway_frame(frame)
        self.draining = True
        return [], []


def is_success(event: events.Event) -> bool:
    """Whether the gateway itself has ended the call, so that all it was sent has arrived."""
    return _headers(event).get("grpc-status") == "0"


def failure(event: events.Event) -> str:
    """Why the call is over, if this event ends it."""
    headers = _headers(event)
    if (status := headers.get("grpc-status", "0")) != "0":
        said = unquote(headers.get("grpc-message", "no message"))
        return printable(f"the stream ended with gRPC status {status} ({said})")
    match event:
        case events.ResponseReceived() if headers[":status"] != "200":
            return printable(f"a proxy answered with HTTP status {headers[':status']}")
        case events.ResponseReceived() if "application/grpc" not in headers.get("content-type", ""):
            return "a web server answered, which does not pass gRPC on"
        case events.StreamEnded():
            return "the stream ended with no gRPC status"
        case events.StreamReset():
            return f"the stream was reset ({_named(event.error_code)})"
        case events.ConnectionTerminated():
            return f"the connection was shut down ({_named(event.error_code)})"
    return ""


def _headers(event: events.Event) -> Mapping[str, str]:
    return dict(getattr(event, "headers", ()))


def _named(code: int | None) -> str:
    return str(getattr(code, "name", code))
