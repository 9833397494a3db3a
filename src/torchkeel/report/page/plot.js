// Draws the timeline: allocated memory in stacked layers, under the reserve and the limit.

const MARGIN = { left: 68, right: 8, top: 26, bottom: 48 };
const PHASE_COLOURS = {
  setup: "parameters",
  forward: "activations",
  backward: "gradients",
  optimizer: "optimizer_state",
};
const FAR_LIMIT = 4; // a limit this many times the reserve would flatten the plot, so it is only named

/** A round step, 1, 2 or 5 times a power of ten, that cuts `span` into at most `count` parts. */
function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= count);
}

/** A plan's limit is what the card has left beside its allowances. The verdict has those figures. */
const limitName = ({ isPlan, limit }) =>
  isPlan ? "the card's room for tensors" : `limit ${formatSize(limit)}`;

class Plot {
  constructor(timeline, floor) {
    Object.assign(this, {
      timeline,
      floor,
      trace: timeline.trace,
      right: MARGIN.left + timeline.width,
    });
    this.limit = timeline.isFollowing ? null : this.trace.device.limit;
    const { limit } = this;
    const highest = Math.max(...timeline.columns.map(({ reserved }) => reserved), 1024);
    this.ceiling = 1.04 * (limit > highest && limit < FAR_LIMIT * highest ? limit : highest);
  }

  x(tick) {
    const { positionOf, from, span, width } = this.timeline;
    return MARGIN.left + ((positionOf(tick) - from) / span) * width;
  }

  y(bytes) {
    return this.floor - (bytes / this.ceiling) * (this.floor - MARGIN.top);
  }

  draw() {
    this.context = freshContext(this.timeline.canvas);
    this.#axes();
    this.context.beginPath();
    this.context.rect(MARGIN.left, 0, this.timeline.width + 1, this.floor + MARGIN.bottom);
    this.context.clip();
    this.#layers();
    this.#phases();
    this.#steps();
    this.#limit();
    this.#marks();
  }

  #axes() {
    const { from, span, width, byTime } = this.timeline;
    for (
      let bytes = 0, step = 2 ** Math.ceil(Math.log2(this.ceiling / 7));
      bytes <= this.ceiling;
      bytes += step
    ) {
      const y = Math.round(this.y(bytes)) + 0.5;
      this.#line("rule", MARGIN.left, y, this.right, y);
      this.#text("quiet", formatSize(bytes).replace(/\.0+ /, " "), MARGIN.left - 8, y, "right");
    }
    const step = Math.max(roundStep(span, Math.max(width / 120, 1)), byTime ? 10 : 1);
    for (let position = Math.ceil(from / step) * step; position <= from + span; position += step) {
      const x = MARGIN.left + ((position - from) / span) * width;
      const label = byTime ? formatTime(position) : formatNumber(position);
      if (x < this.right - 28) this.#text("quiet", label, x, this.floor + 38, "center");
    }
    this.#text("quiet", byTime ? "time" : "event", 0, this.floor + 38, "left");
  }

  #layers() {
    const {
      context,
      timeline: { columns, layers, shown },
    } = this;
    const reserve = this.#outline(columns.map(({ reserved }) => reserved));
    context.globalAlpha = 0.1;
    this.#fillUnder(reserve, "reserved");
    context.globalAlpha = 1;
    const heights = columns.map(({ tick }) => shown[tick]);
    for (const { name, bytes } of [...layers].reverse()) {
      this.#fillUnder(this.#outline(heights), name);
      columns.forEach(({ tick }, column) => (heights[column] -= bytes[tick]));
    }
    Object.assign(context, { strokeStyle: colour("reserved"), lineWidth: 1.5 }).stroke(reserve);
  }

  #outline(heights) {
    const path = new Path2D();
    heights.forEach((bytes, column) => {
      path.lineTo(MARGIN.left + column, this.y(bytes));
      path.lineTo(MARGIN.left + column + 1, this.y(bytes));
    });
    return path;
  }

  #fillUnder(outline, name) {
    const area = new Path2D(outline);
    area.lineTo(this.right, this.floor);
    area.lineTo(MARGIN.left, this.floor);
    Object.assign(this.context, { fillStyle: colour(name) }).fill(area);
  }

  #phases() {
    const { context } = this;
    for (const [start, end, phase] of this.trace.device.runs) {
      const [left, right] = [
        Math.max(this.x(start), MARGIN.left),
        Math.min(this.x(end), this.right),
      ];
      if (!phase || right - left < 6) continue;
      Object.assign(context, { globalAlpha: 0.22, fillStyle: colour(PHASE_COLOURS[phase]) });
      context.fillRect(left, this.floor + 5, right - left - 1, 18);
      context.globalAlpha = 1;
      const fits = context.measureText(phase).width + 8 < right - left;
      if (fits) this.#text("ink", phase, (left + right) / 2, this.floor + 14.5, "center");
    }
  }

  #steps() {
    const { stepEnds, stepName } = this.trace.device;
    const visible = stepEnds
      .map((tick, step) => [Math.round(this.x(tick)) + 0.5, step + 1])
      .filter(([x]) => x >= MARGIN.left && x <= this.right + 1);
    const stride = Math.max(1, roundStep(visible.length || 1, this.timeline.width / 90));
    let taken = MARGIN.left;
    for (const [x, step] of visible.filter(([, step]) => step % stride === 0)) {
      this.#line("reserved", x, 2, x, this.floor, [2, 4]);
      if (x - taken > 64) this.#text("quiet", `${stepName} ${formatNumber(step)}`, x - 6, 9, "right");
      taken = x;
    }
  }

  #limit() {
    const { limit } = this;
    if (!limit) return;
    const label = limitName(this.trace.device);
    if (limit > this.ceiling)
      return this.#text("problem", `\u2191 ${label}`, MARGIN.left + 4, MARGIN.top, "left");
    const y = Math.round(this.y(limit)) + 0.5;
    this.#line("problem", MARGIN.left, y, this.right, y, [6, 4]);
    this.#text("problem", label, MARGIN.left + 4, y - 9, "left");
  }

  #marks() {
    const {
      context,
      trace,
      timeline: { tick, drag },
    } = this;
    const failures = new Set(trace.device.failures.map((failure) => Math.round(this.x(failure))));
    for (const x of failures) this.#line("problem", x, MARGIN.top - 8, x, this.floor, [], 2);
    if (tick <= trace.lastTick)
      this.#line("ink", this.x(tick), MARGIN.top - 8, this.x(tick), this.floor);
    const peakIsFailure = failures.has(Math.round(this.x(trace.peak.tick)));
    if (trace.peak.isInTrace && !peakIsFailure && !this.timeline.isFollowing)
      this.#flag("ink", `peak ${formatSize(trace.peak.bytes)}`, trace.peak.tick, 0);
    if (failures.size) this.#flag("problem", "out of memory", trace.device.failures.at(-1), 26);
    if (drag) {
      Object.assign(context, { globalAlpha: 0.2, fillStyle: colour("accent") });
      context.fillRect(MARGIN.left + drag[0], 0, drag[1] - drag[0], this.floor);
    }
  }

  #flag(name, label, tick, drop) {
    const { context } = this;
    const [x, y] = [this.x(tick), this.y(this.timeline.shown[tick])];
    if (x < MARGIN.left || x > this.right) return;
    const width = context.measureText(label).width + 14;
    const left = x + width + 10 < this.right ? x + 9 : x - 9 - width;
    const middle = Math.min(y + drop, this.floor - 12);
    context.beginPath();
    context.arc(x, y, 4, 0, 2 * Math.PI);
    context.roundRect(left, middle - 10, width, 20, 5);
    Object.assign(context, { fillStyle: colour(name) }).fill();
    this.#text("card", label, left + 7, middle + 0.5, "left");
  }

  #line(name, x1, y1, x2, y2, dashes = [], lineWidth = 1) {
    const context = Object.assign(this.context, { strokeStyle: colour(name), lineWidth });
    context.setLineDash(dashes);
    context.beginPath();
    context.moveTo(x1, y1);
    context.lineTo(x2, y2);
    context.stroke();
    context.setLineDash([]);
  }

  #text(name, text, x, y, textAlign) {
    Object.assign(this.context, { fillStyle: colour(name), textAlign }).fillText(text, x, y);
  }
}
