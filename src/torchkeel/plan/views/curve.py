"""A search's trials as a chart: the memory that each value needed, under the card's."""

from torchkeel.base.sizes import format_size
from torchkeel.plan.search.result import Fit, Row
from torchkeel.report.markup import Element, element

_WIDTH, _HEIGHT = 380, 200
_LEFT, _RIGHT, _TOP, _FLOOR = 64, _WIDTH - 24, 12, _HEIGHT - 40
_LABEL_WIDTH = 36
_LEVELS = {Fit.FITS: "fine", Fit.TOO_LARGE: "problem", Fit.DOUBTFUL: "warning"}
LEGEND = (
    "Green values fit, red ones don't, and amber ones may not. A hollow mark is a plan that "
    "ended before its peak. The dashed line is the card's memory."
)


def curve(row: Row, name: str) -> Element:
    total = row.plan.card.total_memory
    ceiling = max(total, *(trial.needed_bytes or 0 for trial in row.trials))
    highest = max(1, row.trials[-1].value)

    def x(value: int) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * value / highest)

    def y(nbytes: int) -> int:
        return round(_FLOOR - (_FLOOR - _TOP) * nbytes / ceiling)

    points = (f"{x(each.value)},{y(each.needed_bytes)}" for each in row.trials if each.needed_bytes)
    shapes = [
        element("line", x1=_LEFT, x2=_RIGHT, y1=_FLOOR, y2=_FLOOR),
        element("line.limit", x1=_LEFT, x2=_RIGHT, y1=y(total), y2=y(total)),
        element("polyline", points=" ".join(points)),
        element("text", format_size(total), x=_LEFT - 8, y=y(total) + 4, text_anchor="end"),
        element("text", "0", x=_LEFT - 8, y=_FLOOR + 4, text_anchor="end"),
        element("text", name, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 4, text_anchor="middle"),
    ]
    labelled: list[int] = []
    marks: list[Element] = []  # the answer's is drawn last, over its neighbours
    for trial in sorted(row.trials, key=lambda each: each.value != row.largest):
        at, colour = x(trial.value), f"var(--{_LEVELS.get(trial.fit, 'note')})"
        needed = format_size(trial.needed_bytes) if trial.needed_bytes else "peak not reached"
        tooltip = element("title", f"{name} = {trial.value:,}: {needed}")
        style = f"stroke: {colour}; fill: {colour if trial.needed_bytes else 'var(--card)'}"
        height = y(trial.needed_bytes or (0 if trial.fit is Fit.REJECTED else total))
        marks.insert(0, element("circle", tooltip, cx=at, cy=height, r=4, style=style))
        if all(abs(at - other) >= _LABEL_WIDTH for other in labelled):
            labelled.append(at)
            label = f"{trial.value:,}"
            shapes.append(element("text", label, x=at, y=_FLOOR + 18, text_anchor="middle"))
    box, description = f"0 0 {_WIDTH} {_HEIGHT}", f"Memory needed for each value of {name}"
    return element("svg", *shapes, *marks, viewBox=box, role="img", aria_label=description)
