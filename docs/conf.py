"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that the same relative links work on GitHub and on the site.
"""

import re
from importlib import metadata
from pathlib import Path

from sphinx.application import Sphinx

project = "cellpipes"
release = metadata.version(project)
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]

root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "benchmarks", "**/.ipynb_checkpoints"]  # Not even searched.
myst_heading_anchors = 4
nb_execution_mode = "off"  # The tests run the notebooks. The site shows their stored output.
nb_output_stderr = "remove"

default_role = "literal"  # The docstrings put code in single backticks.
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90
autodoc_inherit_docstrings = False  # Lightning and transformers document their own methods.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = napoleon_use_rtype = False  # Parameters that share a description show it once.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"  # Prompts and output are not copied.


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Make the sidebar from the front page's lists of links, since GitHub cannot show a toctree."""
    if name != root_doc:
        return
    for section in re.split(r"\n(?=##)", source[0])[1:]:
        level, title = section.splitlines()[0].split(maxsplit=1)
        caption = title if level == "##" else f"How to {title.lower()}"
        links = re.findall(r"^- \[(.+?)\]\((.+?)\.(?:md|ipynb)\)", section, re.MULTILINE)
        entries = "".join(f"{text} <{page}>\n" for text, page in links)
        if entries:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def add_entrance(app: Sphinx, error: Exception | None) -> None:
    """Lead from the top of the site to its front page."""
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    Path(app.outdir, "index.html").write_text(redirect)


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_entrance)
