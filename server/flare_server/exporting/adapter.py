"""A peft adapter, checked to hold all that the run has changed."""

import logging
from pathlib import Path
from typing import Any

from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn

from flare_common.errors import FlareError
from flare_server.exporting.rebuilt import Rebuilt
from flare_server.storage.model_file import Checksums, checksums_of

log = logging.getLogger(__name__)

UNUSED = ("original_module", "prompt_encoder")
"""A layer that the adapter replaces, and a prompt's network, of which it holds the output."""


def write_adapter(rebuilt: Rebuilt, folder: Path) -> str:
    model: Any = rebuilt.model()
    if not (hasattr(model, "peft_config") and hasattr(model, "save_pretrained")):
        raise FlareError(
            "The task's model has no peft adapter. Return get_peft_model(…) from model(), "
            "or use --format safetensors."
        )
    first = _checksums(model)
    chosen = rebuilt.load(model)
    scored = _checksums(model)
    model.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # A blank form, which might replace a real one.
    if privacy := rebuilt.metadata.get("privacy"):
        (folder / "privacy.json").write_text(privacy + "\n")
    del model

    # As a user would load it: into a base that was not built under the run's seed.
    model = rebuilt.model(seed_offset=1)
    for name in model.peft_config:
        for path in (folder / name if name != "default" else folder).glob("*.safetensors"):
            set_peft_model_state_dict(model, load_file(path), name)
    lost = [name for name, checksum in _checksums(model).items() if checksum != scored[name]]
    if changed := [name for name in lost if scored[name] != first[name]]:
        raise FlareError(
            f"The run has changed '{changed[0]}', which an adapter does not hold. Use --format "
            "safetensors, or name that layer in modules_to_save for a new run."
        )
    if lost:
        log.warning(
            "model() draws '%s' at random, and the adapter does not hold it. If the model uses "
            "it, load the adapter into a base that has its value from --format safetensors.",
            lost[0],
        )
    return chosen


def _checksums(model: nn.Module) -> Checksums:
    state = model.state_dict()
    return checksums_of({k: v for k, v in state.items() if not {*k.split(".")} & {*UNUSED}})
