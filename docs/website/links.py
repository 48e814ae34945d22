"""Links as GitHub follows them: to pages, to headings, to source files and to folders."""

import html
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import find_lexer_class_for_filename, get_lexer_by_name
from sphinx.application import Sphinx

from refresh import ROOT, pages

SHOWN: list[Path] = []  # the files and folders that are linked, and are not pages


def address(target: Path, folder: Path) -> str:
    """Where the site shows a page, a file or a folder, as seen from `folder`."""
    if target / "README.md" in pages():
        target /= "README.md"
    if target not in pages() and target not in SHOWN and target.exists():
        SHOWN.append(target)
    return quote(os.path.relpath(ROOT / f"{page_name(target)}.html", folder))


def page_name(path: Path) -> str:
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        return f"{name}/index"
    return name.removesuffix(".md") if path in pages() else name


def rewrite_links(app: Sphinx, doctree: nodes.document) -> None:
    folder = (ROOT / app.env.docname).parent
    for link in doctree.findall(nodes.reference):
        url = urlsplit(link.get("refuri", ""))
        target = Path(os.path.normpath(folder / unquote(url.path)))
        if url.path and not url.scheme and target.is_relative_to(ROOT) and target.exists():
            link["refuri"] = url._replace(path=address(target, folder)).geturl()


def name_headings(app: Sphinx, doctree: nodes.document) -> None:
    """GitHub's anchors. It numbers a heading that comes again: setup, setup-1."""
    seen: Counter[str] = Counter()
    for section in doctree.findall(nodes.section):
        anchor = re.sub(r"[^\w -]", "", section[0].astext().lower()).replace(" ", "-")
        section["ids"] = [f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor]
        seen[anchor] += 1


def listing(folder: Path) -> str:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__py")))
    links = [f'<a href="{address(path, folder)}">{html.escape(path.name)}</a>' for path in entries]
    return "<ul>" + "".join(f"<li>{link}</li>" for link in links) + "</ul>"


def source(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        sys.exit(f"error: a page links to {file} or its folder, but the site can show only text")
    lexer = find_lexer_class_for_filename(file.name)
    fallback = get_lexer_by_name("bash" if text.startswith("#!/bin/bash") else "text")
    return highlight(text, lexer() if lexer else fallback, HtmlFormatter())


def show_files(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    """A page for each, because a browser would download the file itself."""
    for path in SHOWN:  # a folder's listing adds its files to the end
        title = html.escape(path.relative_to(ROOT).as_posix())
        body = listing(path) if path.is_dir() else source(path)
        yield page_name(path), {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


class BuiltPage(HTMLParser):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.anchors: set[str] = {""}
        self.links: set[str] = set()
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors |= {value for name, value in attrs if value and name == "id"}
        self.links |= {value for name, value in attrs if value and name in ("href", "src")}


def broken_links(site: Path) -> Iterator[str]:
    """Reads what was built, so that links in raw HTML and in the theme count too."""
    built = {file: BuiltPage(file) for file in sorted(site.rglob("*.html"))}
    for file, page in built.items():
        for url in map(urlsplit, sorted(page.links)):
            if url.scheme:
                continue
            target = (file.parent / unquote(url.path)).resolve() if url.path else file
            if not (target.is_relative_to(site) and target.is_file()):
                yield f"{file.relative_to(site)} links to {url.geturl()}: there is no such file"
            elif target in built and unquote(url.fragment) not in built[target].anchors:
                yield f"{file.relative_to(site)} links to {url.geturl()}: there is no such heading"


def refuse_broken_links(app: Sphinx, error: Exception | None) -> None:
    if not error and (broken := list(broken_links(Path(app.outdir).resolve()))):
        sys.exit("\n".join(f"error: {line}" for line in broken))


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", name_headings, priority=400)  # before Sphinx collects the contents
    app.connect("doctree-read", rewrite_links)
    app.connect("html-collect-pages", show_files)
    app.connect("build-finished", refuse_broken_links, priority=400)
