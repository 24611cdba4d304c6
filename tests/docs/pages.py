"""Reads the manual's pages: their code blocks, `bullwork` command lines, links and headings."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
SHELLS = {"sh", "bash", "shell", "console"}


def name_of(page):
    return str(page.relative_to(ROOT))


@dataclass
class Block:
    language: str
    code: str
    #: Of the first line of code.
    line: int
    runs: bool
    #: Counts the `##` headings before it.
    section: int

    @property
    def file_name(self):
        match = re.match(r"# ([\w/]+\.py)\b", self.code)
        return match and match[1]


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def blocks(page, languages):
    lines = page.read_text("utf-8").split("\n")
    found, section = [], 0
    for token in _tokens(page):
        section += token.type == "heading_open" and token.tag == "h2"
        if token.type == "fence" and (language := token.info.strip()) in languages:
            start = token.map[0]
            marked = start and re.match(r"\s*<!-- not run: \S.*-->", lines[start - 1])
            found.append(Block(language, token.content, start + 2, not marked, section))
    return found


def command_lines(block):
    """Each line of shell that runs bullwork, with the arguments of each `bullwork` in it."""
    for line in block.code.replace("\\\n", " ").splitlines():
        if block.language == "console" and not line.startswith("$ "):
            continue
        line = line.removeprefix("$ ")
        if re.search(r"\bbullwork(\s|$)", line) and (calls := _calls(line)):
            yield line, calls


def _calls(line):
    lexer = shlex.shlex(re.sub(r"\s\d>", " >", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if set(word) <= set("();<>|&") and word:
            commands.append([])
        else:
            commands[-1].append(word)
    calls = []
    for words in commands:
        while words and re.fullmatch(r"\w+=.*|exec|xargs|uv|run|(.*/)?python3?|-m", words[0]):
            del words[0]
        if words and re.fullmatch(r"(.*bin/)?bullwork", words[0]):
            calls.append(words[1:])
    return calls


def links(page):
    for token in _tokens(page):
        for child in [token, *(token.children or ())]:
            if child.type in ("link_open", "image"):
                yield child.attrGet("href") or child.attrGet("src")
            elif child.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:href|src|srcset)="([^"]+)"', child.content)


def anchors(page):
    """The ids that GitHub gives the headings."""
    return {
        re.sub(r"[^\w\- ]", "", "".join(part.content for part in text.children).lower()).replace(" ", "-")
        for token, text in pairwise(_tokens(page))
        if token.type == "heading_open"
    }
