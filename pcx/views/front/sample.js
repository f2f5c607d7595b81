// The list of samples with its map, the page of one sample, and the review of new ones.

const ORDERS = {
  "": ["Data set order", null],
  strange: ["Strangest first", (s) => (a, b) => s.p_value[a] - s.p_value[b]],
  label: [
    "Most doubtful label first",
    (s) => (a, b) => (s.p_label_error[b] || 0) - (s.p_label_error[a] || 0),
  ],
};
const FILTERS = {
  "": ["Everything", () => true],
  errors: ["Wrong predictions", (s, row) => s.isWrong(row)],
  labels: ["Flagged labels", (s, row) => s.suggested[row] >= 0],
  noted: ["With your notes", (s, row) => s.notes.has(row)],
};
const ONLY_LIVE =
  "A report has heatmaps of some samples only. To explain any sample, use run.explore() or pcx explore.";
const SIBLINGS = 24;
const HEAT = "Orange speaks for the class, and blue against it.";

async function samplesPage(app, _, query) {
  const [samples, points] = await Promise.all([app.samples.load(), app.samples.coordinates()]);
  const [label, prototype] = ["class", "prototype"].map((key) =>
    query.get(key) ? +query.get(key) : null,
  );
  const [[, passes], [, order]] = [
    FILTERS[query.get("show") ?? ""],
    ORDERS[query.get("order") ?? ""],
  ];
  const isOfPrototype = (row) =>
    samples.predicted[row] === label && samples.prototype[row] === prototype;
  const isListed = (row) =>
    (label === null || samples.label[row] === label) &&
    (prototype === null || isOfPrototype(row)) &&
    passes(samples, row);
  const all = Array.from(samples.index.keys()).filter(isListed);
  if (order) all.sort(order(samples));

  const lasso = query.get("lasso")?.split("_").map(Number) ?? [];
  let rows = lasso.length ? within(lasso, all, points) : all;
  const list = browser(app, () => rows, { sharedLabel: label ?? undefined });
  const onLasso = (corners) => {
    rows = corners.length ? within(corners, all, points) : all;
    corners.length
      ? query.set("lasso", corners.map((value) => +value.toFixed(4)).join("_"))
      : query.delete("lasso");
    app.amend(`/samples?${query}`);
    list.refresh();
  };
  const choice = (key, title, options) => {
    const onchange = (event) => {
      event.target.value ? query.set(key, event.target.value) : query.delete(key);
      if (key === "class") query.delete("prototype");
      app.go(`/samples?${query}`, { stay: true });
    };
    const option = ([value, text]) =>
      h("option", { value, selected: `${value}` === (query.get(key) ?? "") }, text);
    return h("select", { "aria-label": title, "data-key": key, onchange }, options.map(option));
  };
  const named = (table) => Object.entries(table).map(([value, [text]]) => [value, text]);
  const classes = app.overview.classes.filter((entry) => entry.samples);
  const prototypes =
    label === null
      ? []
      : Array.from({ length: app.overview.classes[label].prototypes }, (_, k) => [
          k,
          `prototype ${k}`,
        ]);
  const legend =
    label === null
      ? classes.length <= 20
        ? classes.map((entry) => [entry.label, entry.name])
        : []
      : prototypes;
  const filters = named({ ...FILTERS, errors: [app.words.errors] });
  const many = capital(app.words.many);
  const title =
    label === null
      ? many
      : `${many} of ${app.className(label)}${prototype === null ? "" : `, prototype ${prototype}`}`;
  const content = [
    h("h1", {}, title),
    h(
      "div.tools",
      {},
      choice("class", "Class", [
        ["", "All classes"],
        ...classes.map((entry) => [entry.label, entry.name]),
      ]),
      prototypes.length > 1 &&
        choice("prototype", "Prototype", [["", "All prototypes"], ...prototypes]),
      choice("show", "Show", filters),
      choice("order", "Order", named(ORDERS)),
    ),
    sampleMap(app, all, points, label === null ? samples.label : samples.prototype, lasso, onLasso),
    h(
      "p.legend",
      {},
      legend.map(([group, text]) =>
        h("span", {}, h("i", { style: { background: colourOf(group) } }), text),
      ),
    ),
    hint(
      `${many} that the model sees alike lie close together; long distances mean little. Colours are ${label === null ? "classes" : "prototypes"}. Drag around some to list only those, and click to list all again.`,
    ),
    list,
  ];
  return { title, content };
}

// What Python says of one sample, whether from the training set or new.
async function details(app, found, tile) {
  const neighbours = await app.samples.strip(found.neighbours);
  const map = (each) =>
    figure({ ...(found.tile ?? tile), ...each.heat }, each.caption, each.address);
  return [
    found.sentences?.length > 0 && [
      h("h2", {}, "Why"),
      found.sentences.map((line) => h("p", {}, line)),
    ],
    found.maps.length > 0
      ? [
          h("h2", {}, "Where the evidence lies"),
          hint(HEAT),
          h("div.maps", {}, strip(found.maps.map(map))),
        ]
      : hint(found.note ?? ONLY_LIVE),
    found.neighbours.length > 0 && [h("h2", {}, `Nearest training ${app.words.many}`), neighbours],
  ];
}

async function samplePage(app, [row]) {
  const samples = await app.samples.load();
  const [[tile], label, predicted] = [
    await samples.tilesOf([row]),
    samples.label[row],
    samples.predicted[row],
  ];
  const [title, note, p] = [samples.name(row), samples.notes.get(row), samples.p_label_error[row]];
  const large = h("div.large", {}, picture(tile, tile ? title : "no picture"));
  const more = async () => {
    const found = await app.host.request("sample", { row });
    if (found.tile) large.replaceChildren(picture(found.tile, title));
    const findings = found.findings.map((place) =>
      link(`/finding/${place}`, `${place}. ${app.overview.findings[place - 1].kind}`),
    );
    return h(
      "div",
      {},
      findings.length > 0 && h("p", {}, "Findings with this sample: ", joined(findings), "."),
      await details(app, found, tile),
    );
  };
  const { rowsAreSamples } = app.overview;
  const isKnown = !rowsAreSamples && samples.given[row] !== NO_LABEL;
  const siblings = rowsAreSamples
    ? []
    : [...samples.index.keys()].filter((x) => x !== row && samples.index[x] === samples.index[row]);
  const about = facts([
    samples.value && ["Value", rounded(samples.value[row])],
    (rowsAreSamples || label !== predicted) && [
      "Label",
      link(`/class/${label}`, app.className(label)),
    ],
    [samples.value ? "Range" : "Predicted", link(`/class/${predicted}`, app.className(predicted))],
    isKnown && [`This ${app.words.one} is`, app.words[samples.isWrong(row) ? "wrong" : "right"]],
    samples.prototype[row] >= 0 && [
      "Nearest prototype",
      link(
        `/samples?class=${predicted}&prototype=${samples.prototype[row]}`,
        `prototype ${samples.prototype[row]}`,
      ),
    ],
    [
      "p-value",
      chance(samples.p_value[row]),
      `is the share of ${app.words.many} that are at least as strange.`,
    ],
    !Number.isNaN(p) && [
      "Chance that the label is wrong",
      percent(p),
      samples.suggested[row] >= 0 ? `It looks like ${app.className(samples.suggested[row])}.` : "",
    ],
    ["Data set index", `${samples.index[row]}`, siblings.length ? `target ${samples.target[row]}` : ""],
    [
      "Your notes",
      [note?.mark, note?.name, note?.label && `now ${note.label}`].filter(Boolean).join(", "),
    ],
  ]);
  const actions = annotation(
    app,
    () => [row],
    () => app.go(app.address, { stay: true, replace: true }),
  );
  return {
    title,
    content: [
      h("h1", {}, title),
      h("div.beside", {}, large, h("div", {}, about, actions)),
      whenSeen(app, h("div", {}, hint("Explaining…")), more),
      siblings.length > 0 && [
        h("h2", {}, `Other ${app.words.many} of this sample`),
        await samples.strip(siblings.slice(0, SIBLINGS)),
      ],
    ],
  };
}

// A sample in which the model finds nothing has only a name, which says so.
function verdict({ p_error, isOutlier, name, value }) {
  if (p_error == null) return name;
  const said = value == null ? name : rounded(value);
  return `${percent(p_error)} risk${isOutlier ? ", unusual" : ""}: ${said}`;
}

async function reviewPage(app) {
  const results = await app.host.request("review", {});
  const send = async (input) => {
    app.say("Predicting…");
    const added = await app.host.request("add", input).catch(app.complain);
    if (added)
      (app.say(""),
        app.go(added.length === 1 ? `/new/${added[0]}` : "/review", { replace: added.length > 1 }));
  };
  const read = (file) =>
    new Promise((resolve) =>
      Object.assign(new FileReader(), {
        onload: (event) => resolve({ name: file.name, content: event.target.result.split(",")[1] }),
      }).readAsDataURL(file),
    );
  const text = h("textarea", {
    "aria-label": "Texts, one on each line",
    placeholder: "Texts, one on each line",
    rows: 3,
  });
  const chooser = app.overview.isText
    ? [
        text,
        button("Predict", () =>
          send({ texts: text.value.split("\n").filter((line) => line.trim()) }),
        ),
      ]
    : app.overview.takesFiles &&
      h(
        "label",
        {},
        "Add images: ",
        h("input", {
          type: "file",
          multiple: true,
          accept: "image/*",
          onchange: async (event) =>
            send({ files: await Promise.all([...event.target.files].map(read)) }),
        }),
      );
  const cell = (place) =>
    h(
      "a.figure",
      { href: `#/new/${results[place].number}`, title: results[place].file },
      h("span.picture"),
      h("span.caption", {}, verdict(results[place])),
    );
  const fill = async (places) =>
    (
      await app.host.request("new_tiles", { numbers: places.map((place) => results[place].number) })
    ).map((tile) => picture(tile));
  const further = ["target", "value"].filter((key) => results.some((each) => each[key] != null));
  const keys = ["file", "name", "p_error", "p_value", "isOutlier", ...further];
  const table = () => [
    ["file", "predicted", "p_error", "p_value", "is_outlier", ...further],
    ...results.map((each) => keys.map((key) => each[key])),
  ];
  const content = [
    h("h1", {}, "New predictions"),
    hint(
      "The riskiest comes first. The risk is the chance that the prediction is wrong. “Unusual” means unlike the training samples.",
    ),
    h(
      "div.tools",
      {},
      chooser,
      results.length > 0 && button("Export list", () => download("predictions.csv", table())),
    ),
    !results.length &&
      hint(
        "You can also bring a whole batch: run.explore(data), or pcx explore RUN --review FOLDER.",
      ),
    grid(app, { count: () => results.length, cell, fill }),
  ];
  return { title: "New predictions", content };
}

async function newSamplePage(app, [place]) {
  const found = await app.host.request("new_sample", { number: place });
  const heading = h("h1", {}, found.file);
  const large = h("div.large", {}, picture(found.tile, found.file));
  if (found.p_error == null) {
    const said = `The model finds no ${app.words.one} here, so there is nothing to judge.`;
    return { title: found.file, content: [heading, h("p", {}, said), hint(app.words.caveat), large] };
  }
  const about = facts([
    found.value != null && ["Value", rounded(found.value)],
    [found.value == null ? "Predicted" : "Range", link(`/class/${found.label}`, found.name)],
    ["Risk", percent(found.p_error), "is the chance that this prediction is wrong."],
    ["Verdict", found.isOutlier ? "unusual:" : "ordinary", found.reason],
    [
      "p-value",
      chance(found.p_value),
      "is the share of ordinary samples that are at least as strange.",
    ],
  ]);
  return {
    title: found.file,
    content: [heading, h("div.beside", {}, large, about), await details(app, found)],
  };
}
