// The front page, and the page of one finding.

const KINDS = {
  shortcut: "Something was added to these samples, and the model relies on it.",
  "unused artifact":
    "Something was added to these samples. This model ignores it, but the next may not.",
  "distinct group": "These samples look different, in a way that could not be tested.",
  context: "The surroundings count as evidence for the class.",
  mislabelled: "These labels are probably wrong.",
  duplicates: "The same sample occurs more than once.",
  "test leak": "These samples also occur in the test set.",
  outliers: "A small group that is unlike its class.",
  "weak slice": "A kind of sample on which the model fails more often.",
  "shared strategy": "Two classes are recognised by the same evidence.",
};
const FACTORS =
  "A factor is one part of the evidence for a class. Its percentage is its share of all that evidence.";
const FIRST_FINDINGS = 6;

const kindOf = (finding) => h("span.kind", { "data-kind": finding.kind }, finding.kind);

function findingCard(app, finding) {
  const pictures = async () => {
    const { rows, heats } = await app.part(`finding/${finding.number}`);
    return app.samples.strip(rows.slice(0, 8), { heats, sharedLabel: finding.label });
  };
  const title = link(
    `/finding/${finding.number}`,
    `${finding.number}. ${app.className(finding.label)}`,
  );
  const effect =
    finding.effect > 0.005 &&
    h("span.effect", {}, `turns ${percent(finding.effect)} of other samples`);
  return h(
    "article",
    {},
    h("h3", {}, title, " ", kindOf(finding), " ", effect),
    h("p", {}, finding.sentence),
    app.overview.hasPictures && whenSeen(app, h("div.later"), pictures),
    h(
      "a",
      { href: `#/finding/${finding.number}`, "data-key": `all ${finding.number}` },
      finding.size > 1 ? `All ${app.counted(finding.size)}` : `The ${app.words.one}`,
    ),
  );
}

// A factor brings its picture and address, and a built-in prototype only its number.
async function linked(app, { tile, caption, address, patch }) {
  if (patch == null) return figure(tile, caption, address);
  return figure((await app.part(`patch/${patch}`)).tile, caption, `/patch/${patch}`);
}

function classCard(app, entry) {
  const pictures = async () =>
    strip(
      await Promise.all((await app.part(`card/${entry.label}`)).map((each) => linked(app, each))),
    );
  const said = [
    entry.id,
    entry.samples != null && app.counted(entry.samples),
    entry.accuracy != null && `${percent(entry.accuracy)} ${app.words.right}`,
    entry.findings && plural(entry.findings, "finding"),
  ];
  const title = entry.samples ? link(`/class/${entry.label}`, entry.name) : entry.name;
  return h(
    "article.class",
    {},
    h("h3", {}, title, " ", h("span.hint", {}, said.filter(Boolean).join(" · "))),
    entry.hasCard && whenSeen(app, h("div.later"), pictures),
  );
}

async function frontPage(app, _, query) {
  const { overview } = app;
  const content = [
    h("h1", {}, overview.title),
    h(
      "p.hint",
      {},
      overview.lines.flatMap((line) => [line, h("br")]),
    ),
  ];
  if (overview.findings) {
    const shown = query.has("all") ? overview.findings : overview.findings.slice(0, FIRST_FINDINGS);
    content.push(
      h("h2", {}, "What may be wrong"),
      shown.length
        ? hint(
            "The most harmful comes first. Where an artifact has a place, the rest of the picture is dimmed.",
          )
        : h("p", {}, "No findings in what was checked."),
      shown.map((finding) => findingCard(app, finding)),
      shown.length < overview.findings.length &&
        h(
          "p",
          {},
          h(
            "a",
            { href: "#/?all", "data-stay": true },
            `Show all ${overview.findings.length} findings`,
          ),
        ),
      overview.scope.map((line) => hint(line)),
    );
  }
  if (overview.tree)
    content.push(h("h2", {}, "The tree"), h("ul.tree", {}, await branch(app, overview.tree, "")));
  const classes = overview.classes.filter((entry) => entry.samples || entry.hasCard);
  if (classes.length) {
    content.push(
      h("h2", {}, "What it has learned"),
      hint(overview.findings ? `${FACTORS} ${overview.names}` : ""),
      classes.filter((entry) => !entry.isMinor).map((entry) => classCard(app, entry)),
    );
  }
  const minor = classes.filter((entry) => entry.isMinor).sort((a, b) => b.samples - a.samples);
  if (minor.length) {
    const named = (entry) => [link(`/class/${entry.label}`, entry.name), ` (${entry.samples})`];
    content.push(
      h("h2", {}, `Classes with few usable ${app.words.many}`),
      h("p", {}, joined(minor.map(named))),
    );
  }
  return { title: overview.title, content };
}

async function findingPage(app, [place]) {
  const finding = app.overview.findings[place - 1];
  const [{ rows, heats, factors }] = await Promise.all([
    app.part(`finding/${place}`),
    app.samples.load(),
  ]);
  const title = `Finding ${place}: ${finding.kind} in ${app.className(finding.label)}`;
  const { label, other } = finding;
  const isArtifact = app.overview.rowsAreSamples && ["shortcut", "context"].includes(finding.kind);
  const content = [
    h("h1", {}, `Finding ${place} `, kindOf(finding)),
    hint(KINDS[finding.kind]),
    h("p", {}, finding.sentence),
    facts([
      ["Class", link(`/class/${label}`, app.className(label))],
      other != null && ["Other class", link(`/class/${other}`, app.className(other))],
      finding.effect != null && [
        "Effect",
        percent(Math.max(0, finding.effect)),
        "of other classes' samples go to this class when it is added to them.",
      ],
      finding.p != null && [
        "p-value",
        chance(finding.p),
        "The smaller, the less likely that chance alone made this finding.",
      ],
      factors.length && [
        "Factors",
        joined(factors.map((each) => link(`/factor/${label}/${each.factor}`, each.title))),
        "count more in these samples than in the rest.",
      ],
      finding.prototypes.length && [
        "Prototypes",
        joined(
          finding.prototypes.map((k) =>
            link(`/samples?class=${label}&prototype=${k}`, `prototype ${k}`),
          ),
        ),
        "consist mostly of these samples.",
      ],
      isArtifact && [
        "To remove it",
        h("code", {}, `run.correct(run.audit()[${place - 1}])`),
        `or: pcx revise RUN --finding ${place}`,
      ],
    ]),
    browser(app, () => rows, {
      sharedLabel: label,
      heats: new Map(heats.map((heat, k) => [rows[k], heat])),
    }),
  ];
  return { title, content };
}

// For models with built-in prototypes.
async function branch(app, node, turn) {
  const said = turn && h("span.hint", {}, `${turn} `);
  if (!node.children) return h("li", {}, said, h("strong", {}, node.caption));
  const sides = [
    await branch(app, node.children[1], "if present"),
    await branch(app, node.children[0], "if absent"),
  ];
  return h(
    "li",
    {},
    h(
      "details",
      { open: true },
      h("summary", {}, said, await linked(app, node)),
      h("ul", {}, sides),
    ),
  );
}

async function patchPage(app, [place]) {
  const { title, tile, lines } = await app.part(`patch/${place}`);
  return {
    title,
    content: [
      h("h1", {}, title),
      h("div.large", {}, picture(tile, title)),
      lines.map((line) => h("p", {}, line)),
    ],
  };
}

async function searchPage(app, _, query) {
  const words = (query.get("q") ?? "").trim();
  const has = (text) => text?.normalize().toLowerCase().includes(words.normalize().toLowerCase());
  const classes = app.overview.classes.filter(
    (entry) => (entry.samples || entry.hasCard) && (has(entry.name) || has(entry.id)),
  );
  const content = [h("h1", {}, `Search for “${words}”`)];
  if (classes.length)
    content.push(
      h("h2", {}, "Classes"),
      classes.map((entry) => classCard(app, entry)),
    );
  if (app.overview.findings && words) {
    const factorList = (found) =>
      h(
        "ul",
        {},
        found
          .slice(0, 40)
          .map((each) =>
            h(
              "li",
              {},
              link(`/factor/${each.label}/${each.factor}`, each.title),
              ` of ${app.className(each.label)} (${percent(each.share)})`,
            ),
          ),
      );
    const findings = app.overview.findings.filter((each) => has(each.kind));
    if (findings.length)
      content.push(
        h("h2", {}, "Findings"),
        findings.map((each) => findingCard(app, each)),
      );
    const named = app.overview.namedFactors.filter((each) => has(each.title));
    if (named.length) content.push(h("h2", {}, "Factors with that name"), factorList(named));
    if (app.overview.canSearch && app.host.isLive) {
      const nearest = async () => factorList(await app.host.request("search", { words }));
      content.push(
        h("h2", {}, "Factors that look most like it"),
        whenSeen(app, h("div", {}, hint("Searching…")), nearest),
      );
    }
    const { files } = await app.samples.load();
    const { notes, index } = app.samples;
    const isNoted = (row) => has(notes.get(row)?.mark) || has(notes.get(row)?.name);
    const isNamed = (row) => (files ? has(files[row]) : `${index[row]}` === words);
    const rows = [...index.keys()].filter((row) => isNamed(row) || isNoted(row));
    if (rows.length)
      content.push(
        h("h2", {}, "Samples with that name or note"),
        browser(app, () => rows),
      );
  }
  if (content.length === 1)
    content.push(h("p", {}, "No class, finding, factor or sample has that name."));
  return { title: `Search for ${words}`, content };
}
