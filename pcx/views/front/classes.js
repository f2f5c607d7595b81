// The pages of one class, and of one of its factors.

const PROTOTYPES = "A prototype is one typical way in which the model recognises the class.";

const contextOf = (app, { context }) =>
  context == null ? "" : `${percent(context)} of it comes from outside the ${app.words.one}.`;

function examples(factor) {
  return strip(factor.examples.map(({ tile, row }) => figure(tile, "open", `/sample/${row}`)));
}

async function classPage(app, [label]) {
  const [page, entry] = [await app.part(`class/${label}`), app.overview.classes[label]];
  const findings = app.overview.findings.filter((finding) => finding.label === label);
  const factor = (each) =>
    h(
      "article",
      {},
      h(
        "h3",
        {},
        link(`/factor/${label}/${each.factor}`, each.title),
        ` ${percent(each.share)} `,
        bar(each.share),
        h("span.hint", {}, ` ${contextOf(app, each)}`),
      ),
      examples(each),
    );
  const concept = (each) => h("li", {}, `${each.title}: ${percent(each.share)} `, bar(each.share));
  const prototype = async (each, place) =>
    h(
      "article",
      {},
      h(
        "h3",
        {},
        link(`/samples?class=${label}&prototype=${place}`, each.title),
        ` ${percent(each.share)} of the ${app.words.many}`,
      ),
      each.description && h("p", {}, `It uses ${each.description}.`),
      await app.samples.strip(each.rows, { heats: each.heats, sharedLabel: label }),
    );
  const content = [
    h("h1", {}, entry.name),
    h(
      "p",
      {},
      link(`/samples?class=${label}`, `All ${app.counted(entry.samples)}`),
      entry.accuracy != null && [
        `, of which ${percent(entry.accuracy)} are ${app.words.right}`,
        entry.accuracy < 1 && [" (", link(`/samples?class=${label}&show=errors`, "errors"), ")"],
      ],
      ".",
    ),
    entry.isMinor && hint("These are too few for factors to say much."),
    findings.length > 0 && [
      h("h2", {}, "Findings"),
      h(
        "ul",
        {},
        findings.map((each) =>
          h(
            "li",
            {},
            link(`/finding/${each.number}`, `${each.number}. ${each.kind}`),
            ": ",
            each.sentence,
          ),
        ),
      ),
    ],
    page.factors.length > 0 && [
      h("h2", {}, "Factors"),
      hint(
        `${FACTORS} The pictures are cut down to where it shows most clearly. ${app.overview.names}`,
      ),
      page.factors.map(factor),
    ],
    page.concepts.length > 0 && [
      h("h2", {}, "Concepts"),
      hint(
        "The channels with the largest share of the evidence. With the model and its samples, this would show factors.",
      ),
      h("ul", {}, page.concepts.map(concept)),
    ],
    h("h2", {}, "Prototypes"),
    hint(
      page.prototypes.length
        ? `${PROTOTYPES} ${page.factors.length ? "Orange shows the evidence that sets it apart." : ""}`
        : `There are none, since no ${app.words.one} of this class is ${app.words.right}.`,
    ),
    await Promise.all(page.prototypes.map(prototype)),
    page.outliers.length > 0 && [
      h("h2", {}, "Outliers"),
      hint(
        `The strangest ${app.words.many} that the model gives this class. p is the share of ${app.words.many} that are at least as strange.`,
      ),
      await app.samples.strip(page.outliers, {
        sharedLabel: label,
        captions: page.outlierP.map((p) => `p ${chance(p)}`),
      }),
    ],
  ];
  return { title: entry.name, content };
}

async function factorPage(app, [label, place]) {
  const [page] = await Promise.all([app.part(`class/${label}`), app.samples.load()]);
  const factor = page.factors[place];
  const title = `${factor.title} of ${app.className(label)}`;
  const similar = (each) =>
    h(
      "li",
      {},
      link(`/class/${each.label}`, app.className(each.label)),
      ": ",
      link(`/factor/${each.label}/${each.factor}`, `factor ${each.factor}`),
      h("span.hint", {}, ` ${percent(each.cosine)} alike`),
    );
  const usage = (share, k) =>
    h(
      "li",
      {},
      link(`/samples?class=${label}&prototype=${k}`, page.prototypes[k].title),
      `: ${percent(share)} `,
      bar(share),
    );
  const content = [
    h("h1", {}, factor.title),
    h(
      "p",
      {},
      `It is ${percent(factor.share)} of the evidence for `,
      link(`/class/${label}`, app.className(label)),
      `. ${contextOf(app, factor)}`,
    ),
    hint(app.overview.names),
    examples(factor),
    h("h2", {}, "Other classes that use it"),
    factor.similar.length
      ? h("ul", {}, factor.similar.map(similar))
      : h("p", {}, "No other class has a factor like it."),
    factor.byPrototype.length > 1 && [
      h("h2", {}, "Its share in each prototype"),
      h("ul", {}, factor.byPrototype.map(usage)),
    ],
    h("h2", {}, `${capital(app.words.many)} that rely on it most`),
    hint("From the sample of the class that its factors were fitted on."),
    browser(app, () => factor.rows, { sharedLabel: label }),
  ];
  return { title, content };
}
