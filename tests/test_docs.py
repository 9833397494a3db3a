"""The manual's examples work, and its links lead somewhere."""

import json
import re
import sys

import pytest

import doc_examples
from doc_examples import ROOT
from processes import execute

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Pages that show that a wrong example of each kind is noticed.
MISTAKES = {
    "```python\nassert 1 == 2\n```": 'md", line 4',
    "- Item\n\n  ```python\n  undefined\n  ```": "NameError",
    "```python\nimport os\nos._exit(3)\n```": "status 3",
    "<!-- test: skip, needs a GPU -->\n```python\ndef\n```": "SyntaxError",
    "<!-- test: skip -->\n```python\npass\n```": "unknown request",
    "<!-- test: pytest -->\n```python\ndef test(): 1 / 0\n```": "ZeroDivisionError",
    "<!-- test: file a -->\n```sh\nexit 1\n```\n<!-- test: run -->\n```sh\nsh a\n```": "md:9",
    "    A=1 torchkeel run --max-memory 1,5G train.py": "the comma is ambiguous",
    "```console\n$ torchkeel replay a.pickle --conf typo:1\n```": "unknown allocator setting",
    "```sh\ntorchkeel plan --device t4 examples/gone.py\n```": "examples/gone.py",
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """By page, or by mistake."""
    paths = {page: str(page) for page in PAGES}
    for mistake in MISTAKES:
        path = tmp_path_factory.mktemp("page") / "page.md"
        path.write_text(f"# Title\n\n{mistake}\n")
        paths[mistake] = str(path)
    result = execute(sys.executable, doc_examples.__file__, *paths.values())
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return {key: found[path] for key, path in paths.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, complaints):
    assert not complaints[page], complaints[page]


@pytest.mark.parametrize("mistake", MISTAKES, ids=MISTAKES.values())
def test_a_wrong_example_is_noticed(mistake, complaints):
    assert MISTAKES[mistake] in complaints[mistake]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
