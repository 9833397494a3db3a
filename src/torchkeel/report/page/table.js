// A moment's holders: one row for each line, each call that it makes, each module, or each block.

const FIRST_ROWS = 15;
const MORE_ROWS = 200;
const LARGEST_FIRST = { column: "Held", sign: -1 };

class HolderTable {
  unit = "line";
  order = LARGEST_FIRST;

  constructor(trace, onLine) {
    Object.assign(this, { trace, onLine });
    offerChoice(
      byId("table-rows"),
      {
        Lines: "line",
        Calls: "call",
        ...(trace.device.hasModules && { Modules: "module" }),
        Blocks: "block",
      },
      this.unit,
      (unit) => {
        this.unit = unit;
        this.show(this.moment);
      },
    );
    byId("filter").oninput = () => this.show(this.moment);
  }

  show(moment) {
    this.moment = moment;
    const { trace } = this;
    const rowsOf = ({ key: site, blocks, ...line }) => {
      if (this.unit === "block") {
        return blocks.map((block) => ({
          site,
          through: trace.originOf(block).through,
          ...trace.tally([block]),
        }));
      }
      if (this.unit === "module") {
        const modules = trace.group(blocks, (origin) => origin.module);
        return modules.map((each) => ({ site, module: each.key, ...each }));
      }
      const calls = trace.group(blocks, (origin) => origin.through);
      if (this.unit === "call") return calls.map((call) => ({ site, through: call.key, ...call }));
      return { site, through: calls[0].key, otherCalls: calls.length - 1, blocks, ...line };
    };
    // Blocks are filtered before they are grouped, so a row has only the bytes that match.
    const wanted = searchWords(byId("filter").value);
    const blocks = wanted.length ? moment.blocks.filter(this.#matcher(wanted)) : moment.blocks;
    this.rows = trace.group(blocks, (origin) => origin.site).flatMap(rowsOf);
    const [part, whole] = [trace.tally(blocks).bytes, moment.bytes].map(formatSize);
    byId("matched").textContent = wanted.length ? `${part} of ${whole} match` : "";
    this.#render(FIRST_ROWS);
  }

  #columns() {
    const { trace, moment } = this;
    const largest = this.rows.reduce((most, { bytes }) => Math.max(most, bytes), 0);
    const kind = (row) => indexOfMax(row.kinds);
    const offset = (row) => trace.offset[row.blocks[0]];
    const stream = (row) => trace.stream[row.blocks[0]];
    const module = (row) => row.module ?? "";
    const through = ({ through, otherCalls }) =>
      through && [place(through), otherCalls && h("span.quiet", {}, ` +${otherCalls}`)];
    const last =
      this.unit === "block"
        ? {
            Stream: {
              width: 220,
              key: stream,
              cell: (row) => entry(streamColour(stream(row)), trace.device.streams[stream(row)]),
            },
            Address: {
              width: 146,
              isNumber: true,
              key: offset,
              cell: (row) => h("span.code", {}, trace.addressOf(offset(row))),
            },
          }
        : {
            Blocks: {
              width: 84,
              isNumber: true,
              key: (row) => row.blocks.length,
              cell: (row) => formatNumber(row.blocks.length),
            },
          };
    return {
      Line: { key: (row) => sortable(row.site), cell: (row) => place(row.site) },
      ...(this.unit === "module"
        ? { Module: { key: module, cell: module } }
        : { Through: { key: (row) => sortable(row.through), cell: through } }),
      Kind: {
        width: 170,
        key: (row) => kindName(kind(row)),
        cell: (row) => entry(KINDS[kind(row)], kindName(kind(row))),
      },
      ...last,
      Held: {
        width: 96,
        isNumber: true,
        key: (row) => row.bytes,
        cell: (row) => h("b", {}, formatSize(row.bytes)),
      },
      Share: {
        width: 72,
        isNumber: true,
        key: (row) => row.bytes,
        cell: (row) => formatShare(row.bytes, moment.bytes),
      },
      ...(this.unit !== "block" && { "": { width: 120, cell: (row) => kindBar(row.kinds, largest) } }),
    };
  }

  #render(count) {
    const columns = this.#columns();
    if (!columns[this.order.column]) this.order = LARGEST_FIRST;
    const { key } = columns[this.order.column];
    const rows = this.rows
      .map((row) => [key(row), row])
      .sort(([a, one], [b, other]) => this.order.sign * ((a > b) - (a < b)) || other.bytes - one.bytes);
    fill(byId("holders"), [
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          Object.entries(columns).map((column) => this.#header(...column, count)),
        ),
      ),
      h(
        "tbody",
        {},
        rows.slice(0, count).map(([, row]) => this.#row(row, Object.entries(columns))),
        !rows.length &&
          h(
            "tr",
            {},
            h("td.empty", { colspan: 8 }, this.moment.bytes ? "Nothing matches." : "Nothing is allocated."),
          ),
      ),
    ]);
    Object.assign(byId("more"), {
      hidden: rows.length <= count,
      textContent: `Show more (${formatNumber(rows.length - count)} left)`,
      onclick: () => {
        this.#render(count + MORE_ROWS);
        byId("holders").tBodies[0].rows[count].focus({ preventScroll: true });
      },
    });
  }

  /** Tests a block's kind, stream and module, its line, and all that the line calls. */
  #matcher(wanted) {
    const { trace } = this;
    // A kind's name means that kind, and not a file such as activations.py.
    const kind = report.kindNames.findIndex((name) => `${searchWords(name)}` === `${wanted}`);
    if (kind >= 0) return (block) => trace.kind[block] === kind;
    const hasFolder = wanted.some((word) => word.includes("/"));
    const textOf = (frame) => `${placeText(frame)} ${hasFolder && frame ? `${frame.file}:${frame.line}` : ""}`;
    // Line 4 is not line 42.
    const has = (word) => (each) => (/:\d+$/.test(word) ? each.endsWith(word) : each.includes(word));
    const matches = (block) => {
      const { site, through, module, path } = trace.originOf(block);
      const frames = [site, through ?? site, ...path.slice(path.lastIndexOf(site))];
      const about = [module, kindName(trace.kind[block]), trace.device.streams[trace.stream[block]]];
      const words = searchWords([...frames.map(textOf), ...about].join(" "));
      return wanted.every((word) => words.some(has(word)));
    };
    const known = {};
    return (block) =>
      (known[[trace.origin[block], trace.kind[block], trace.stream[block]]] ??= matches(block));
  }

  #header(name, { width, isNumber, key }, count) {
    const isSorted = name === this.order.column;
    const onclick = () => {
      this.order = { column: name, sign: isSorted ? -this.order.sign : isNumber ? -1 : 1 };
      this.#render(count);
    };
    const attributes = {
      style: width ? `width: ${width}px` : null,
      "aria-sort": isSorted ? (this.order.sign > 0 ? "ascending" : "descending") : null,
    };
    return h(
      isNumber ? "th.number" : "th",
      key ? { ...attributes, onclick } : attributes,
      key && h("button", {}, name),
    );
  }

  #row(row, columns) {
    const toggle = () => {
      const isOpen = element.getAttribute("aria-expanded") === "true";
      element.setAttribute("aria-expanded", !isOpen);
      if (isOpen) return element.nextSibling.remove();
      const stack = h("div", {}, this.#stack(row));
      element.after(h("tr.stack", {}, h("td", { colspan: columns.length }, stack)));
      const [list, site] = [stack.querySelector("ol"), stack.querySelector(".site")];
      if (site) list.scrollTop = site.offsetTop - list.clientHeight / 2;
    };
    const onkeydown = keys({ Enter: toggle, " ": toggle });
    const element = h(
      "tr",
      { tabindex: 0, "aria-expanded": false, onclick: toggle, onkeydown },
      columns.map(([name, { isNumber, cell }]) =>
        h(isNumber ? "td.number" : "td", { "data-title": name }, cell(row)),
      ),
    );
    return element;
  }

  #stack({ site, blocks }) {
    const stacks = this.trace.group(blocks, (origin) => origin);
    const [{ key: origin, bytes }] = stacks;
    const frame = (each) =>
      h(
        each === site ? "li.code.site" : each.owner === "user" ? "li.code" : "li.code.quiet",
        {},
        each.file && `${each.file}:${each.line} in `,
        each.name,
      );
    const which = stacks.length > 1 ? `The largest of ${stacks.length} stacks` : "Its stack";
    return [
      origin.path.length &&
        h("p", {}, `${which} holds ${formatSize(bytes)}. Most recent call last:`),
      h("ol", {}, origin.path.map(frame)),
      this.trace.lastTick &&
        h("button.link", { onclick: () => this.onLine(site) }, "Follow this line on the timeline"),
    ];
  }
}

/** Takes a line as the cards and the terminal write it: "train.py:7 (main)", "train.py:7 in main". */
function searchWords(text) {
  const words = text.normalize().toLowerCase().split(/[\s(),_]+/);
  return words.filter((word) => word && word !== "in");
}

function sortable(frame) {
  return frame ? `${frame.short}:${String(frame.line).padStart(10)} ${frame.name}` : "";
}
