// The reserved memory of a moment in address order, at one scale, wrapped like text.

const MAP = { rows: 9, rowHeight: 22, rowGap: 6, segmentGap: 5, minSegment: 4 };
const FREE_STATES = {
  cached: "cached: can be given back",
  fragmented: "fragmented: free, between live blocks",
  awaiting: "freed, waiting for another stream",
};

class SegmentMap {
  canvas = byId("segments");
  magnification = 1;

  constructor(trace) {
    this.trace = trace;
    offerChoice(
      byId("segments-zoom"),
      { "1\u00d7": 1, "4\u00d7": 4, "16\u00d7": 16 },
      1,
      (magnification) => {
        this.magnification = magnification;
        this.draw();
      },
    );
    this.canvas.onpointermove = (event) => this.#explain(event);
    this.canvas.onpointerleave = hideTooltip;
  }

  show(moment) {
    this.segments = moment.isInTrace ? this.trace.segmentsAt(moment) : [];
    const totals = {};
    for (const { state, start, end } of this.segments.flatMap(({ pieces }) => pieces)) {
      totals[state] = (totals[state] ?? 0) + end - start;
    }
    const item = (state) =>
      totals[state] &&
      entry(
        state,
        [h("b", { "data-state": state }, formatSize(totals[state])), ` ${stateName(state)}`],
        state === "fragmented" ? ".hatched" : "",
      );
    fill(byId("segments-legend"), [...KINDS, ...Object.keys(FREE_STATES)].map(item));
    byId("segments-note").textContent = moment.isInTrace
      ? `${plural(this.segments.length, "segment")}, in address order`
      : "not known for a peak that has left the trace";
    this.draw();
  }

  draw() {
    const width = this.canvas.clientWidth;
    if (!width) return;
    const rowPitch = MAP.rowHeight + MAP.rowGap;
    this.canvas.style.height = `${Math.ceil(this.#layOut(width) / width) * rowPitch}px`;
    const context = freshContext(this.canvas);
    const paints = Object.fromEntries(
      [...KINDS, ...Object.keys(FREE_STATES)].map((state) => [state, colour(state)]),
    );
    paints.fragmented = hatching(context);
    const paint = (from, to) => {
      for (let row = Math.floor(from / width); row * width < to; row++) {
        context.fillRect(from - row * width, row * rowPitch, to - from, MAP.rowHeight);
      }
    };
    for (const { pieces, start, left, scale } of this.segments) {
      // Pieces narrower than a pixel are passed over until one reaches into the next.
      let reached = left;
      for (const piece of pieces) {
        const to = Math.round(left + (piece.end - start) * scale);
        if (to <= reached) continue;
        context.fillStyle = paints[piece.state];
        paint(reached, to - (to - reached > 3 && piece !== pieces.at(-1) ? 0.6 : 0));
        reached = to;
      }
    }
  }

  /** Places the segments along one long line, and returns its length in pixels. */
  #layOut(width) {
    const { segments } = this;
    const length = width * MAP.rows * this.magnification;
    const crowding = Math.min(
      1,
      length / 2 / (segments.length * (MAP.segmentGap + MAP.minSegment)),
    );
    const room = length - segments.length * (MAP.segmentGap + MAP.minSegment) * crowding;
    const scale = room / sum(segments.map(({ start, end }) => end - start));
    let reached = 0;
    for (const segment of segments) {
      const bytes = segment.end - segment.start;
      const pixels = Math.max(bytes * scale || 0, MAP.minSegment * crowding);
      Object.assign(segment, { left: Math.round(reached), scale: pixels / bytes });
      reached += pixels + MAP.segmentGap * crowding;
    }
    return Math.min(reached, length);
  }

  #explain(event) {
    const { segments, trace } = this;
    const along =
      Math.floor(event.offsetY / (MAP.rowHeight + MAP.rowGap)) * this.canvas.clientWidth +
      event.offsetX;
    const segment = segments[bisect(segments.length, (index) => segments[index].left > along) - 1];
    const offset = segment && segment.start + (along - segment.left) / segment.scale;
    const piece = segment?.pieces.find(({ end }) => end > offset);
    if (!piece) return hideTooltip();
    const origin = piece.block === undefined ? null : trace.originOf(piece.block);
    const bytes = segment.end - segment.start;
    const sort = segment.isExpandable ? "an expandable segment" : "a segment";
    const stream = trace.device.streams[origin ? trace.stream[piece.block] : segment.stream];
    showTooltip(
      event,
      amount(entry(piece.state, stateName(piece.state)), piece.end - piece.start, bytes),
      origin && [
        h("p", {}, place(origin.site)),
        origin.through && h("p.quiet", {}, `through ${placeText(origin.through)}`),
      ],
      h(
        "p.quiet",
        {},
        `at ${trace.addressOf(piece.start)}, on ${stream}, in ${sort} of ${formatSize(bytes)}`,
      ),
    );
  }
}

const stateName = (state) => FREE_STATES[state] ?? kindName(KINDS.indexOf(state));

function hatching(context) {
  const tile = h("canvas", { width: 5, height: 5 });
  const pen = tile.getContext("2d");
  Object.assign(pen, { fillStyle: colour("fragmented"), globalAlpha: 0.3 }).fillRect(0, 0, 5, 5);
  pen.globalAlpha = 1;
  for (let step = 0; step < 5; step++) pen.fillRect(step, 4 - step, 1, 1);
  return context.createPattern(tile, "repeat");
}
