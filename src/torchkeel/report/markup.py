"""Builds HTML from elements, so that text is always escaped. page/style.css has the classes."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from torchkeel.base.text import printable

__all__ = ["Element"]

_CODE = re.compile(r"`([^`]+)`|(?<!\S)(--[a-z][a-z-]*)")


def element(selector: str, *children: Element | str, **attributes: object) -> Element:
    """`element("td.number.quiet", "8 GiB", colspan=2)`"""
    tag, *classes = selector.split(".")
    made = Element(tag, {"class": " ".join(classes)} if classes else {})
    for name, value in attributes.items():
        made.set(name.replace("_", "-"), printable(str(value)))
    for child in children:
        if not isinstance(child, str):
            made.append(child)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + printable(child)
        else:
            made.text = (made.text or "") + printable(child)
    return made


def to_html(root: Element) -> str:
    return tostring(root, encoding="unicode", method="html")


def with_code(text: str) -> list[Element | str]:
    """A sentence, with its options and the commands that it has in backticks set as code."""
    parts = enumerate(_CODE.split(text))
    return [element("code", part) if number % 3 else part for number, part in parts if part]


def paragraphs(texts: Iterable[str]) -> list[Element]:
    return [element("p", *with_code(text)) for text in texts if text]


def copyable(code: str) -> Element:
    return element("div.copyable", element("code", code), element("button.link", "Copy", hidden=""))


def card(title: str, *body: Element, is_wide: bool = False) -> Element:
    return element("section.card.wide" if is_wide else "section.card", element("h2", title), *body)


def facts(figures: Mapping[str, str]) -> Element:
    pairs = ((element("dt", name), element("dd", text)) for name, text in figures.items() if text)
    return element("dl.facts", *(element("div", *pair) for pair in pairs))


def table(rows: Iterable[Sequence[Element]]) -> Element:
    return element("table", *(element("tr", *cells) for cells in rows))


def labelled_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], best: Container[int]
) -> Element:
    """On a narrow screen each row wraps, and each cell has its title."""
    made = element("table.labelled", element("tr", *(element("th", title) for title in titles)))
    for number, texts in enumerate(rows):
        cells = (element("td", text, data_title=t) for t, text in zip(titles, texts, strict=True))
        made.append(element("tr.best" if number in best else "tr", *cells))
    return made
