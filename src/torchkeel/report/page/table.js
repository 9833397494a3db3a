// A moment's holders: one row for each line, each call that it makes, or each block.

const FIRST_ROWS = 15;
const MORE_ROWS = 200;

class HolderTable {
  unit = "line";
  order = { column: "Held", sign: -1 };

  constructor(trace, onLine) {
    Object.assign(this, { trace, onLine });
    offerChoice(
      byId("table-rows"),
      { Lines: "line", Calls: "call", Blocks: "block" },
      this.unit,
      (unit) => {
        this.unit = unit;
        this.show(this.moment);
      },
    );
    byId("filter").value = "";
    byId("filter").oninput = () => this.#render(FIRST_ROWS);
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
      const calls = trace.group(blocks, (origin) => origin.through);
      if (this.unit === "call") return calls.map((call) => ({ site, through: call.key, ...call }));
      return { site, through: calls[0].key, otherCalls: calls.length - 1, blocks, ...line };
    };
    this.rows = moment.lines.flatMap(rowsOf);
    this.#render(FIRST_ROWS);
  }

  #columns() {
    const { trace, moment } = this;
    const largest = this.rows.reduce((most, { bytes }) => Math.max(most, bytes), 0);
    const kind = (row) => indexOfMax(row.kinds);
    const offset = (row) => trace.offset[row.blocks[0]];
    const through = ({ through, otherCalls }) =>
      through && [place(through), otherCalls && h("span.quiet", {}, ` +${otherCalls}`)];
    const last =
      this.unit === "block"
        ? {
            Address: {
              width: 160,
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
      Through: { key: (row) => sortable(row.through), cell: through },
      Kind: {
        width: 150,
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
      "": { width: 120, cell: (row) => kindBar(row.kinds, largest) },
    };
  }

  #render(count) {
    const columns = this.#columns();
    const { key } = columns[this.order.column] ?? columns.Held;
    const wanted = byId("filter").value.trim().toLowerCase();
    const words = ({ site, through, kinds }) =>
      `${site?.file} ${placeText(site)} ${through ? placeText(through) : ""} ${kindName(indexOfMax(kinds))}`;
    const rows = this.rows
      .filter((row) => !wanted || words(row).toLowerCase().includes(wanted))
      .map((row) => [key(row), row])
      .sort(([a], [b]) => this.order.sign * ((a > b) - (a < b)));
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
        rows.slice(0, count).map(([, row]) => this.#row(row, Object.values(columns))),
        !rows.length &&
          h(
            "tr",
            {},
            h("td.empty", { colspan: 7 }, wanted ? "Nothing matches." : "Nothing is allocated."),
          ),
      ),
    ]);
    Object.assign(byId("more"), {
      hidden: rows.length <= count,
      textContent: `Show more (${formatNumber(rows.length - count)} left)`,
      onclick: () => this.#render(count + MORE_ROWS),
    });
  }

  #header(name, { width, isNumber, key }, count) {
    const isSorted = name === this.order.column;
    const onclick = () => {
      this.order = { column: name, sign: isSorted ? -this.order.sign : isNumber ? -1 : 1 };
      this.#render(count);
      byId("holders").querySelector("[aria-sort] button").focus({ preventScroll: true });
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
      if (isOpen) element.nextSibling.remove();
      else element.after(h("tr.stack", {}, h("td", { colspan: columns.length }, this.#stack(row))));
    };
    const attributes = {
      tabindex: 0,
      onclick: toggle,
      onkeydown: ({ key }) => key === "Enter" && toggle(),
    };
    const element = h(
      "tr",
      attributes,
      columns.map(({ isNumber, cell }) => h(isNumber ? "td.number" : "td.clip", {}, cell(row))),
    );
    return element;
  }

  #stack({ site, blocks }) {
    const stacks = this.trace.group(blocks, (origin) => origin);
    const [{ key: origin, bytes }] = stacks;
    const frame = (each) =>
      h(
        each.owner === "user" ? "li.code" : "li.code.quiet",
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

function sortable(frame) {
  return frame ? `${frame.short}:${String(frame.line).padStart(10)} ${frame.name}` : "";
}
