"""MkDocs hooks for what its own validation leaves out. A warning fails the strict build."""

import logging
import re
import subprocess
from pathlib import Path

log = logging.getLogger("mkdocs.hooks")

ROOT = Path(__file__).resolve().parents[1]
MENTION = r"(\.\./)*docs/[a-z0-9/_-]+\.[a-z]+(#[a-z0-9_-]+)?"
OUTSIDE_RESOURCE = re.compile(r'<(?!a\b)\w+[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')


def on_env(env, config, files):
    """Every docs/ path outside the manual must exist, and so must its anchor."""
    search = ["git", "grep", "--untracked", "-IonE", MENTION, "--", ":!docs"]
    for line in subprocess.check_output(search, cwd=ROOT, text=True).splitlines():
        source, number, mention = line.split(":", 2)
        path, _, anchor = mention.partition("#")
        # A link in Markdown starts from its own folder, and a comment from the root.
        start = (ROOT / source).parent if source.endswith(".md") else ROOT
        target = (start / path).resolve()
        if not target.is_file():
            log.warning("%s:%s names %s, which does not exist.", source, number, path)
        elif anchor:
            page = files.get_file_from_path(target.relative_to(ROOT / "docs").as_posix()).page
            if anchor not in page.present_anchor_ids:
                log.warning("%s:%s names %s, which is no heading.", source, number, mention)


def on_post_page(output, page, config):
    for address in OUTSIDE_RESOURCE.findall(output):
        log.warning("%s loads %s from another host.", page.file.src_uri, address)
