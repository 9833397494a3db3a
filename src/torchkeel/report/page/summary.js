// The top of the page: the devices side by side, the answer, and the findings.

const TOP_LINES = 6;
const TOP_CALLS = 3;

function showDevices(devices, chosen, onChoose) {
  const select = fill(
    byId("device"),
    devices.map((device) => h("option", {}, device.label)),
  );
  select.selectedIndex = chosen;
  select.onchange = () => onChoose(select.selectedIndex);
  byId("comparison").hidden = devices.length === 1;
  const widest = Math.max(...devices.map((device) => device.peakReserved), 1);
  const row = (device, index) => {
    const bar = kindBar(device.peak.kinds, device.peakReserved);
    bar.style.width = `${(100 * device.peakReserved) / widest}%`;
    const [worst] = device.findings.filter(
      ({ level }) => level === "problem" || level === "warning",
    );
    return h(
      "button",
      { "aria-pressed": index === chosen, onclick: () => onChoose(index) },
      h("span.clip", { title: device.label }, device.label),
      h("span", {}, bar),
      h("b.number", {}, formatSize(sum(device.peak.kinds))),
      worst && h("span.clip", { style: `color: var(--${worst.level})` }, worst.title),
    );
  };
  fill(byId("devices"), devices.map(row));
}

function showAnswer(trace, onLine) {
  const { device, peak } = trace;
  byId("source").textContent = device.source;
  byId("peak-title").textContent = device.peak.title;
  byId("peak-size").textContent = formatSize(peak.bytes);
  byId("peak-when").textContent = device.peak.when;
  fill(byId("peak-kinds"), [kindBar(peak.kinds, peak.bytes), kindAmounts(peak.kinds)]);

  // One line of a script may stand for a library's whole model, so name its largest parts.
  const calls = (blocks) =>
    trace
      .group(blocks, (origin) => origin.through)
      .slice(0, TOP_CALLS)
      .filter(({ key, bytes }) => key?.owner === "library" && bytes * 20 >= peak.bytes)
      .map(({ key, bytes }) =>
        h("div.amount.call", {}, amountCells(["through ", place(key)], bytes, peak.bytes)),
      );
  const line = ({ key: site, bytes, kinds, blocks }, rank) => [
    h(
      "button.amount",
      { onclick: () => onLine(site) },
      amountCells(place(site), bytes, peak.bytes),
      kindBar(kinds, peak.lines[0].bytes),
    ),
    rank === 0 && calls(blocks),
  ];
  const rest = peak.lines.slice(TOP_LINES);
  const others = h("span.quiet", {}, plural(rest.length, "other line"));
  fill(byId("peak-lines"), [
    peak.lines.slice(0, TOP_LINES).map(line),
    rest.length && amount(others, sum(rest.map(({ bytes }) => bytes)), peak.bytes),
    !peak.lines.length && h("p.empty", {}, "Nothing was allocated."),
  ]);
  const fact = ([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value));
  fill(byId("facts"), Object.entries(factsOf(trace)).map(fact));
}

function factsOf({ device, allocated, lastTick, times, peak }) {
  const hasHeadroom = device.limit >= device.peakReserved && !device.failures.length;
  return {
    [lastTick ? "Peak reserved" : "Reserved"]: formatSize(device.peakReserved),
    Limit: device.limit && formatSize(device.limit),
    Headroom: device.limit && hasHeadroom && formatSize(device.limit - device.peakReserved),
    "Allocated at the end": lastTick && formatSize(allocated[lastTick]),
    [lastTick ? "Blocks at the peak" : "Blocks"]: formatNumber(peak.blocks.length),
    Steps: device.stepEnds.length && formatNumber(device.stepEnds.length),
    Events: lastTick && formatNumber(lastTick),
    Duration: times && formatTime(times[lastTick]),
  };
}

function showFindings(findings, onMoment) {
  const card = ({ level, title, text, tick }) =>
    h(
      `article.card.${level}`,
      { style: `--level: var(--${level})` },
      h(
        "h3",
        {},
        swatch(level),
        title,
        tick !== null && h("button.link", { onclick: () => onMoment(tick) }, "Inspect"),
      ),
      h("p", {}, text),
    );
  fill(byId("findings"), findings.map(card));
}
