// A grid of any length, which holds only the cells that are in sight.

const TALLEST = 8_000_000; // pixels; browsers cut off elements that are much taller

function grid(app, { count, cell, fill }) {
  const element = h("div.grid", { role: "list" });
  const shown = new Map();
  let layout = "";
  let timer;

  function draw() {
    const { isText } = app.overview;
    const columns = Math.max(
      1,
      Math.floor(element.clientWidth / (isText ? 250 : element.clientWidth < 500 ? 108 : 136)),
    );
    const width = element.clientWidth / columns;
    const height = (isText ? 112 : width - 8) + 48;
    const most = Math.min(count(), columns * Math.floor(TALLEST / height));
    element.style.height = `${Math.ceil(most / columns) * height}px`;
    if (layout !== (layout = `${columns} ${width}`)) clear();
    const above = app.main.getBoundingClientRect().top - element.getBoundingClientRect().top;
    const first = Math.max(0, Math.floor(above / height) - 2) * columns;
    const last = Math.min(
      most,
      (Math.ceil((above + app.main.clientHeight) / height) + 2) * columns,
    );
    for (const [place, each] of shown) {
      if (place < first || place >= last) shown.delete(place) && each.remove();
    }
    let previous = null;
    for (let place = first; place < last; place++) {
      if (!shown.has(place)) {
        const style = {
          left: `${(place % columns) * width}px`,
          top: `${Math.floor(place / columns) * height}px`,
          width: `${width - 8}px`,
        };
        shown.set(place, h("div.cell", { role: "listitem", style }, cell(place)));
        previous ? previous.after(shown.get(place)) : element.prepend(shown.get(place)); // in the order of the Tab key
      }
      previous = shown.get(place);
    }
    clearTimeout(timer);
    timer = setTimeout(load, 40); // cells that only scroll past are never loaded
  }

  async function load() {
    const waiting = [...shown].filter(([, each]) => !each.isAskedFor);
    if (!waiting.length) return;
    for (const [, each] of waiting) each.isAskedFor = true;
    const pictures = await fill(waiting.map(([place]) => place)).catch(app.complain);
    pictures?.forEach((made, place) =>
      waiting[place][1].querySelector(".picture").replaceWith(made),
    );
  }

  function clear() {
    shown.clear();
    element.replaceChildren();
  }

  const resizing = new ResizeObserver(() => requestAnimationFrame(draw));
  resizing.observe(app.main);
  app.main.addEventListener("scroll", draw, { passive: true });
  app.onShowing(draw);
  app.onLeaving(() => {
    resizing.disconnect();
    app.main.removeEventListener("scroll", draw);
  });
  return Object.assign(element, { refresh: () => (clear(), draw()) });
}

// Samples to look through, select, annotate and export. `rows` gives the present list.
function browser(app, rows, { sharedLabel, heats = new Map() } = {}) {
  const { samples } = app;
  // Nothing that is out of sight may be changed, so a selection holds only samples of this list.
  const keepListed = () => {
    if (!samples.selection.size) return;
    const listed = new Set(rows());
    samples.select(
      [...samples.selection].filter((row) => !listed.has(row)),
      false,
    );
  };
  keepListed();
  let anchor = null;
  const cell = (place) => {
    const row = rows()[place];
    const onclick = (event) => {
      const from = event.shiftKey && anchor !== null ? anchor : place;
      samples.select(
        rows().slice(Math.min(from, place), Math.max(from, place) + 1),
        event.target.checked,
      );
      anchor = place;
      update();
    };
    const name = samples.name(row);
    const caption = [h("span.file", {}, name.split("/").pop()), samples.caption(row, sharedLabel)];
    return [
      h(
        "a.figure",
        { href: `#/sample/${row}`, title: name },
        h("span.picture", { class: app.overview.isText ? "picture words" : null }),
        h("span.caption", {}, caption),
      ),
      h("input", {
        type: "checkbox",
        checked: samples.selection.has(row),
        "aria-label": `Select ${name}`,
        title: "Shift selects a range. Enter goes to the actions.",
        "data-row": row,
        onclick,
      }),
    ];
  };
  const fill = async (places) => {
    const some = places.map((place) => rows()[place]);
    const tiles = await samples.tilesOf(some);
    const withHeat = (row, place) =>
      tiles[place] && { ...tiles[place], ...(showsHeat?.checked && heats.get(row)) };
    return some.map((row, place) =>
      picture(withHeat(row, place), tiles[place] ? "" : "no picture"),
    );
  };
  const cells = grid(app, { count: () => rows().length, cell, fill });
  const showsHeat = heats.size
    ? h("input", { type: "checkbox", checked: true, onchange: () => cells.refresh() })
    : null;

  const counter = h("span", { role: "status" });
  const actions = annotation(
    app,
    () => [...samples.selection],
    () => cells.refresh(),
  );
  function update() {
    const { size } = samples.selection;
    counter.textContent = `${app.counted(rows().length)}${size ? `, ${number(size)} selected` : ""}`;
    actions.hidden = !size;
    for (const box of cells.querySelectorAll("input"))
      box.checked = samples.selection.has(+box.dataset.row);
  }
  const selectAll = () => (samples.selection.clear(), samples.select(rows(), true), update());
  const selectNone = () => (samples.select([...samples.selection], false), update());
  actions.append(
    button("Export selected", () => samples.exportRows([...samples.selection])),
    button("Select none", selectNone),
  );
  const tools = h(
    "div.tools",
    {},
    counter,
    button("Select all", selectAll),
    button("Export list", () => samples.exportRows(rows())),
    showsHeat && h("label", {}, showsHeat, " Show where"),
  );
  update();
  cells.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.checked) actions.querySelector("select").focus();
  });
  return Object.assign(h("section", {}, h("div.toolbar", {}, tools, actions), cells), {
    refresh: () => (keepListed(), cells.refresh(), update()),
  });
}

function annotation(app, rows, done) {
  const choice = (title, values) =>
    h(
      "select",
      { "aria-label": title },
      h("option", { value: "?" }, `${title}…`),
      h("option", { value: "" }, "(none)"),
      values.map((value) => h("option", { value: `=${value}` }, value)),
    );
  const mark = choice("Mark", ["valid", "spurious", "mislabelled"]);
  const label = choice(
    "Relabel",
    app.overview.classes.map((each) => each.name),
  );
  const name = h("input", {
    type: "text",
    placeholder: "Name",
    "aria-label": "Name",
    maxlength: 200,
    size: 12,
  });
  const onsubmit = async (event) => {
    event.preventDefault();
    const form = event.target;
    const changes = Object.entries({ mark, label })
      .filter(([, field]) => field.value !== "?")
      .map(([key, field]) => [key, field.value.slice(1)]);
    if (name.value) changes.push(["name", name.value]);
    if (!changes.length) return app.say("Choose a mark or a label, or type a name.");
    await app.samples.annotate(rows(), Object.fromEntries(changes)).then(app.say, app.complain);
    form.reset();
    done();
  };
  return h(
    "form.tools",
    { onsubmit },
    mark,
    app.overview.rowsAreSamples && label,
    name,
    h("button.main", { type: "submit" }, app.host.isLive ? "Save" : "Note"),
    !app.overview.rowsAreSamples && h("span.hint", {}, "This applies to the whole sample."),
  );
}
