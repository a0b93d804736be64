"""Writing a kept model in one of the formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from flare_common.errors import FlareError, TransientError, suggestion
from flare_common.storage.files import flush
from flare_server.exporting.choosing import Choice
from flare_server.storage.base_model import PUBLISHED, Base
from flare_server.storage.model_file import ModelFile, write_whole

if TYPE_CHECKING:
    from flare_common.task import Task

FORMATS = ("safetensors", "adapter", "onnx")


def export(
    run: Path,
    output: Path,
    round: str = "latest",
    format: str = "safetensors",
    task: "Task | str | None" = None,
    data: Path | None = None,
) -> str:
    """Returns which model was written. Without `task` and `data`, the run's own are used."""
    choice, format = Choice(run, round), format.strip().lower()
    if format not in FORMATS:
        raise FlareError(f"There is no format '{format}'. {suggestion(format, FORMATS)}")
    if output.exists() and output.is_dir() != (format == "adapter"):
        found, needed = ("folder", "file") if output.is_dir() else ("file", "folder")
        raise FlareError(f"{output} is a {found}. Name the {needed} to write.")
    own = {(run / name).resolve() for name in (PUBLISHED, "models", "state")}
    if own & {output.resolve(), *output.resolve().parents}:
        raise FlareError(f"{output} belongs to the run. Name another place to write.")
    if format == "safetensors":  # This one needs neither the task nor torch.

        def write(model: ModelFile) -> None:
            Base(run).use(model.base, partial(write_whole, output, model))

        return choice.read(write)

    choice.read(lambda model: None)  # A slip is reported before the slow imports.
    from flare_server.exporting.rebuilt import Rebuilt

    rebuilt = Rebuilt(choice, task, data)
    if format == "adapter":
        from flare_server.exporting.adapter import write_adapter

        with _drafts_for(output) as drafts:
            return write_adapter(rebuilt, drafts)
    from flare_server.exporting.onnx_graph import write_onnx

    with _drafts_for(output.parent) as drafts:
        return write_onnx(rebuilt, drafts / output.name)


@contextmanager
def _drafts_for(folder: Path) -> Iterator[Path]:
    """Yield a folder whose files move to `folder` if all goes well."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
        with TemporaryDirectory(prefix=".draft-", dir=nearest) as name:
            yield Path(name)
            for draft in [path for path in Path(name).rglob("*") if path.is_file()]:
                target = folder / draft.relative_to(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.chmod(0o644)
                flush(draft)
                draft.replace(target)
    except OSError as error:
        raise TransientError(f"Cannot export to {folder}: {error}.") from error
