"""Sphinx's settings for the site that scripts/docs builds.

The site's source folder is the root of the repository, so that the same relative links work here and on a Git host.
A link to a file that is not a page, such as an example, becomes a download.
"""

import inspect
import re
import shutil
from pathlib import Path

project = html_title = "bullwork"
extensions = ["myst_parser", "sphinx.ext.autodoc"]

root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/**.md",
    "benchmarks/*.md",
    "examples/*/README.md",
    "tests/chaos/README.md",
]
exclude_patterns = [".*", "site", "**/node_modules"]
# Neither is a mistake in a page: Pygments cannot read all SQL, and some attributes are named like the builtin `type`.
suppress_warnings = ["misc.highlighting_failure", "ref.python"]

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 4

# Docstrings mark code with single backticks, as Markdown does.
default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"


def add_navigation(app, page, source):
    """The README's table of pages is the site's navigation too. A page that it leaves out fails the build."""
    if page != root_doc:
        return
    for goal, cell in re.findall(r"^\| (.+?) \| (\[.+) \|$", source[0].partition("## Documentation")[2], re.MULTILINE):
        entries = "\n".join(f"{title} <{path}>" for title, path in re.findall(r"\[(.+?)\]\((.+?)\.md\)", cell))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {goal}\n\n{entries}\n```\n"


def is_async_form(name, member):
    return name.startswith("a") and inspect.iscoroutinefunction(member)


def skip_internal_members(app, what, name, member, skip, options):
    """A method or a property is public if it has a docstring that does not say otherwise."""
    if skip or not (inspect.isroutine(member) or isinstance(member, property)) or is_async_form(name, member):
        return None
    return True if not member.__doc__ or "not a stable api" in member.__doc__.lower() else None


def describe_async_form(app, what, path, member, options, lines):
    name = path.rpartition(".")[2]
    if is_async_form(name, member):
        lines.insert(0, f"The async form of `{name[1:]}`.")


def add_index_page(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_internal_members)
    app.connect("autodoc-process-docstring", describe_async_form)
    app.connect("build-finished", add_index_page)
