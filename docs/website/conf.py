"""Sphinx's settings. The source folder is the book's root, so that no page is copied."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from refresh import ROOT, pages

project = html_title = "torch-ladder"
extensions = [
    "myst_parser",
    "sphinx_copybutton",
    "website.navigation",
    "website.links",
    "website.diagrams",
]

root_doc = "README"
include_patterns = [page.relative_to(ROOT).as_posix() for page in pages()]
# Or Sphinx would walk through every venv, data set and run.
holding_pages = {name.partition("/")[0] for name in include_patterns}
exclude_patterns = [path.name for path in ROOT.iterdir() if path.name not in holding_pages]

myst_gfm_only = True
smartquotes = False  # it would turn the two hyphens of a flag into a dash
highlight_language = "text"
suppress_warnings = ["misc.highlighting_failure"]  # a fragment need not be valid code

html_theme = "furo"
html_theme_options = {"top_of_page_buttons": list[str]()}
html_static_path = ["static"]
html_css_files = ["book.css"]
html_js_files = ["search.js"]
html_copy_source = html_use_index = html_show_copyright = False
pygments_dark_style = "github-dark"
