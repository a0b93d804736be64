"""Keeps a device connected: dials, waits out failures and rests, and minds the allowance."""

import asyncio
import logging
import math
import random
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from flare_client.link.allowance import DIAL_BYTES, Allowance, carrier_bytes
from flare_client.link.exchange import Away, Session
from flare_client.link.grpc_stream import WINDOW, Channel, Lost, Plaintext
from flare_client.link.handshake import Rejected, greet
from flare_client.link.identity import Identity
from flare_client.link.reconnect import Backoff, Route
from flare_client.link.responder import Answer
from flare_common.errors import FlareError
from flare_common.protocol.link import Timing, split_address

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 600
_MAY_BE_OVER = " A server exits when its run is complete: if this one has, stop the device."


class Dialer:
    def __init__(
        self,
        ask: Callable[[bytes], Awaitable[Answer]],
        *,
        server: str,
        identity: Identity,
        name: str,
        insecure: bool,
        stay: bool,
        allowance: Allowance | None,
        timing: Timing,
    ) -> None:
        self._ask = ask
        self._server = server
        self._host, self._port = split_address(server)
        self._identity = identity
        self._name = name
        self._insecure = insecure
        self._stay = stay
        self._allowance = allowance
        self._timing = timing
        self._process = secrets.randbits(64)
        self._route = Route(timing)
        self._backoff = Backoff()
        self._channel: Channel | None = None
        self._address = ""
        """Where the server was before a rest, which saves looking its name up again."""
        self._cost = 0
        self._unsaved: FlareError | None = None
        self._complaint = ("", -math.inf)

    async def run(self) -> None:
        """Return once the device's last answer has been delivered."""
        loop = asyncio.get_running_loop()
        while True:
            await self._wait_for_allowance()
            self._cost = 0
            try:
                outcome = await self._attempt()
            except Lost as error:
                if self._unsaved:
                    raise self._unsaved from None
                if not (self._allowance and self._allowance.exhausted):
                    await self._back_off(str(error))
                continue
            if not isinstance(outcome, Away):
                return
            early = random.uniform(0, self._timing.lead / 2)  # Not the whole fleet at once.
            await asyncio.sleep(outcome.until - early - loop.time())

    async def _attempt(self) -> Away | Answer:
        address, self._address = self._address, ""
        channel = self._dial(secure=not self._insecure)
        channel.brief = bool(address)
        try:
            await self._enter(channel, address or self._host)
            log.log(logging.DEBUG if address else logging.INFO, "Connected to %s.", self._server)
            self._complaint = ("", -math.inf)
            outcome = await self._converse(channel)
            self._address = channel.address
            return outcome
        finally:
            channel.close()

    async def _enter(self, channel: Channel, host: str) -> None:
        try:
            async with asyncio.timeout(self._timing.lead / 2):
                await channel.connect(host, self._port)
            async with asyncio.timeout(self._timing.patience + self._timing.probe):
                await channel.secured()
                await greet(channel, self._identity, self._name, self._process)
        except TimeoutError:
            raise Lost("no answer") from None
        except Plaintext:
            raise FlareError(
                f"The server at {self._server} runs without TLS. Start it without --insecure, "
                "or pass --insecure here too."
            ) from None
        except Lost:
            if self._insecure and channel.address and not channel.greeted:
                await self._refuse_tls(host)
            raise

    async def _refuse_tls(self, host: str) -> None:
        """A TLS server hangs up on plain text without a word, so ask whether this is one."""
        channel = self._dial(secure=True)
        with suppress(Lost, TimeoutError):
            try:
                async with asyncio.timeout(self._timing.probe):
                    await channel.connect(host, self._port)
                    await channel.secured()
            finally:
                channel.close()
            raise FlareError(
                f"The server at {self._server} uses TLS. Leave out --insecure, and enrol with "
                "--invite."
            )

    async def _converse(self, channel: Channel) -> Away | Answer:
        session = Session(channel, self._ask, self._route, self._timing, self._stay)
        now = asyncio.get_running_loop().time
        started = now()
        try:
            outcome = await session.run()
        except Lost as error:
            # Being let in is not enough: a device that is dropped each time must still slow down.
            worked = session.answered > 1 or now() - started > self._timing.patience
            if worked and not isinstance(error, Rejected):
                self._backoff.reset()
            raise
        self._backoff.reset()
        return outcome

    def _dial(self, secure: bool) -> Channel:
        window = min(WINDOW, self._allowance.window) if self._allowance else WINDOW
        self._channel = Channel(secure, lambda size: self._spend(carrier_bytes(size)), window)
        self._spend(DIAL_BYTES)
        return self._channel

    def _spend(self, size: int) -> None:
        self._cost += size
        if self._allowance is None or self._channel is None:
            return
        try:
            self._allowance.spend(size)
        except FlareError as error:
            self._unsaved = error
        if self._unsaved or self._allowance.exhausted:
            self._channel.close()

    async def _back_off(self, reason: str) -> None:
        delay = self._backoff.after(self._cost)
        now = asyncio.get_running_loop().time()
        said, when = self._complaint
        if reason != said or now - when > _REMINDER_SECONDS:
            self._complaint = (reason, now)
            hint = "" if self._stay else _MAY_BE_OVER
            log.warning(
                "No link to %s: %s. Retrying until there is one.%s", self._server, reason, hint
            )
        await asyncio.sleep(delay)

    async def _wait_for_allowance(self) -> None:
        allowance = self._allowance
        if allowance is None or not allowance.exhausted:
            return
        log.warning(
            "Paused: this device has used %s of the %s bytes it is allowed in 30 days. "
            "It goes on within %d days, or when restarted with a larger allowance.",
            f"{allowance.spent:,}",
            f"{allowance.limit:,}",
            allowance.days_to_wait(),
        )
        while allowance.exhausted:
            allowance.tick()
            await asyncio.sleep(self._timing.patience)
        log.info("The allowance has room again.")
