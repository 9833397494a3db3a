// The top of the page: a failure, the devices side by side, the answer, and the findings.

const TOP_LINES = 6;
const TOP_CALLS = 3;

function showFailure(device, onInspect) {
  byId("failure").hidden = !device;
  if (!device) return;
  const { label, failure, findings, frames } = device;
  byId("failure-device").textContent = `Out of memory: ${label}`;
  const problems = findings.filter(({ level }) => level === "problem");
  fill(
    byId("failure-findings"),
    problems.map((finding) => findingCard(finding, () => onInspect())),
  );
  const lines = failure.lines.map((line) => ({ ...line, key: frames[line.site] ?? null }));
  fill(byId("failure-lines"), lineAmounts(lines, onInspect));
}

/** The largest of `lines`, each with a bar. `detail` gives what stands under the first. */
function lineAmounts(lines, onLine, detail = () => null) {
  const total = (some) => sum(some.map(({ bytes }) => bytes));
  const whole = total(lines);
  const row = (line, rank) => [
    h(
      "button.amount",
      { onclick: () => onLine(line.key) },
      amountCells(place(line.key), line.bytes, whole),
      kindBar(line.kinds, lines[0].bytes),
    ),
    rank === 0 && detail(line),
  ];
  const rest = lines.slice(TOP_LINES);
  return [
    lines.slice(0, TOP_LINES).map(row),
    rest.length && amount(h("span.quiet", {}, plural(rest.length, "other line")), total(rest), whole),
    !lines.length && h("p.empty", {}, "Nothing was allocated."),
  ];
}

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
      h("span", {}, device.label),
      h("span", {}, bar),
      h("b.number", {}, formatSize(sum(device.peak.kinds))),
      worst && h("span.worst", { style: `color: var(--${worst.level})` }, worst.title),
    );
  };
  fill(byId("devices"), devices.map(row));
}

function showAnswer(trace, onLine) {
  const { device, peak } = trace;
  fill(byId("source"), [h("bdi", { title: device.source }, device.source)]);
  byId("peak-title").textContent = device.peak.title;
  byId("peak-size").textContent = formatSize(peak.bytes);
  byId("peak-when").textContent = device.peak.when;
  fill(byId("peak-kinds"), [kindBar(peak.kinds, peak.bytes), kindAmounts(peak.kinds)]);

  // One line of a script may stand for a library's whole model, so name its largest parts.
  const calls = ({ blocks }) =>
    trace
      .group(blocks, (origin) => origin.through)
      .slice(0, TOP_CALLS)
      .filter(({ key, bytes }) => key?.owner === "library" && bytes * 20 >= peak.bytes)
      .map(({ key, bytes }) =>
        h("div.amount.call", {}, amountCells(["through ", place(key)], bytes, peak.bytes)),
      );
  fill(byId("peak-lines"), lineAmounts(peak.lines, onLine, calls));
  const fact = ([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value));
  fill(byId("facts"), Object.entries(factsOf(trace)).map(fact));
}

function factsOf({ device, allocated, lastTick, times, peak }) {
  // A plan's verdict has the card's memory and the headroom, with what lies outside the allocator.
  const limit = !device.isPlan && device.limit;
  const hasHeadroom = limit >= device.peakReserved && !device.failures.length;
  return {
    [lastTick ? "Peak reserved" : "Reserved"]: formatSize(device.peakReserved),
    Limit: limit && formatSize(limit),
    Headroom: limit && hasHeadroom && formatSize(limit - device.peakReserved),
    "Allocated at the end": lastTick && formatSize(allocated[lastTick]),
    [lastTick ? "Blocks at the peak" : "Blocks"]: formatNumber(peak.blocks.length),
    [device.stepsAreRecorded ? "Steps" : `Inferred ${device.stepName}s`]:
      device.stepEnds.length && formatNumber(device.stepEnds.length),
    Events: lastTick && formatNumber(lastTick),
    Duration: times && formatTime(times[lastTick]),
  };
}

function showFindings({ findings, frames }, onMoment, onLine) {
  const link = ([label, site]) =>
    h("button.link.code", { onclick: () => onLine(frames[site] ?? null) }, label);
  const others = findings.filter(({ level }) => level !== "problem");
  fill(
    byId("findings"),
    others.map((finding) => findingCard(finding, onMoment, link)),
  );
}

function findingCard({ level, title, text, tick, view, links }, onMoment, link) {
  // The lines that the text names become links, in the order in which it names them.
  const parts = [text];
  for (const each of links) {
    const rest = parts.pop();
    const at = rest.indexOf(each[0]);
    parts.push(...(at < 0 ? [rest] : [rest.slice(0, at), link(each), rest.slice(at + each[0].length)]));
  }
  return h(
    `article.${level}${{ problem: "", warning: ".card.tinted" }[level] ?? ".card"}`,
    { style: `--level: var(--${level})` },
    h(
      "h3",
      {},
      swatch(level),
      title,
      tick !== null && h("button.link", { onclick: () => onMoment({ tick, view }) }, "Inspect"),
    ),
    h("p", {}, parts.map((part) => (part instanceof Node ? part : withCode(part)))),
  );
}
