"""Keeps a device connected: dials, waits out failures and rests, and minds the allowance."""

import asyncio
import logging
import math
import random
import secrets
import ssl
import time
from contextlib import closing, suppress
from pathlib import Path

from flare_client.link.allowance import DIAL_PACKETS, Allowance
from flare_client.link.exchange import Away, Exchange
from flare_client.link.grpc_stream import WINDOW, GrpcStream, Lost, Plaintext
from flare_client.link.handshake import Rejected, WrongServer, installed_software, shake_hands
from flare_client.link.identity import Identity
from flare_client.link.metering import UsageReports, plan_in
from flare_client.link.proxy import read_proxy
from flare_client.link.reconnect import Backoff, Route
from flare_client.link.responder import Answer, Ask
from flare_client.options import Options
from flare_common.errors import FlareError
from flare_common.protocol import carrier
from flare_common.protocol.link import PART_BYTES, TIMING, Timing, join_address, split_addresses

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 600
_MAY_BE_OVER = " A server exits when its run is complete: if this one has, stop the device."


class Dialer:
    """Opens one stream after another to the server, and hands each request to `ask`."""

    def __init__(
        self, ask: Ask, options: Options, state: Path, name: str, timing: Timing = TIMING
    ) -> None:
        self._ask = ask
        self._server = options.server or ""
        self._gateways = split_addresses(self._server)
        random.shuffle(self._gateways)  # So that a fleet spreads over them.
        self._host, self._port = self._gateways[0]
        self._proxy = read_proxy(options.proxy) if options.proxy else None
        self._allowance = Allowance(
            state, options.allowance, uptime=lambda: time.monotonic() * carrier.DAY / timing.day
        )
        self._usage = UsageReports(self._allowance)
        self._checking = False
        """The plan is used up, and this stream only finds out whether it has changed."""
        self._header = carrier.IPV4_HEADER
        self._identity = Identity(state, options.invite, options.insecure)
        self._name = name
        self._insecure, self._stay = options.insecure, options.stay
        self._timing = timing
        self._process = secrets.randbits(64)
        self._software = installed_software()
        """Empty once it has been told."""
        self._route = Route(timing)
        self._backoff = Backoff()
        self._stream: GrpcStream | None = None
        self._address = ""
        """Where the server was before a rest, which saves looking its name up again."""
        self._sessions: dict[str, ssl.SSLSession | None] = {}
        self._cost = 0
        self._unsaved: FlareError | None = None
        self._complaint = ("", -math.inf)

    async def run(self) -> None:
        """Return once the device's last answer has been delivered."""
        try:
            while not isinstance(outcome := await self._try_once(), Answer):
                if outcome is not None:
                    early = random.uniform(0, self._timing.lead / 2)  # Not the whole fleet at once.
                    await asyncio.sleep(outcome.until - early - asyncio.get_running_loop().time())
        finally:
            self._allowance.save()

    async def _try_once(self) -> Away | Answer | None:
        """One stream from its opening to its end. None means that it is time to try again."""
        await self._wait_for_allowance()
        self._cost = 0
        address, self._address, entered = self._address, "", False
        try:
            with closing(self._dial(secure=not self._insecure)) as stream:
                stream.answer_due = bool(address)
                await self._enter(stream, address)
                level, entered = logging.DEBUG if address else logging.INFO, True
                log.log(level, "Connected to %s.", join_address(self._host, self._port))
                outcome = await self._converse(stream)
        except Lost as error:
            if self._unsaved:
                raise self._unsaved from None
            if not (self._checking or self._allowance.exhausted):
                await self._back_off(error)
            if not entered:
                self._gateways.append(self._gateways.pop(0))
                self._host, self._port = self._gateways[0]
            return None
        self._address = "" if stream.draining else stream.address
        return outcome

    async def _enter(self, stream: GrpcStream, address: str) -> None:
        stream.resume(self._sessions.get(self._server))
        try:
            async with asyncio.timeout(self._timing.lead / 2):
                await stream.connect(self._port, self._proxy, address)
            async with asyncio.timeout(self._timing.patience + self._timing.probe):
                await stream.secured()
                who = self._identity, self._name, self._process, self._software
                welcome = await shake_hands(stream, *who)
            self._software, self._sessions[self._server] = "", stream.session
            if welcome.left_out:
                log.info("This run is for devices with a label that this one lacks. It waits.")
        except TimeoutError:
            raise Lost("no answer") from None
        except Plaintext:
            raise WrongServer(
                f"The server at {self._server} runs without TLS. Start it without --insecure, "
                "or pass --insecure here too."
            ) from None
        except Lost:
            unanswered = self._insecure and stream.reached and not stream.speaks_http2
            if unanswered and await self._has_tls():
                raise WrongServer(
                    f"The server at {self._server} uses TLS. Leave out --insecure, and enrol with "
                    "--invite."
                ) from None
            raise

    async def _has_tls(self) -> bool:
        """A TLS server hangs up on plain text without a word, so ask whether this is one."""
        with suppress(Lost, TimeoutError), closing(self._dial(secure=True)) as stream:
            async with asyncio.timeout(self._timing.probe):
                await stream.connect(self._port, self._proxy)
                await stream.secured()
            return True
        return False

    async def _converse(self, stream: GrpcStream) -> Away | Answer:
        exchange = Exchange(stream, self._answer, self._route, self._timing, self._stay)
        now = asyncio.get_running_loop().time
        started = now()
        try:
            outcome = await exchange.run()
        except Lost as error:
            # Being let in is not enough: a device that is dropped each time must still slow down.
            worked = exchange.answered > 1 or now() - started > self._timing.patience
            if worked and not isinstance(error, Rejected):
                self._backoff.reset()
            self._complaint = ("", -math.inf)
            raise
        if isinstance(outcome, Answer) and outcome.wrong_server:
            raise WrongServer(outcome.fatal)
        self._complaint = ("", -math.inf)
        self._backoff.reset()
        return outcome

    def _dial(self, secure: bool) -> GrpcStream:
        window = min(WINDOW, self._allowance.window) if self._allowance.limit else WINDOW
        self._stream = GrpcStream(self._host, secure, self._count, window)
        self._spend(DIAL_PACKETS * self._header)
        return self._stream

    async def _answer(self, frame: bytes) -> Answer:
        allowance, stream = self._allowance, self._stream
        assert stream
        if (plan := plan_in(frame)) is not None:
            allowance.follow(plan, self._cost)
            if plan:
                stream.narrow(allowance.window)
        if self._checking and not allowance.worth_resuming:
            raise Lost("the plan is used up")
        self._checking = False
        answer = self._usage.add_to(await self._ask(frame), frame)
        # A long answer is written at once, too quickly to be cut short.
        if allowance.plan and min(len(answer.frame), PART_BYTES) > allowance.room:
            self._checking = True
            raise Lost("the plan is used up")
        return answer

    def _count(self, size: int) -> None:
        if self._stream and self._stream.address:
            self._header = (
                carrier.IPV6_HEADER if ":" in self._stream.address else carrier.IPV4_HEADER
            )
        self._spend(carrier.carried(size, self._header))

    def _spend(self, size: int) -> None:
        self._cost += size
        if self._stream is None:
            return
        try:
            self._allowance.spend(size)
        except FlareError as error:
            self._unsaved = error
        over = self._cost > 2 * carrier.JOIN if self._checking else self._allowance.exhausted
        if self._unsaved or over:
            self._stream.close()

    async def _back_off(self, error: Lost) -> None:
        plan = self._allowance.plan
        affordable = plan and self._timing.day * self._cost / carrier.daily_bytes(plan)
        if isinstance(error, WrongServer):
            delay = self._backoff.slowly(self._timing.lead / 2, affordable)
            complaint = f"{error} This device keeps its state, and tries again now and then."
        else:
            delay = self._backoff.after(self._cost, affordable)
            complaint = f"No link to {self._server}: {error}. Retrying until there is one."
            complaint += "" if self._stay else _MAY_BE_OVER
        now = asyncio.get_running_loop().time()
        said, when = self._complaint
        if complaint != said or now - when > _REMINDER_SECONDS:
            self._complaint = (complaint, now)
            log.warning("%s", complaint)
        await asyncio.sleep(delay)

    async def _wait_for_allowance(self) -> None:
        allowance, now = self._allowance, asyncio.get_running_loop().time
        if not (self._checking or allowance.exhausted):
            return
        log.warning(
            "Paused: this device has used %s of the %s bytes it is allowed in 30 days. "
            "Bytes begin to come back within %d days. It goes on sooner %s.",
            f"{allowance.spent:,}",
            f"{allowance.limit:,}",
            allowance.days_to_wait(),
            "if the run gets a larger plan"
            if allowance.reserve
            else "when restarted with a larger allowance",
        )
        check_at = now() + allowance.seconds_between_checks * self._timing.day / carrier.DAY
        while not allowance.worth_resuming:
            if now() >= check_at:
                self._checking = True
                return
            allowance.tick()
            await asyncio.sleep(self._timing.patience)
        self._checking = False
        log.info("The allowance has room again.")
