// Small helpers. Text only ever enters the page as text nodes, so nothing in a snapshot is markup.

const KINDS = [
  "parameters",
  "gradients",
  "optimizer_state",
  "activations",
  "temporaries",
  "kv_cache",
  "cublas_workspace",
  "unknown",
];

const LINE_COLOURS = 8;

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const indexOfMax = (values) => values.indexOf(Math.max(...values));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const kindName = (kind) => report.kindNames[kind];
const formatNumber = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;

/** `h("td.code.quiet", {title}, ...children)`. Null and false children are left out. */
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replaces an element's children. The keyboard's focus stays at its place among them. */
function fill(element, children) {
  const controls = () => [...element.querySelectorAll("button, [tabindex]")];
  const focused = element.isConnected ? controls().indexOf(document.activeElement) : -1;
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  if (focused >= 0) controls()[focused]?.focus({ preventScroll: true });
  return element;
}

function formatSize(bytes) {
  let unit = "B";
  for (const prefix of "KMGTP") {
    if (bytes < 1023.5) break;
    [bytes, unit] = [bytes / 1024, `${prefix}iB`];
  }
  const digits = unit === "B" || bytes >= 99.95 ? 0 : bytes >= 9.995 ? 1 : 2;
  // Python rounds ties to even, and both write sizes on this page.
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `${bytes.toLocaleString("en-US", { ...options, roundingMode: "halfEven", useGrouping: false })} ${unit}`;
}

function formatShare(part, whole) {
  const percent = (100 * part) / (whole || 1);
  return percent > 0 && percent < 0.5 ? "<1%" : `${Math.round(percent)}%`;
}

function formatTime(microseconds) {
  if (microseconds < 1e6) return `${+(microseconds / 1e3).toFixed(2)} ms`;
  return `${+(microseconds / 1e6).toFixed(3)} s`;
}

const fileLine = (frame) => (frame.file ? `${frame.short}:${frame.line}` : "");
const placeText = (frame) =>
  frame ? `${fileLine(frame)} ${frame.name}`.trim() : "(no stack recorded)";

/** One run of inline text, so that it can be copied and searched. The file wraps, and is never cut. */
function place(frame) {
  if (!frame) return h("span.quiet", {}, placeText(frame));
  const name = h(frame.file ? "span.quiet.clip.function" : "span.clip.function", {}, frame.name);
  const parts = fileLine(frame).split(/(?<=\/)/).map((part) => [h("wbr", {}), part]);
  return h("span.code", { title: frame.file }, frame.file && [parts, " "], name);
}

/** The sentences mark commands with backticks. */
const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

function swatch(name, shape = "") {
  return h(`i.swatch${shape}`, { style: `background: var(--${name}); color: var(--${name})` });
}

const entry = (name, label, shape) => h("span.entry", {}, swatch(name, shape), h("span", {}, label));
const streamColour = (stream) => `line-${stream % LINE_COLOURS}`;

/** A bar divided by kind, in which `whole` bytes would fill the width. */
function kindBar(kinds, whole) {
  const part = (bytes, kind) =>
    bytes &&
    h("i", { style: `width: ${(100 * bytes) / whole}%; background: var(--${KINDS[kind]})` });
  return h("span.bar", {}, kinds.map(part));
}

function amountCells(label, bytes, whole) {
  const share = h("span.number.quiet", {}, whole ? formatShare(bytes, whole) : "");
  return [h("span", {}, label), h("b.number", {}, formatSize(bytes)), share];
}

const amount = (...cells) => h("div.amount", {}, amountCells(...cells));

function kindAmounts(kinds) {
  return kinds.map(
    (bytes, kind) => bytes && amount(entry(KINDS[kind], kindName(kind)), bytes, sum(kinds)),
  );
}

/** Fills an element with buttons for `options`, an object of labels and values. */
function offerChoice(element, options, chosen, onChoose) {
  const button = ([label, value]) => {
    const onclick = ({ target }) => {
      for (const each of element.children) each.setAttribute("aria-pressed", each === target);
      onChoose(value);
    };
    return h("button", { "aria-pressed": value === chosen, onclick }, label);
  };
  fill(element, Object.entries(options).map(button));
}

/** Answers the named keys. All others, and the browser's shortcuts, keep their usual meaning. */
const keys = (actions) => (event) => {
  if (!actions[event.key] || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  actions[event.key](event);
};

/** Takes the eye and the keyboard to a view. */
function goTo(id) {
  byId(id).focus({ preventScroll: true });
  byId(id).closest(".card").scrollIntoView({ behavior: "smooth" });
}

function showTooltip(event, ...children) {
  const tooltip = fill(byId("tooltip"), children);
  tooltip.hidden = false;
  tooltip.style.left = 0; // or the window's edge would squeeze it while we measure
  const { width, height } = tooltip.getBoundingClientRect();
  const left =
    event.clientX + 16 + width < innerWidth ? event.clientX + 16 : event.clientX - 16 - width;
  tooltip.style.left = `${Math.max(4, left)}px`;
  tooltip.style.top = `${clamp(event.clientY + 16, 4, innerHeight - height - 4)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

/** Clears a canvas, and returns a context that draws in CSS pixels at the screen's resolution. */
function freshContext(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `12px ${getComputedStyle(canvas).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}

/** The first index below `length` for which `isPast` holds, or `length`. */
function bisect(length, isPast) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
