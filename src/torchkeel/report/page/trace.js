// One device's history, from page_data.py. Tick n is the state after n events, and a block is an
// index into the columns. It is live from its tick of birth until just before that of its death.

const ARRAY_TYPES = { B: Uint8Array, H: Uint16Array, I: Uint32Array, d: Float64Array };
const SMALL_POOL_LIMIT = 2 ** 20;

async function unpack([type, base64]) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ARRAY_TYPES[type](await new Response(stream).arrayBuffer());
}

function accumulate(values) {
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  return values;
}

class Trace {
  static async load(device) {
    const columns = Object.entries(device.columns).map(async ([name, packed]) => [
      name,
      await unpack(packed),
    ]);
    return new Trace(device, Object.fromEntries(await Promise.all(columns)));
  }

  constructor(device, { gaps, wait, life, linger, size, kind, origin, offset, stream }) {
    Object.assign(this, {
      device,
      life,
      linger,
      size,
      kind,
      origin,
      offset,
      stream,
      lastTick: device.events,
    });
    this.born = accumulate(new Uint32Array(wait));
    this.times = gaps.length ? new Float64Array(gaps.length + 1) : null;
    if (this.times) {
      this.times.set(gaps, 1);
      accumulate(this.times);
    }
    const frame = (index) => device.frames[index] ?? null;
    this.origins = device.origins.map(({ site, through, module, path }) => ({
      module,
      site: frame(site),
      through: frame(through),
      path: path.map(frame),
    }));
    [this.allocated] = this.series(1, () => 0);
    this.reserved = new Float64Array(this.lastTick + 2);
    for (const [, bytes, born, died] of device.reservations) {
      this.reserved[born] += bytes;
      this.reserved[died] -= bytes;
    }
    accumulate(this.reserved);
    this.peak = this.momentAt(device.peak.tick);
  }

  originOf(block) {
    return this.origins[this.origin[block]];
  }

  addressOf(offset) {
    return `0x${(BigInt(this.device.base) + BigInt(offset)).toString(16)}`;
  }

  /** For each of `count` groups, the bytes that its blocks hold at every tick. */
  series(count, groupOf) {
    const series = Array.from({ length: count }, () => new Float64Array(this.lastTick + 3));
    const { born, life, size } = this;
    for (let block = 0; block < born.length; block++) {
      const changes = series[groupOf(block)];
      changes[born[block]] += size[block];
      changes[born[block] + life[block]] -= size[block];
    }
    return series.map(accumulate);
  }

  momentAt(tick) {
    const [blocks, awaiting] = [[], []];
    const { born, life, linger } = this;
    for (let block = 0; block < born.length && born[block] <= tick; block++) {
      const died = born[block] + life[block];
      if (tick < died) blocks.push(block);
      else if (tick < died + linger[block]) awaiting.push(block);
    }
    const isInTrace = tick <= this.lastTick;
    const whole = this.tally(blocks);
    const reserved = isInTrace
      ? Math.max(this.reserved[tick], whole.bytes)
      : this.device.peak.reserved;
    return {
      ...whole,
      tick,
      isInTrace,
      awaiting,
      reserved,
      lines: this.group(blocks, (origin) => origin.site),
    };
  }

  tally(blocks) {
    const kinds = KINDS.map(() => 0);
    for (const block of blocks) kinds[this.kind[block]] += this.size[block];
    return { blocks, kinds, bytes: sum(kinds) };
  }

  /** Tallies of the blocks whose origins have the same key, largest first. */
  group(blocks, keyOf) {
    const groups = new Map();
    for (const block of blocks) {
      const key = keyOf(this.originOf(block));
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(block);
    }
    return Array.from(groups, ([key, members]) => ({ key, ...this.tally(members) })).sort(
      (a, b) => b.bytes - a.bytes,
    );
  }

  /** "backward, step 3, 1.2 s, event 8,041" */
  describe(tick) {
    if (tick > this.lastTick) return this.device.peak.when;
    const { runs, stepEnds } = this.device;
    const [, runEnd, phase] = runs[bisect(runs.length, (run) => runs[run][0] > tick) - 1];
    const step = bisect(stepEnds.length, (index) => stepEnds[index] >= tick);
    const parts = [
      tick <= runEnd && phase,
      step < stepEnds.length && `step ${formatNumber(step + 1)}`,
      this.times && formatTime(this.times[tick]),
      this.lastTick && `event ${formatNumber(tick)}`,
    ];
    return parts.filter(Boolean).join(", ");
  }

  /** The segments of a moment, in address order, each divided into blocks and free pieces. */
  segmentsAt({ tick, blocks, awaiting }) {
    const segments = [];
    for (const [start, bytes, born, died, stream, isExpandable] of this.device.reservations) {
      const last = segments.at(-1);
      if (tick < born || tick >= died || start < last?.end) continue;
      if (isExpandable && last?.isExpandable && last.end === start) last.end += bytes;
      else segments.push({ start, end: start + bytes, stream, isExpandable });
    }
    const sorted = blocks.concat(awaiting).sort((a, b) => this.offset[a] - this.offset[b]);
    const from = (offset) => bisect(sorted.length, (index) => this.offset[sorted[index]] >= offset);
    for (const segment of segments) {
      segment.pieces = this.#divide(
        segment,
        sorted.slice(from(segment.start), from(segment.end)),
        tick,
      );
    }
    return segments;
  }

  #divide(segment, blocks, tick) {
    const page =
      this.device.pages[blocks.every((block) => this.size[block] <= SMALL_POOL_LIMIT) ? 0 : 1];
    const pieces = [];
    let reached = segment.start;
    const extendTo = (end, state, block) => {
      if (end > reached) pieces.push({ start: reached, end: (reached = end), state, block, segment });
    };
    const freeUpTo = (end) => {
      const edge = (round, offset) => segment.start + round((offset - segment.start) / page) * page;
      if (segment.isExpandable && edge(Math.ceil, reached) < edge(Math.floor, end)) {
        extendTo(edge(Math.ceil, reached), "fragmented");
        extendTo(edge(Math.floor, end), "cached");
      }
      extendTo(end, "fragmented");
    };
    for (const block of blocks) {
      freeUpTo(this.offset[block]);
      const state =
        tick < this.born[block] + this.life[block] ? KINDS[this.kind[block]] : "awaiting";
      extendTo(this.offset[block] + this.size[block], state, block);
    }
    if (blocks.length) freeUpTo(segment.end);
    else extendTo(segment.end, "cached");
    return pieces;
  }
}
