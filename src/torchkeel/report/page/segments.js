// The reserved memory of a moment in address order, at one scale, wrapped like text.

const MAP = { rows: 9, rowHeight: 22, segmentGap: 5, minSegment: 4 };
const ROW_PITCH = MAP.rowHeight + 6;
const FREE_STATES = {
  cached: "cached: can be given back",
  fragmented: "fragmented: free, between live blocks",
  awaiting: "freed, waiting for another stream",
};

class SegmentMap {
  canvas = byId("segments");
  magnification = 1;
  isByStream = false;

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
    const colourings = { "By kind": false, "By stream": true };
    offerChoice(byId("segments-colour"), colourings, false, (isByStream) => {
      this.isByStream = isByStream;
      this.show(this.moment);
    });
    byId("segments-colour").hidden = trace.device.streams.length < 2;
    this.#listen();
  }

  show(moment) {
    this.moment = moment;
    this.segments = moment.isInTrace ? this.trace.segmentsAt(moment) : [];
    this.pieces = this.segments.flatMap(({ pieces }) => pieces);
    this.chosen = null;
    this.canvas.hidden = !this.pieces.length;
    const totals = new Map();
    for (const piece of this.pieces) {
      const byStream = this.isByStream && !FREE_STATES[piece.state];
      const stream = this.trace.stream[piece.block];
      piece.paint = byStream ? streamColour(stream) : piece.state;
      const name = byStream ? `on ${this.trace.device.streams[stream]}` : stateName(piece.state);
      if (!totals.has(name)) totals.set(name, { name, paint: piece.paint, bytes: 0 });
      totals.get(name).bytes += piece.end - piece.start;
    }
    const item = ({ name, paint, bytes }) =>
      entry(
        paint,
        [h("b", { "data-state": paint }, formatSize(bytes)), ` ${name}`],
        paint === "fragmented" ? ".hatched" : "",
      );
    fill(byId("segments-legend"), [...totals.values()].sort((a, b) => b.bytes - a.bytes).map(item));
    byId("segments-note").textContent = moment.isInTrace
      ? `${plural(this.segments.length, "segment")}, in address order`
      : "not known for a peak that has left the trace";
    this.draw();
  }

  draw() {
    const width = this.canvas.clientWidth;
    if (!width) return;
    this.canvas.style.height = `${Math.ceil(this.#layOut(width) / width) * ROW_PITCH}px`;
    const context = freshContext(this.canvas);
    const paints = { fragmented: hatching(context) };
    const paint = (from, to) => {
      for (let row = Math.floor(from / width); row * width < to; row++) {
        context.fillRect(from - row * width, row * ROW_PITCH, to - from, MAP.rowHeight);
      }
    };
    for (const { pieces, left } of this.segments) {
      // Pieces narrower than a pixel are passed over until one reaches into the next.
      let reached = left;
      for (const piece of pieces) {
        const to = Math.round(along(piece.segment, piece.end));
        if (to <= reached) continue;
        context.fillStyle = paints[piece.paint] ??= colour(piece.paint);
        paint(reached, to - (to - reached > 3 && piece !== pieces.at(-1) ? 0.6 : 0));
        reached = to;
      }
    }
    if (!this.chosen) return;
    const [from, to] = [this.chosen.start, this.chosen.end].map((at) => along(this.chosen.segment, at));
    Object.assign(context, { fillStyle: colour("ink"), globalAlpha: 0.6 });
    paint(from, Math.max(to, from + 2));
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

  #listen() {
    const { canvas } = this;
    canvas.onpointermove = canvas.onpointerdown = (event) => {
      const row = Math.floor(event.offsetY / ROW_PITCH);
      const pixel = row * canvas.clientWidth + event.offsetX;
      const piece = this.pieces.find(({ segment, end }) => along(segment, end) > pixel);
      if (piece?.segment.left <= pixel) this.#explain(event, piece);
      else hideTooltip();
    };
    canvas.onpointerleave = canvas.onblur = hideTooltip;
    const nextPiece = (step) => this.pieces[this.pieces.indexOf(this.chosen) + step];
    const nextSegment = (step) => this.segments[this.segments.indexOf(this.chosen?.segment) + step];
    canvas.onkeydown = keys({
      ArrowLeft: () => this.#choose(nextPiece(-1)),
      ArrowRight: () => this.#choose(nextPiece(1)),
      ArrowUp: () => this.#choose(nextSegment(-1)?.pieces[0]),
      ArrowDown: () => this.#choose(nextSegment(1)?.pieces[0]),
      Home: () => this.#choose(this.pieces[0]),
      End: () => this.#choose(this.pieces.at(-1)),
      Escape: hideTooltip,
    });
  }

  #choose(piece) {
    if (!piece) return;
    this.chosen = piece;
    this.draw();
    const { left, top, width } = this.canvas.getBoundingClientRect();
    const pixel = along(piece.segment, piece.start);
    const y = top + Math.floor(pixel / width) * ROW_PITCH;
    const clientY = clamp(y, innerHeight / 5, innerHeight - 6 * ROW_PITCH);
    scrollBy(0, y - clientY); // a magnified map is taller than the window
    const moved = this.canvas.getBoundingClientRect().top - top;
    this.#explain({ clientX: left + (pixel % width), clientY: y + moved + ROW_PITCH / 2 }, piece);
  }

  #explain(pointer, piece) {
    const [{ trace }, { segment }] = [this, piece];
    const origin = piece.block === undefined ? null : trace.originOf(piece.block);
    const bytes = segment.end - segment.start;
    const sort = segment.isExpandable ? "an expandable segment" : "a segment";
    const stream = trace.device.streams[origin ? trace.stream[piece.block] : segment.stream];
    showTooltip(
      pointer,
      amount(entry(piece.paint, stateName(piece.state)), piece.end - piece.start, bytes),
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

/** The pixel of an offset, along the one long line. */
const along = ({ left, start, scale }, offset) => left + (offset - start) * scale;
const stateName = (state) => FREE_STATES[state] ?? kindName(KINDS.indexOf(state));

function hatching(context) {
  const tile = h("canvas", { width: 5, height: 5 });
  const pen = tile.getContext("2d");
  Object.assign(pen, { fillStyle: colour("fragmented"), globalAlpha: 0.3 }).fillRect(0, 0, 5, 5);
  pen.globalAlpha = 1;
  for (let step = 0; step < 5; step++) pen.fillRect(step, 4 - step, 1, 1);
  return context.createPattern(tile, "repeat");
}
