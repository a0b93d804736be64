"""The connection to NATS, which carries the envelopes of one end of the trunks."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from flare_common.errors import FlareError, TransientError, printable
from flare_server.gateway.broker.address import Broker
from flare_server.gateway.broker.trunk import CHUNK_BYTES

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.02
"""What comes within this time of a message waits for the next."""
_FLUSH_BEATS = 2
_BROKEN = (OSError, nats.errors.Error)


class TwinError(TransientError):
    """Two runs on one subject would take each other's gateways."""


class End(Protocol):
    """The run's or a gateway's."""

    wake: Callable[[], None]

    @property
    def flushed(self) -> bool: ...

    def take(self, data: bytes, now: float) -> None: ...

    def due(self, now: float) -> list[tuple[str, bytes]]: ...

    def farewells(self) -> list[tuple[str, bytes]]: ...


class Bus:
    """Listens on the subject `prefix.own`, and reconnects for as long as it is carrying."""

    def __init__(self, broker: Broker, prefix: str, own: str, end: End, beat: float) -> None:
        self._broker, self._prefix, self._own = broker, prefix, own
        self._end, self._beat = end, beat
        self._client = Client()
        self._woken = asyncio.Event()
        end.wake = self._woken.set

    async def connect(self) -> None:
        """Raises TransientError if the broker is away, and FlareError if it will not do."""
        broker = self._broker
        if broker.remote and await _lets_anyone_in(broker):
            raise FlareError(
                f"The broker at {broker} lets anyone in. Give it an 'authorization' block."
            )
        client, subject = await _connect(broker, broker.login), f"{self._prefix}.{self._own}"
        try:
            if client.max_payload < 2 * CHUNK_BYTES:
                raise FlareError(f"The broker at {broker} needs a max_payload of 512KB or more.")
            await client.subscribe(subject, cb=self._take)
            with suppress(*_BROKEN):  # Nobody else should answer there.
                await client.request(subject, timeout=2)
                raise TwinError(
                    f"Another run of this fleet uses the broker at {broker}. Stop it, or give this "
                    "run and its gateways a channel of their own, as in nats://HOST:PORT/second."
                )
        except BaseException:
            await client.close()
            raise
        self._client = client

    @asynccontextmanager
    async def carrying(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(job) for job in (self._pump(), self._stay_connected())]
        try:
            yield
        finally:
            give_up = time.monotonic() + _FLUSH_BEATS * self._beat
            while not self._end.flushed and time.monotonic() < give_up:
                await asyncio.sleep(_BATCH_SECONDS)
            for task in tasks:
                task.cancel()
            await self._publish(self._end.farewells())
            if self._client.is_connected:
                with suppress(*_BROKEN):
                    await asyncio.wait_for(self._client.close(), _FLUSH_BEATS * self._beat)

    async def _take(self, message: Msg) -> None:
        if message.reply:
            await message.respond(b"")
        elif self._client.is_connected:
            self._end.take(message.data, time.monotonic())

    async def _pump(self) -> None:
        while True:
            self._woken.clear()
            if due := self._end.due(time.monotonic()):
                await self._publish(due)
                await asyncio.sleep(_BATCH_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._beat / 2):
                    await self._woken.wait()

    async def _publish(self, envelopes: list[tuple[str, bytes]]) -> None:
        """What does not get through is sent again by its trunk."""
        with suppress(*_BROKEN):
            for subject, envelope in envelopes if self._client.is_connected else ():
                await self._client.publish(f"{self._prefix}.{subject}", envelope)

    async def _stay_connected(self) -> None:
        complaint = ""
        while True:
            if not self._client.is_connected:
                try:
                    await self.connect()
                except (FlareError, *_BROKEN) as error:
                    if complaint != (complaint := str(error)):
                        log.warning("%s Trying again.", complaint)
                else:
                    log.info("Connected to the broker at %s.", self._broker)
                    complaint = ""
            await asyncio.sleep(self._beat / 2)


async def _lets_anyone_in(broker: Broker) -> bool:
    try:
        await (await _connect(broker, "")).close()
    except FlareError:
        return False
    return True


async def _connect(broker: Broker, login: str) -> Client:
    client, errors = Client(), list[Exception]()

    async def note(error: Exception) -> None:
        if client.is_connected:
            log.warning("The broker at %s says: %s", broker, printable(str(error)))
        errors[:] = [error]

    user, colon, password = login.partition(":")
    try:
        await client.connect(
            [f"nats://{address}" for address in broker.addresses],
            error_cb=note,
            # The library's own reconnecting would follow the broker's word to other addresses.
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=5,
            ping_interval=10,
            no_echo=True,
            tls=broker.tls,
            user=user if colon else None,
            password=password if colon else None,
            token=None if colon else login or None,
        )
    except _BROKEN as error:
        with suppress(*_BROKEN):
            await client.close()
        # This one error says nothing of why.
        cause = errors[0] if errors and isinstance(error, nats.errors.NoServersError) else error
        raise _explained(broker, cause) from error
    return client


def _explained(broker: Broker, error: Exception) -> FlareError:
    if isinstance(error, nats.errors.SecureConnWantedError):
        return FlareError(f"The broker at {broker} has no TLS. Give it a 'tls' block.")
    if isinstance(error, ssl.SSLCertVerificationError):
        return FlareError(
            f"The certificate of the broker at {broker} does not pass: {error.verify_message}. "
            "Name the one that signed it with --broker-ca."
        )
    if "authorization violation" in str(error).lower():
        return FlareError(f"The broker at {broker} refuses the login. Check --broker-login.")
    cause = printable(str(error)) or "it does not answer"
    return TransientError(f"Cannot reach the broker at {broker}: {cause}.")
