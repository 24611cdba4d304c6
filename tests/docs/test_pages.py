"""The manual is true: its Python runs, its command lines parse, and its links lead somewhere."""

import contextlib
import os
import re
import sys
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import click
import pytest

from bullwork.cli import main
from tests.docs.pages import PAGES, ROOT, SHELLS, TUTORIAL, anchors, blocks, command_lines, links, name_of
from tests.docs.run_page import LOCAL_REDIS
from tests.support.processes import Process
from tests.support.servers import RedisServer

README = ROOT / "README.md"


def run_examples(page, folder, *flags):
    command = (sys.executable, "-m", "tests.docs.run_page", page, *flags)
    with Process(*command, cwd=folder, env={"PYTHONPATH": ROOT}) as process:
        return process.wait(120), process.output


def parse(arguments):
    command, context = main, None
    # The files that an example names need not exist. --help and --version exit.
    with mock.patch.object(click.File, "convert"), contextlib.suppress(click.exceptions.Exit):
        while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
            context = click.Context(command, context, **command.context_settings)
            _, command, arguments = command.resolve_command(context, arguments)
        command.make_context(command.name, arguments, context)


# The tutorial has a test of its own.
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL and blocks(page, {"python"})], ids=name_of)
def test_python_examples_run(page, tmp_path):
    with contextlib.ExitStack() as stack:
        flags = []
        if any(block.runs and LOCAL_REDIS.search(block.code) for block in blocks(page, {"python"})):
            flags = ["--redis-port", stack.enter_context(RedisServer()).port]
        code, output = run_examples(page, tmp_path, *flags)
    assert code == 0, output


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_command_lines_parse(page):
    mistakes = []
    for block in blocks(page, SHELLS):
        for line, calls in command_lines(block):
            try:
                for arguments in calls:
                    parse(arguments)
            except click.UsageError as error:
                mistakes.append(f"{line}: {error.format_message()}")
    assert mistakes == []


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("examples/*/README.md"), *ROOT.glob("*/README.md")], ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in links(page):
        parts = urlsplit(link)
        if not (parts.scheme or parts.netloc):
            target = page.parent / unquote(parts.path) if parts.path else page
            has_headings = parts.fragment and target.suffix == ".md"
            if not target.exists() or (has_headings and unquote(parts.fragment) not in anchors(target)):
                broken.append(link)
    assert broken == []


def test_the_quick_start_works_as_typed(tmp_path):
    """The quick start is the README's first section that runs a worker."""
    lines = [(block.section, *each) for block in blocks(README, SHELLS) if block.runs for each in command_lines(block)]
    section = next((section for section, _, calls in lines if calls[0][0] == "worker"), None)
    assert section is not None, "The README never runs `bullwork worker`."
    for block in blocks(README, {"python"}):
        if block.section == section and block.file_name:
            (tmp_path / block.file_name).write_text(block.code, "utf-8")
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    with contextlib.ExitStack() as stack:
        workers = []
        for line, name in [(line, calls[0][0]) for each, line, calls in lines if each == section]:
            # These two never end, and the dashboard's port may be taken here. Each has tests of its own.
            if name in ("dashboard", "events"):
                continue
            assert "://" not in line, "The quick start needs no server."
            line = re.sub(r"\s&\s*(#.*)?$", "", line).replace(".venv/bin/", "")
            process = stack.enter_context(Process("sh", "-c", line, cwd=tmp_path, env=env))
            if name == "worker" and "--burst" not in line:
                process.wait_until((tmp_path / "bullwork.db").exists, "its database")
                workers.append(process)
            else:
                assert process.wait(60) == 0, process.output
        code, output = run_examples(README, tmp_path, "--section", section)
        assert code == 0, output
        assert all(worker.is_running for worker in workers)


def test_the_runner_serves_examples_and_points_at_a_broken_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\n# sums.py\nfrom bullwork import App\napp = App()\n@app.task(queue='math')\n"
        "def add(x: int, y: int) -> int:\n    return x + y\n```\n"
        "<!-- not run: it would end the page -->\n```python\nraise SystemExit\n```\n"
        "```python\nfrom sums import add\nprint(add.name, await (await add.adelay(2, 3)).aget(30))\nadd.dealy()\n```\n"
    )
    code, output = run_examples(page, tmp_path)
    assert code == 1
    assert "sums.add 5" in output
    assert f'"{page}", line 16' in output
    assert (tmp_path / "sums.py").exists()


def test_a_wrong_command_line_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\npip install bullwork\ncat x | A=1 bullwork dead list \\\n  --jsno > out  # note\n```\n")
    [(_, [arguments])] = command_lines(*blocks(page, SHELLS))
    assert arguments == ["dead", "list", "--jsno"]
    with pytest.raises(click.NoSuchOption):
        parse(arguments)
