"""Sphinx settings for the manual and the API reference."""

import os
import re

from sphinx.util import logging

os.environ["SHARDPOOL_ENGINE"] = "atomics"  # the Python twin has the annotations

project = "shardpool"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
html_theme = "furo"
default_role = "code"
html_show_copyright = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 100

autoclass_content = "both"
autodoc_inherit_docstrings = False  # or other libraries' prose would appear as ours
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True, "no-value": True}


def require_docstring(app, kind, name, value, options, lines):
    if kind in ("module", "class", "exception", "function") and not any(lines):
        logging.getLogger(__name__).warning("%s has no docstring", name)


def allow_plurals(app, kind, name, value, options, lines):
    """reStructuredText wants an escaped space in "`Lease`s"."""
    lines[:] = [re.sub(r"(?<=\w`)s\b", r"\\ s", line) for line in lines]


def hide_lease_constructors(app, kind, name, value, options, signature, result):
    """Users never make these."""
    return ("", None) if name.endswith(("Lease", ".Operation")) else None


def link_the_changelog(app, path, parent, content):
    """The README links to the file at the top of the repository, which here is a page."""
    content[0] = content[0].replace("](CHANGELOG.md)", "](docs/changelog.md)")


def setup(app):
    app.connect("include-read", link_the_changelog)
    app.connect("autodoc-process-signature", hide_lease_constructors)
    app.connect("autodoc-process-docstring", require_docstring)
    app.connect("autodoc-process-docstring", allow_plurals)
