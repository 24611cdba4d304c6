"""docs/cli.md agrees with --help."""

import re
import shlex

import click
import pytest

from bullwork.cli import COMMANDS, main
from tests.docs.pages import ROOT
from tests.docs.test_pages import parse

PAGE = (ROOT / "docs" / "cli.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## `([\w-]+)`\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
#: The page explains these once, at its top.
SHARED = {"--url", "--namespace", "--results", "--json"}


def leaves(command):
    return list(command.commands.values()) if isinstance(command, click.Group) else [command]


def test_each_command_has_a_section():
    assert list(SECTIONS) == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_section_names_exactly_its_commands_options(name):
    options = [each for leaf in leaves(main.get_command(None, name)) for each in leaf.params]
    real = {flag for each in options for flag in each.opts + each.secondary_opts if flag.startswith("-")}
    assert set(re.findall(r"`(--?[a-z][a-z-]*)`", SECTIONS[name])) - SHARED == real - SHARED


def test_the_examples_in_help_parse():
    commands = [main, *(leaf for name in COMMANDS for leaf in leaves(main.get_command(None, name)))]
    examples = [line for each in commands for line in re.findall(r"^  bullwork ([^<\n]*)", each.epilog or "", re.M)]
    assert len(examples) > len(COMMANDS)
    for example in examples:
        parse(shlex.split(example))
