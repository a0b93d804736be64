import difflib
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "flower-app"


def test_the_docs_show_every_line_that_adapting_changes():
    changed = [
        line[0] + line[2:]
        for path in sorted((EXAMPLE / "original").glob("digits/*.py"))
        for line in difflib.ndiff(
            path.read_text().splitlines(),
            (EXAMPLE / "adapted" / "digits" / path.name).read_text().splitlines(),
        )
        if line[0] in "+-"
    ]
    shown = (ROOT / "docs/guides/flower.md").read_text().split("```diff\n")[1].split("```")[0]
    assert sorted(shown.splitlines()) == sorted(changed)
