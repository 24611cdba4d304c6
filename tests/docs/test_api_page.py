"""docs/api.md lists every public name, and nothing that has moved."""

import pkgutil
import re

import bullwork
from tests.docs.pages import ROOT

LISTED = re.findall(r"^\.\. auto\w+:: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)


def test_every_public_name_is_listed():
    # Importing Django's names would affect the other tests in this process. The docs build imports them.
    listed = [pkgutil.resolve_name(path) for path in LISTED if ".django." not in path]
    public = {name: getattr(bullwork, name) for name in bullwork.__all__}
    assert bullwork.errors in listed
    assert [name for name, each in public.items() if each not in listed and each.__module__ != "bullwork.errors"] == []
