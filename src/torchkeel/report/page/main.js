// Joins the views. The flame graph, the table and the map all show the one chosen moment.

const report = JSON.parse(byId("data").textContent);
let latestChoice = null;
let timeline = null;

async function showDevice(index) {
  latestChoice = index;
  delete document.body.dataset.ready;
  const trace = await Trace.load(report.devices[index]);
  if (latestChoice !== index) return;
  document.querySelector("main").hidden = false;
  byId("history").hidden = !trace.lastTick;
  if (trace.device.title) document.title = trace.device.title;

  const before = timeline;
  timeline = new Timeline(trace, showMoment);
  // The ranks of one job have the same events, so the zoom is kept for comparing them.
  if (before?.trace.lastTick === trace.lastTick && !before.byTime)
    timeline.setView(before.from, before.span);
  const map = new SegmentMap(trace);
  const views = [new Flame(trace), new HolderTable(trace, followLine), map];

  function showMoment(tick) {
    const moment = trace.momentAt(tick);
    showMomentBar(trace, moment, showMoment);
    timeline.mark(tick);
    for (const view of views) view.show(moment);
  }

  function inspect({ tick, view }) {
    showMoment(tick);
    goTo(trace.lastTick ? view : "segments");
  }

  function inspectFailure(site) {
    if (site === undefined) return inspect(trace.device.findings[0]);
    showMoment(trace.device.failure.tick);
    followLine(site);
  }

  function followLine(site) {
    timeline.follow(site);
    goTo(trace.lastTick ? "timeline" : "filter");
  }

  // The failure may be another device's than the chosen one.
  const failed = trace.device.failure ? index : report.devices.findIndex((each) => each.failure);
  showFailure(report.devices[failed], (site) => {
    if (failed !== index) return showDevice(failed).then((shown) => shown?.inspectFailure(site));
    inspectFailure(site);
  });
  showDevices(report.devices, index, showDevice);
  showAnswer(trace, followLine);
  showFindings(trace.device, inspect, followLine);
  showMoment(trace.peak.tick);
  window.onresize = darkMode.onchange = () => {
    timeline.draw();
    map.draw();
  };
  document.body.dataset.ready = index;
  return { inspectFailure };
}

function showMomentBar(trace, { tick, bytes, reserved }, onMoment) {
  const { failures } = trace.device;
  const moments = {
    Peak: trace.peak.tick,
    ...(failures.length && { "Out of memory": failures.at(-1) }),
    End: trace.lastTick,
  };
  offerChoice(byId("moment-choice"), moments, tick, onMoment);
  byId("moment").hidden = !trace.lastTick && trace.peak.isInTrace;
  fill(byId("moment-text"), [
    h("b", {}, `${formatSize(bytes)} allocated`),
    ` of ${formatSize(reserved)} reserved`,
    h("span.quiet", {}, `\u2003${trace.describe(tick)}`),
  ]);
}

for (const button of document.querySelectorAll(".copyable button")) {
  button.hidden = !navigator.clipboard; // a click still selects the text
  button.onclick = async () => {
    await navigator.clipboard.writeText(button.previousSibling.textContent);
    button.textContent = "Copied";
  };
  button.onblur = () => (button.textContent = "Copy");
}

const darkMode = matchMedia("(prefers-color-scheme: dark)");
byId("device").hidden = !report.devices.length;
if (report.devices.length) showDevice(report.first);
