"""Lets the same Markdown files be read in a clone and on the site that mkdocs builds."""

import logging
import pathlib
import re

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).resolve().parents[1]
LINK = re.compile(r"\[([^\[\]]+)\]\((\.\./[^)#]*)[^)]*\)")
log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    """Makes the README the home page."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    content = re.sub(r"\]\((?!\w+:|#)(docs/)?", lambda match: "](" if match[1] else "](../", readme)
    files.append(File.generated(config, "index.md", content=content))
    return files


def on_page_markdown(markdown, page, **_):
    """Turns a link to a file outside docs/, which the site does not hold, into plain text. The file must exist."""

    def unlink(match):
        target = ((ROOT / "docs" / page.file.src_uri).parent / match[2]).resolve()
        if target.is_relative_to(ROOT / "docs"):
            return match[0]
        if not target.exists():
            log.warning("%s links to %s, which does not exist", page.file.src_uri, match[2])
        path = target.relative_to(ROOT).as_posix()
        return match[1] if path in match[1] else f"{match[1]} (`{path}`)"

    return LINK.sub(unlink, markdown)
