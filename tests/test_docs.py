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
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield page.parent / path if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme, *manual = PAGES
    assert set(manual) <= {target for target, _ in links(readme)}


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("scripts/*"), *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("src/**/*.py")]
    text = "".join(file.read_text() for file in files if file.is_file())
    named = {ROOT / path for path in re.findall(r"(?<![\w/])docs/[\w-]+\.md", text)}
    assert named
    assert named <= set(PAGES)
