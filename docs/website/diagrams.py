"""The browser draws each `mermaid` block, with a copy of Mermaid that lies in the site."""

import html
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

VERSION = "12.4.0"
PACKAGE = f"@mermaid-js/tiny@{VERSION}"  # one file, from Mermaid's makers
KEPT = Path(sys.prefix) / f"mermaid-{VERSION}.tgz"  # in the venv, so that it is fetched once


def fetch() -> None:
    if not shutil.which("npm"):
        sys.exit(
            "error: the site's diagrams need Mermaid, which npm fetches once, but there is no npm"
            " on PATH. Install Node.js or load its module, and run `make site` again."
        )
    with tempfile.TemporaryDirectory(dir=KEPT.parent) as folder:
        if subprocess.run(["npm", "pack", "--loglevel=error", PACKAGE], cwd=folder).returncode:
            sys.exit(f"error: npm could not fetch {PACKAGE}. The first build needs the network.")
        (archive,) = Path(folder).glob("*.tgz")
        archive.replace(KEPT)


def copy_mermaid(app: Sphinx) -> None:
    if not KEPT.exists():
        fetch()
    folder = app.outdir / "_static" / "mermaid"
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(KEPT) as archive:
        for name in "package/dist/mermaid.tiny.js", "package/LICENSE":
            member = archive.extractfile(name)
            assert member, name
            (folder / Path(name).name).write_bytes(member.read())


def mark_diagrams(app: Sphinx, doctree: nodes.document) -> None:
    for block in list(doctree.findall(nodes.literal_block)):
        if block.get("language") == "mermaid":
            markup = f'<div class="mermaid">{html.escape(block.astext())}</div>'
            block.replace_self(nodes.raw("", markup, format="html"))


def add_scripts(app: Sphinx, page: str, template: str, context: dict[str, Any], _: object) -> None:
    if '<div class="mermaid">' in context.get("body", ""):
        app.add_js_file("mermaid/mermaid.tiny.js")
        app.add_js_file("diagrams.js")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", copy_mermaid)
    app.connect("doctree-read", mark_diagrams)
    app.connect("html-page-context", add_scripts)
