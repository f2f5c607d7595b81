// The table of all samples, their pictures, and what the user has done with them.

const KEPT_TILES = 1500;
const [NO_LABEL, CONTRADICTED] = [-1, -2];
const ARRAYS = { int32: Int32Array, float32: Float32Array };

function decoded({ type, bytes }) {
  const text = atob(bytes);
  const buffer = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) buffer[place] = text.charCodeAt(place);
  return new ARRAYS[type](buffer.buffer);
}

class Samples {
  constructor(app) {
    this.app = app;
    this.tiles = new Map();
    this.selection = new Set();
    this.notes = new Map(app.overview.notes?.map((note) => [note.row, note]));
  }

  async load() {
    this.loading ??= this.app.part("columns").then(({ arrays, files }) => {
      this.files = files;
      for (const [name, array] of Object.entries(arrays)) {
        this[name] = decoded(array);
      }
    });
    await this.loading;
    return this;
  }

  name(row) {
    return this.files?.[row] ?? `sample ${this.index[row]}`;
  }

  isWrong(row) {
    return this.label[row] !== this.predicted[row] || this.given?.[row] === CONTRADICTED;
  }

  // The label is left out where the whole view shares it.
  caption(row, sharedLabel) {
    const [label, predicted, note] = [this.label[row], this.predicted[row], this.notes.get(row)];
    const said = [
      note?.label && `now ${note.label}`,
      note?.mark,
      note?.name,
      this.value ? rounded(this.value[row]) : label !== sharedLabel && this.app.className(label),
      predicted !== label && `${this.app.words.instead} ${this.app.className(predicted)}`,
      this.given?.[row] === CONTRADICTED && this.app.words.wrong,
    ];
    return said.filter(Boolean).join(", ");
  }

  async tilesOf(rows) {
    const missing = rows.filter((row) => !this.tiles.has(row));
    if (missing.length) {
      const found = await this.app.host.request("tiles", { rows: missing });
      missing.forEach((row, place) => this.tiles.set(row, found[place]));
    }
    const tiles = rows.map((row) => this.tiles.get(row));
    for (const row of this.tiles.keys()) {
      if (this.tiles.size <= KEPT_TILES) break;
      this.tiles.delete(row);
    }
    return tiles;
  }

  async strip(rows, { heats = [], sharedLabel, captions = [] } = {}) {
    const [tiles] = await Promise.all([this.tilesOf(rows), this.load()]);
    const one = (row, place) => {
      const caption = [captions[place], this.caption(row, sharedLabel)].filter(Boolean).join(", ");
      const shown = figure(
        tiles[place] && { ...tiles[place], ...heats[place] },
        caption || h("span.file", {}, this.name(row).split("/").pop()),
        `/sample/${row}`,
      );
      shown.title = this.name(row);
      return shown;
    };
    return strip(rows.map(one));
  }

  select(rows, isSelected) {
    for (const row of rows) this.selection[isSelected ? "add" : "delete"](row);
    this.app.host.selected?.([...this.selection]);
  }

  async annotate(rows, changes) {
    const { request, isLive } = this.app.host;
    const said = isLive
      ? await request("annotate", { rows, ...changes })
      : "Noted on this page only. Export the list to keep it.";
    if (!isLive) window.onbeforeunload = (event) => event.preventDefault(); // until an export
    const indices = new Set(rows.map((row) => this.index[row])); // a sample's rows share its notes
    this.index.forEach((index, row) => {
      if (indices.has(index)) this.notes.set(row, { ...this.notes.get(row), ...changes });
    });
    return `${plural(indices.size, "sample")}: ${said}`;
  }

  async exportRows(rows) {
    const { x, y } = await this.coordinates();
    const name = (label) => (label >= 0 ? this.app.className(label) : "");
    const columns = {
      index: (row) => this.index[row],
      file: (row) => this.files && this.app.overview.root + this.files[row],
      label: (row) => name(this.label[row]),
      predicted: (row) => name(this.predicted[row]),
      ...(this.target && {
        target: (row) => this.target[row],
        is_contradicted: (row) => (this.given[row] === NO_LABEL ? "" : this.isWrong(row)),
      }),
      ...(this.value && { value: (row) => this.value[row] }),
      prototype: (row) => this.prototype[row],
      p_value: (row) => this.p_value[row],
      p_label_error: (row) => this.p_label_error[row],
      suggested: (row) => name(this.suggested[row]),
      map_x: (row) => x[row],
      map_y: (row) => y[row],
      mark: (row) => this.notes.get(row)?.mark,
      name: (row) => this.notes.get(row)?.name,
      new_label: (row) => this.notes.get(row)?.label,
    };
    if (!this.app.host.isLive) window.onbeforeunload = null;
    const getters = Object.values(columns);
    download("samples.csv", [
      Object.keys(columns),
      ...Array.from(rows, (row) => getters.map((get) => get(row))),
    ]);
  }

  coordinates() {
    this.map ??= this.app.part("map").then(({ x, y }) => ({ x: decoded(x), y: decoded(y) }));
    return this.map;
  }
}

// Text that a spreadsheet would run as a formula gets an apostrophe.
function csvCell(value) {
  if (typeof value === "number")
    return Number.isNaN(value) ? "" : Number.isInteger(value) ? value : +value.toPrecision(6);
  const text = String(value ?? "");
  return `"${(/^ *[=+\-@\t\r]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
}

function download(name, table) {
  const text = `\ufeff${table.map((row) => row.map(csvCell).join(",")).join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
