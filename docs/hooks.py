"""MkDocs hooks that make the manual's links to the rest of the repository work in the site.

A link such as `../src/fednpg/config.py` leads out of `docs/`, where MkDocs cannot follow it. Each
such target gets a page under `repository/`, and the link is pointed at that page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK_OUT = re.compile(r"\]\(\.\./([^)#]+)")
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"
LANGUAGES = {".py": "python", ".toml": "toml"}


def on_files(files, config):
    """Add a page for each target. One that does not exist gets none, which fails a strict build."""
    pages = files.documentation_pages()
    targets = {target for page in pages for target in LINK_OUT.findall(page.content_string)}
    for target in sorted(targets):
        if (ROOT / target).exists():
            page = File.generated(
                config, _address(target), content=_page(target), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(page)
    return files


def on_page_markdown(markdown, page, **_):
    """Point the links that leave `docs/` at the pages that `on_files` added."""
    if page.file.src_uri.startswith("repository/"):
        return markdown
    return LINK_OUT.sub(lambda link: f"]({_address(link[1])}", markdown)


def _address(target):
    return f"repository/{target.rstrip('/').removesuffix('.md')}.md"


def _page(target):
    """Return the Markdown that shows a document, a folder's listing or a source file."""
    path = ROOT / target
    if path.suffix == ".md":
        manual = posixpath.relpath(".", posixpath.dirname(_address(target)))
        return path.read_text(encoding="utf-8").replace("](docs/", f"]({manual}/")
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__")
        text = "\n".join(names)
    else:
        text = path.read_text(encoding="utf-8")
    language = LANGUAGES.get(path.suffix, "text")
    return f"{UNSEARCHED}# `{target}`\n\n`````{language}\n{text}\n`````\n"
