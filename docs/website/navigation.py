"""The reading order. It follows from the folders and from the pages' own links: no list is kept."""

import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from refresh import ROOT, pages

HOME = ROOT / "README.md"


def linked(text: str, folder: Path) -> list[Path]:
    """The pages that a text links to, in its order."""
    targets = [(folder / name).resolve() for name in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    return [target / "README.md" if target.is_dir() else target for target in targets]


def parent(page: Path) -> Path:
    """The README of the nearest folder that has one: 04_ddp's, for the clinic."""
    readmes = (folder / "README.md" for folder in page.parents)
    return next(readme for readme in readmes if readme != page and readme in pages())


def children(page: Path) -> list[Path]:
    """In the order of the page's links to them. Those that it does not link come last."""
    below = [other for other in pages() if other != HOME and parent(other) == page]
    order = linked(page.read_text(encoding="utf-8"), page.parent) + below
    return sorted(below, key=order.index)


def parts() -> dict[str, list[Path]]:
    """A page of docs/ is a guide, unless the README lists it under the heading "Reference"."""
    last_section = HOME.read_text(encoding="utf-8").partition("\n## Reference\n")[2]
    docs = [page for page in children(HOME) if page.parent == ROOT / "docs"]
    reference = [page for page in dict.fromkeys(linked(last_section, ROOT)) if page in docs]

    def folder(name: str) -> list[Path]:
        readme = ROOT / name / "README.md"
        return [readme] if readme in pages() else []

    return {
        "Chapters": sorted(page for page in children(HOME) if page.parent.name.startswith("0")),
        "Labs": folder("labs"),
        "Guides": [page for page in docs if page not in reference],
        "Reference": reference,
        "Appendix": folder("appendix"),
    }


def add_contents(app: Sphinx, doctree: nodes.document) -> None:
    """A page that this leaves out fails the build: Sphinx finds it "in no toctree"."""
    page = ROOT / f"{app.env.docname}.md"
    for caption, members in (parts() if page == HOME else {"": children(page)}).items():
        names = [member.relative_to(ROOT).with_suffix("").as_posix() for member in members]
        if names:
            contents = addnodes.toctree(
                parent=app.env.docname,
                caption=caption,
                rawcaption=caption,
                entries=[(None, name) for name in names],
                includefiles=names,
                hidden=True,
                glob=False,
            )
            next(doctree.findall(nodes.section)).append(contents)


def add_front_page(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", add_contents, priority=400)  # before Sphinx collects the contents
    app.connect("build-finished", add_front_page)
