import argparse
import re
from functools import cache
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import tiny
from markdown_it import MarkdownIt

from tea_cli import COMMANDS

MANUAL_PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
FLAG = re.compile(r"(?<![\w-])--\w+")
INVOCATION = re.compile(r"(?:tea-qa ([a-z]+)|run_tea_qa\.py)(.*)")


def parse_tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def list_anchors(page):
    tokens = parse_tokens(page)
    headings = [
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@cache
def get_supported_flags(command):
    """Without the flags that are hidden from --help, which the command rejects."""
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        with pytest.raises(SystemExit):
            resolve_name(COMMANDS[command][0])(["--help"])
        (parser,) = print_help.call_args.args
    actions = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    return {flag for action in actions for flag in action.option_strings}


@pytest.mark.parametrize("page", [*MANUAL_PAGES, tiny.ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in parse_tokens(page)]
    broken_links = []
    for link in [link for link in links if link and "://" not in link]:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_documented_commands_have_their_flags():
    invocations = [
        (page.name, command or "train", arguments)
        for page in MANUAL_PAGES
        for token in parse_tokens(page)
        if token.type in ("fence", "code_inline")
        for command, arguments in INVOCATION.findall(token.content.replace("\\\n", " "))
    ]
    assert {command for _, command, _ in invocations} == set(COMMANDS)
    unknown_flags = [
        (page_name, command, flag)
        for page_name, command, arguments in invocations
        # A user's method brings its own flags.
        if not re.search(r"--method \w+:", arguments)
        for flag in FLAG.findall(arguments)
        if flag not in get_supported_flags(command)
    ]
    assert unknown_flags == []


def test_flags_in_prose_belong_to_a_command():
    documented_flags = {
        flag
        for page in MANUAL_PAGES
        # That page names the benchmarks' flags.
        if page.name != "performance.md"
        for token in parse_tokens(page)
        if token.type == "code_inline" and token.content.startswith("--")
        for flag in FLAG.findall(token.content)
    }
    assert documented_flags
    assert documented_flags.difference(*map(get_supported_flags, COMMANDS)) == set()
