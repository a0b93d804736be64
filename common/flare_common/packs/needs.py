"""Whether this machine has the packages that a pack names."""

from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import InvalidRequirement, Requirement

from flare_common.errors import FlareError
from flare_common.packs.archive import Manifest


def read_requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise FlareError(f"{text!r:.80} is no requirement. Write it like 'peft>=0.17'.") from None


def check_needs(manifest: Manifest) -> None:
    """It imports none of them."""
    lacking = [name for name in manifest.imports if find_spec(name) is None]
    for wanted in map(read_requirement, manifest.requires):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        try:
            version = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            lacking.append(str(wanted))
        else:
            if not wanted.specifier.contains(version, prereleases=True):
                lacking.append(f"{wanted} (it has {version})")
    if lacking:
        raise FlareError(
            f"The task needs what this machine lacks: {', '.join(lacking)}. "
            "Install that here, or pack a task that does without."
        )
