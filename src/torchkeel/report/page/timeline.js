// The timeline: what it shows, and how it answers the mouse and fingers. plot.js draws it.
// Each column of pixels shows the fullest tick that falls in it, so no peak is lost at any zoom.

const KEY_PRESSES = 100; // to cross the view
const MIN_DRAG = 5;
const MIN_STEP_PIXELS = 12;

class Timeline {
  canvas = byId("timeline");
  drag = null;
  pointers = new Map(); // the column of each finger that is down

  constructor(trace, onMoment) {
    Object.assign(this, { trace, onMoment, tick: trace.peak.tick });
    const { kinds, bytes } = trace.peak;
    const colouring = kinds[KINDS.indexOf("unknown")] * 2 > bytes ? "line" : "kind";
    offerChoice(
      byId("timeline-colour"),
      { "By kind": "kind", "By line": "line" },
      colouring,
      (by) => this.colourBy(by),
    );
    offerChoice(byId("timeline-axis"), { Events: false, Time: true }, false, (byTime) =>
      this.setAxis(byTime),
    );
    byId("timeline-axis").hidden = !trace.times?.at(-1);
    this.#listen();
    this.layers = [];
    this.shown = trace.allocated;
    this.setAxis(false);
    this.colourBy(colouring);
  }

  colourBy(by) {
    const { trace } = this;
    this.isFollowing = false;
    if (by === "kind") {
      const layers = KINDS.map((name, kind) => ({ name, label: kindName(kind) }));
      // Unknown memory, which is the last kind, is mostly constant. So it goes at the bottom.
      layers.unshift(layers.pop());
      return this.#setLayers(layers, (block) => (trace.kind[block] + 1) % KINDS.length);
    }
    this.#colourLines(trace.peak.lines.slice(0, LINE_COLOURS).map(({ key }) => key));
  }

  /** Shows one line's memory alone, since a leak may be tiny beside the rest. */
  follow(site) {
    for (const button of byId("timeline-colour").children)
      button.setAttribute("aria-pressed", false);
    this.isFollowing = true;
    this.#colourLines([site]);
  }

  #colourLines(sites) {
    const layers = sites.map((site, index) => ({ name: `line-${index}`, label: placeText(site) }));
    const layerOf = this.trace.origins.map(({ site }) =>
      sites.includes(site) ? sites.indexOf(site) : sites.length,
    );
    this.#setLayers(
      [...layers, { name: "unknown", label: "other lines" }],
      (block) => layerOf[this.trace.origin[block]],
    );
  }

  #setLayers(layers, layerOf) {
    const series = this.trace.series(layers.length, layerOf);
    this.shown = this.isFollowing ? series[0] : this.trace.allocated;
    this.layers = layers
      .slice(0, this.isFollowing ? 1 : undefined)
      .map((layer, index) => ({ ...layer, bytes: series[index] }))
      .filter(({ bytes }) => bytes.some(Boolean));
    fill(byId("timeline-legend"), [
      this.layers.map(({ name, label }) => entry(name, label)),
      this.isFollowing
        ? h("span", {}, "alone, at its own scale. Choose By kind or By line to see all memory.")
        : [
            entry("reserved", "reserved", ".rule"),
            this.trace.device.limit && entry("problem", limitName(this.trace.device), ".rule.dashed"),
          ],
    ]);
    this.draw();
  }

  // A position is a tick or a time, whichever the axis shows.
  setAxis(byTime) {
    const { times, lastTick } = this.trace;
    const isZoomed = this.span < this.extent;
    const ends = isZoomed ? [this.from, this.from + this.span].map(this.tickAt) : null;
    this.byTime = byTime;
    this.positionOf = (tick) => (byTime ? times[tick] : tick);
    this.tickAt = (position) =>
      clamp(
        byTime ? bisect(times.length, (tick) => times[tick] > position) - 1 : Math.floor(position),
        0,
        lastTick,
      );
    this.extent = byTime ? times[lastTick] * 1.005 : lastTick + 1;
    const [from, to] = ends?.map(this.positionOf) ?? [0, this.extent];
    this.setView(from, to - from);
  }

  setView(from, span) {
    this.span = clamp(span, Math.min(8, this.extent), this.extent);
    this.from = clamp(from, 0, this.extent - this.span);
    byId("zoom-reset").disabled = this.span === this.extent;
    this.draw();
  }

  zoom(factor, about) {
    const marked = this.positionOf(this.tick);
    about ??=
      marked >= this.from && marked <= this.from + this.span ? marked : this.from + this.span / 2;
    if (factor > 1 || this.span > 8)
      this.setView(about - (about - this.from) * factor, this.span * factor);
  }

  mark(tick) {
    this.tick = tick;
    const position = this.positionOf(Math.min(tick, this.trace.lastTick));
    const isVisible = position >= this.from && position <= this.from + this.span;
    this.setView(isVisible ? this.from : position - this.span / 2, this.span);
  }

  draw() {
    const { clientWidth, clientHeight } = this.canvas;
    const width = clientWidth - MARGIN.left - MARGIN.right;
    if (width <= 0) return;
    this.width = width;
    this.columns = this.#sample();
    this.plot = new Plot(this, clientHeight - MARGIN.bottom);
    this.plot.draw();
    this.canvas.dataset.view = `${this.tickAt(this.from)}-${this.tickAt(this.from + this.span)}`;
  }

  #positionAt(column) {
    return this.from + (this.span * column) / this.width;
  }

  #sample() {
    const columns = [];
    for (let column = 0; column < this.width; column++) {
      const [first, last] = this.#ticksIn(column);
      const previous = columns.at(-1);
      const isSame = previous?.first === first && previous.last === last;
      columns.push(isSame ? previous : { first, last, ...this.#fullest(first, last) });
    }
    return columns;
  }

  /** Steps of a few pixels would draw as a comb, so a column takes such steps in whole. */
  #ticksIn(column) {
    const { stepEnds } = this.trace.device;
    const widened = (tick) => {
      const step = bisect(stepEnds.length, (index) => stepEnds[index] >= tick);
      if (step === 0 || step === stepEnds.length) return [tick, tick];
      const [start, end] = [stepEnds[step - 1], stepEnds[step]];
      const pixels = ((this.positionOf(end) - this.positionOf(start)) / this.span) * this.width;
      return pixels < MIN_STEP_PIXELS ? [start, end] : [tick, tick];
    };
    const [left, right] = [column, column + 1].map((edge) => this.tickAt(this.#positionAt(edge)));
    return [widened(left)[0], widened(right)[1]];
  }

  #fullest(first, last) {
    const { shown } = this;
    const reserved = this.isFollowing ? shown : this.trace.reserved;
    let [tick, most] = [first, 0];
    for (let each = first; each <= last; each++) {
      if (shown[each] > shown[tick]) tick = each;
      most = Math.max(most, reserved[each], shown[each]);
    }
    return { tick, reserved: most };
  }

  #listen() {
    const { canvas } = this;
    const columnOf = (event) => clamp(Math.floor(event.offsetX - MARGIN.left), 0, this.width - 1);
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, columnOf(event));
      this.drag = this.pointers.size === 1 ? [columnOf(event), columnOf(event)] : null;
    };
    canvas.onpointermove = (event) => {
      if (this.pointers.size === 2) return this.#pinch(event.pointerId, columnOf(event));
      if (this.pointers.size) this.pointers.set(event.pointerId, columnOf(event));
      if (!this.drag) return this.#explain(event, this.columns[columnOf(event)].tick);
      this.drag[1] = columnOf(event);
      hideTooltip();
      this.plot.draw();
    };
    canvas.onpointerup = (event) => {
      this.pointers.delete(event.pointerId);
      if (!this.drag) return;
      const [low, high] = this.drag.sort((a, b) => a - b);
      this.drag = null;
      if (high - low < MIN_DRAG) this.onMoment(this.columns[low].tick);
      else this.setView(this.#positionAt(low), this.#positionAt(high) - this.#positionAt(low));
    };
    canvas.onpointercancel = (event) => {
      this.pointers.delete(event.pointerId);
      this.drag = null;
    };
    canvas.onpointerleave = hideTooltip;
    canvas.onwheel = (event) => this.#scroll(event, this.#positionAt(columnOf(event)));
    canvas.ondblclick = byId("zoom-reset").onclick = () => this.setView(0, this.extent);
    const { lastTick, device } = this.trace;
    canvas.onkeydown = keys({
      ArrowLeft: (event) => this.#move(-1, event),
      ArrowRight: (event) => this.#move(1, event),
      PageUp: () => this.onMoment(device.stepEnds.findLast((end) => end < this.tick) ?? 0),
      PageDown: () => this.onMoment(device.stepEnds.find((end) => end > this.tick) ?? lastTick),
      Home: () => this.onMoment(0),
      End: () => this.onMoment(lastTick),
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
    });
    byId("zoom-in").onclick = () => this.zoom(1 / 2);
    byId("zoom-out").onclick = () => this.zoom(2);
  }

  /** By a share of the view, so that zooming in makes the keys finer. With Shift, by one event. */
  #move(sign, { shiftKey }) {
    const tick = Math.min(this.tick, this.trace.lastTick);
    const far = this.tickAt(this.positionOf(tick) + (sign * this.span) / KEY_PRESSES);
    const stride = shiftKey ? 1 : Math.max(1, sign * (far - tick));
    this.onMoment(clamp(tick + sign * stride, 0, this.trace.lastTick));
  }

  #pinch(moved, column) {
    const [left, right] = this.pointers.values();
    const [newLeft, newRight] = this.pointers.set(moved, column).values();
    const gap = (a, b) => Math.max(Math.abs(a - b), MIN_DRAG);
    this.zoom(gap(left, right) / gap(newLeft, newRight), this.#positionAt((left + right) / 2));
  }

  /** A touchpad's pinch or Ctrl zooms, and a sideways scroll pans. A plain scroll is left to the page. */
  #scroll(event, position) {
    if (event.ctrlKey || event.metaKey)
      this.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100), position);
    else if (Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    else this.setView(this.from + (this.span * event.deltaX) / this.width, this.span);
    event.preventDefault();
  }

  #explain(event, tick) {
    const { allocated, reserved } = this.trace;
    const layer = ({ name, label, bytes }) =>
      bytes[tick] && amount(entry(name, label), bytes[tick], allocated[tick]);
    showTooltip(
      event,
      h("p.quiet", {}, this.trace.describe(tick)),
      amount("Reserved", Math.max(reserved[tick], allocated[tick])),
      amount("Allocated", allocated[tick]),
      this.layers.map(layer).reverse(),
    );
  }
}
