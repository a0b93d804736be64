"""`flare-client check`: tries all that a device will need, and says how to mend what fails."""

import multiprocessing
import platform
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from flare_client.options import Options
from flare_common.console.command import log_to_terminal
from flare_common.console.units import format_size
from flare_common.errors import EXIT_NEEDS_A_PERSON, FlareError
from flare_common.packs.keys import fingerprint, read_public_key
from flare_common.storage.files import owning, replacing

DAY = 86_400
CPU_BUILD = (
    "pip install torch==2.9.1 torchvision==0.24.1"
    if (sys.platform, platform.machine()) == ("linux", "aarch64")
    else "follow pytorch.org/get-started, choosing CPU"
)
LESS_MEMORY = "Stop other programs, or have the server run with a smaller --set batch_size=N."
DEATHS = {
    "SIGILL": ("torch", f"It uses an instruction this processor lacks. Fix: {CPU_BUILD}."),
    "SIGKILL": ("memory", f"The system killed the check, as when memory ends. {LESS_MEMORY}"),
}


class Report:
    """Prints a line for each finding, and keeps the worst exit code."""

    def __init__(self) -> None:
        self.exit_code = 0
        self.failed: set[str] = set()
        self._subject = ""

    @contextmanager
    def trying(self, subject: str) -> Iterator[None]:
        """A failure inside is reported, and the check goes on."""
        self._subject = subject
        try:
            yield
        except FlareError as error:
            self.fail(subject, str(error), error.exit_code)
        except Exception as error:  # The task's own code may raise anything.
            traceback.print_exc()
            self.fail(subject, f"{error!r}. The traceback above shows where.")

    def say(self, text: str, verdict: str = "ok") -> None:
        print(f"{verdict:5}{self._subject:8}{text}", flush=True)

    def fail(self, subject: str, text: str, exit_code: int = EXIT_NEEDS_A_PERSON) -> None:
        self._subject = subject
        self.say(text, "FAIL")
        self.failed.add(subject)
        self.exit_code = max(self.exit_code, exit_code)


def check_device(options: Options) -> int:
    """Returns the exit code. A child does the work, since a bad torch takes its process along."""
    child = multiprocessing.get_context("spawn").Process(target=_examine_and_exit, args=[options])
    child.start()
    child.join()
    code = child.exitcode
    assert code is not None
    if 0 <= code <= EXIT_NEEDS_A_PERSON:
        return code
    report, cause = Report(), signal.Signals(-code).name if code < 0 else f"exit code {code:#x}"
    crash = f"The check died of {cause}. Try a CPU build of torch: {CPU_BUILD}."
    report.fail(*DEATHS.get(cause, ("torch", crash)))
    return report.exit_code


def _examine_and_exit(options: Options) -> None:
    log_to_terminal()
    sys.exit(examine(options))


def examine(options: Options) -> int:
    report, free = Report(), _kernel_bytes("meminfo", "MemAvailable")
    with report.trying("torch"):
        _try_torch(report, options.threads)
    if report.failed:
        return report.exit_code
    from flare_client.assembly import owners_objection

    with ExitStack() as held:
        with report.trying("state"):
            state = options.state_folder
            held.enter_context(owning(state))
            _try_writing(state / "check")
            scratch = Path(held.enter_context(TemporaryDirectory(prefix=".check-", dir=state)))
            report.say(f"{state} can be written.")
        if not report.failed:
            _try_a_round(report, options, scratch, free)
    for key in options.trust:
        with report.trying("trust"):
            report.say(f"Tasks signed by {fingerprint(read_public_key(key))} will run here.")
    if options.export:
        with report.trying("export"):
            if options.export.is_dir():
                raise FlareError(f"{options.export} is a folder. Give --export a file's name.")
            _try_writing(options.export.with_name(f".{options.export.name}.check"))
            report.say(f"{options.export} can be written.")
    if options.only_if:
        with report.trying("only-if"):
            if objection := owners_objection(options.only_if):
                report.say(f"The device would sit out now: {objection}.", "note")
            else:
                report.say("The device may train now.")
    return report.exit_code


def _try_torch(report: Report, threads: int | None) -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise FlareError(f"It does not load: {error}. Fix: {CPU_BUILD}.") from error
    if threads:
        torch.set_num_threads(threads)
    # Each type has its own kernels, so float64 is a second opinion.
    images, filters = torch.randn(8, 16, 12, 12), torch.randn(32, 16, 3, 3)
    gradients = []
    for dtype in (torch.float32, torch.float64):
        weights = filters.to(dtype, copy=True).requires_grad_()
        features = torch.conv2d(images.to(dtype), weights).flatten(1)
        (features @ features.T).mean().backward()
        assert weights.grad is not None
        gradients.append(weights.grad.double())
    if not gradients[0].dist(gradients[1]) < 1e-3 * gradients[1].norm():
        raise FlareError(f"It computes wrong gradients on this processor. Fix: {CPU_BUILD}.")
    report.say(
        f"{torch.__version__} computes correctly on {platform.machine()}; "
        f"threads: {torch.get_num_threads()}."
    )
    if torch.version.cuda and not torch.cuda.is_available():
        report.say(f"This CUDA build has no GPU. To save gigabytes, {CPU_BUILD}.", "note")


def _try_a_round(report: Report, options: Options, scratch: Path, free: int | None) -> None:
    from flare_client.assembly import app_host
    from flare_client.check.dry_run import DryRun

    dry_run = DryRun(options, scratch)
    if options.server:
        with report.trying("server"):
            dry_run.ask_server(options.server)
            report.say(f"{options.server} lets this device in.")
    with report.trying("task"):
        if app_host(options, scratch):
            report.say(f"{options.app} loads. A Flower app's round is not tried.", "note")
            return
        if options.trust and not options.task and dry_run.brief and dry_run.brief.HasField("pack"):
            report.say("The server's pack is not fetched. Try a copy with --task.", "note")
            return
        if not (options.task or dry_run.brief):
            report.say("Not tried. It needs --task, or a server that names one.", "note")
            return
        report.say(*dry_run.train())
    if "task" in report.failed:
        return
    with report.trying("disk"):
        size = dry_run.save()
        often = "each round"
        if options.save_every:
            often = f"at most {format_size(size * DAY / options.save_every)} a day"
        report.say(f"A save writes {format_size(size)}: {often}.")
    peak = _kernel_bytes("self/status", "VmHWM")
    if peak and free:
        with report.trying("memory"):
            text = f"A round takes {format_size(peak)}, and {format_size(free)} is free."
            if peak > free:
                raise FlareError(f"{text} {LESS_MEMORY}")
            report.say(text)


def _try_writing(path: Path) -> None:
    try:
        with replacing(path) as draft:
            draft.write_bytes(bytes(4096))
        path.unlink()
    except (FlareError, OSError) as error:
        raise FlareError(
            f"Cannot write in {path.parent}: {error.__cause__ or error}. "
            "Make room, let this user write there, or choose another folder."
        ) from error


def _kernel_bytes(file: str, key: str) -> int | None:
    """Only Linux tells."""
    if sys.platform != "linux":
        return None
    return 1024 * int(Path("/proc", file).read_text().partition(f"{key}:")[2].split()[0])
