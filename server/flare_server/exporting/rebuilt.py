"""A run's task and model, built again for the formats that need more than tensors."""

import logging
from pathlib import Path

from torch import nn

from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_common.site import Site
from flare_common.task import Task, load_task
from flare_server.exporting.choosing import Choice
from flare_server.storage.first_model import load_kept
from flare_server.storage.journal import journal_path
from flare_server.storage.model_file import ModelFile

log = logging.getLogger(__name__)


class Rebuilt:
    """The task at the server's site, as the run had it."""

    def __init__(self, choice: Choice, task: Task | str | None, data: Path | None) -> None:
        facts = choice.facts()
        if not (task := task or facts.task_source):
            raise FlareError("This format needs the model's code. Name the task with --task.")
        if isinstance(task, str):
            if task.endswith(".py") and not Path(task).is_file():
                raise FlareError(f"There is no task file {task}. Say where it is with --task.")
            log.info("Building the model of %s.", task)
            task = load_task(task)
        if task.version != facts.task_version:
            raise FlareError(
                f"The task is version {task.version!r}, and the run's was {facts.task_version!r}. "
                "Name that one with --task."
            )
        self.task, self.settings = task, Settings.model_validate(facts.settings)
        state = journal_path(choice.run).parent / "task"
        data = data or (Path(facts.data) if facts.data else None)
        self.site = Site(data, state=state, options=self.settings.task)
        self.metadata: dict[str, str] = {}
        """Of the kept model that was loaded."""
        self._choice = choice

    def model(self, seed_offset: int = 0) -> nn.Module:
        return self.task.seeded_model(self.site, self.settings.seed + seed_offset).cpu()

    def load(self, model: nn.Module) -> str:
        """Give `model` the chosen weights, and return which those were."""

        def work(file: ModelFile) -> None:
            self.metadata = file.metadata
            load_kept(model, file)

        try:
            return self._choice.read(work)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise FlareError(f"The run's weights do not fit the task's model. {cause}") from error
