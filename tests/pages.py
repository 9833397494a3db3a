"""What must hold on every page, in a browser."""

PHONE = {"width": 390, "height": 700}

_CONTROLS = """() => {
    const all = document.querySelectorAll("button:enabled, input, select, summary, [tabindex]");
    window.controls = [...all].filter((each) => each.checkVisibility());
    window.visits = [];
    // The top of each control must be on the screen, with nothing over it.
    onkeyup = ({ key, target }) => {
        if (key !== "Tab") return;
        const { left, top, width, height } = target.getClientRects()[0];
        const seen = document.elementFromPoint(left + width / 2, top + Math.min(height / 2, 9));
        visits.push(target.contains(seen) ? controls.indexOf(target) : target.outerHTML);
    };
    controls[0]?.focus();
    return controls.map((each) => each.id || each.textContent);
}"""


def focused(page):
    return page.evaluate("document.activeElement.id")


def tab_through(page):
    """Tab visits each control in order, and Shift+Tab does so backwards. Returns their names."""
    names = page.evaluate(_CONTROLS)
    for key in ("Tab", "Shift+Tab"):
        for _ in names[1:]:
            page.keyboard.press(key)
    order = list(range(len(names)))
    assert page.evaluate("visits") == order[1:] + order[-2::-1]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "`" not in page.inner_text("body")
    return names
