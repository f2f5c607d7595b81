// The frame around all pages, and moving between them.

const PAGES = {
  "": frontPage,
  finding: findingPage,
  class: classPage,
  factor: factorPage,
  samples: samplesPage,
  sample: samplePage,
  search: searchPage,
  review: reviewPage,
  new: newSamplePage,
  patch: patchPage,
};
const KEPT_PARTS = 200;

// A host gives `request(name, arguments)`, `isLive`, and a `history` of addresses.
class App {
  #parts = new Map();
  #leaving = [];
  #showing = [];
  #turn = 0;

  constructor(element, host) {
    this.host = host;
    this.root = element.attachShadow({ mode: "open" });
    this.main = h("main", { tabindex: -1 });
    this.notice = h("p.notice", { role: "alert", onclick: () => this.say("") });
    this.root.adoptedStyleSheets = [new CSSStyleSheet()];
    this.root.adoptedStyleSheets[0].replaceSync(STYLE);
    this.root.append(this.main, this.notice);
  }

  async start() {
    this.overview = await this.part("overview");
    this.words = this.overview.words ?? { one: "sample", many: "samples" };
    this.samples = new Samples(this);
    const oninput = () => {
      clearTimeout(this.typing);
      const search = () =>
        this.go(
          this.search.value ? `/search?${new URLSearchParams({ q: this.search.value })}` : "/",
          { stay: true, replace: this.address.startsWith("/search") },
        );
      this.typing = setTimeout(search, 250);
    };
    this.search = h("input", {
      type: "search",
      placeholder: "Search",
      "aria-label": "Search classes, factors and files",
      "data-key": "search",
      oninput,
    });
    const links = [
      link("/", "Overview"),
      this.overview.findings && link("/samples", capital(this.words.many)),
      this.host.isLive && this.overview.hasModel && link("/review", "New"),
    ];
    this.main.before(
      h(
        "nav",
        {},
        this.host.history.back && button("← Back", this.host.history.back),
        links,
        this.search,
      ),
    );
    this.root.addEventListener("click", (event) => {
      const target = event.target.closest("a[href^='#']");
      if (
        !target ||
        (this.host.history.hasAddresses && (event.ctrlKey || event.metaKey || event.shiftKey))
      )
        return;
      event.preventDefault();
      event.stopPropagation();
      target.focus({ preventScroll: true });
      this.go(target.getAttribute("href").slice(1), { stay: "stay" in target.dataset });
    });
    this.main.addEventListener("scrollend", () => this.remember());
    this.root.addEventListener("focusin", () => this.remember());
    this.host.history.listen(() => this.show());
    await this.show();
  }

  part(name) {
    if (!this.#parts.has(name)) {
      if (this.#parts.size > KEPT_PARTS) this.#parts.delete(this.#parts.keys().next().value);
      this.#parts.set(name, this.host.request("part", { name }));
      this.#parts.get(name).catch(() => this.#parts.delete(name));
    }
    return this.#parts.get(name);
  }

  className = (label) => this.overview.classes[label]?.name ?? "no class";
  counted = (count) => `${number(count)} ${count === 1 ? this.words.one : this.words.many}`;
  say = (text) => void (this.notice.textContent = text);
  complain = (error) => this.say(error.message);
  onLeaving = (undo) => this.#leaving.push(undo);
  onShowing = (draw) => this.#showing.push(draw);

  get address() {
    return this.host.history.address();
  }

  place() {
    const focused = this.root.activeElement;
    return {
      scroll: this.main.scrollTop,
      focus: focused?.dataset.key ?? focused?.getAttribute("href"),
    };
  }

  remember() {
    if (!this.isBusy) this.host.history.replace(this.address, this.place());
  }

  // Change the address to fit what is shown already.
  amend(address) {
    this.host.history.replace(address, this.place());
  }

  go(address, { stay = false, replace = false } = {}) {
    this.remember();
    if (!stay) this.say("");
    this.host.history[replace ? "replace" : "push"](address, stay ? this.place() : null);
    return this.show();
  }

  async show() {
    const turn = ++this.#turn;
    const [path, query] = this.address.split("?");
    const [, name, ...numbers] = path.split("/");
    const [earlier, place] = [this.#leaving.splice(0), this.host.history.place()];
    this.isBusy = true;
    this.main.ariaBusy = true;
    let page;
    try {
      if (!Object.hasOwn(PAGES, name ?? "")) throw new Error("There is no such page.");
      page = await PAGES[name ?? ""](this, numbers.map(Number), new URLSearchParams(query));
    } catch (error) {
      const said = error instanceof TypeError ? "There is no such page." : error.message;
      page = {
        title: "Not found",
        content: [
          h("h1", {}, "This cannot be shown"),
          h("p", {}, said),
          link("/", "To the overview"),
        ],
      };
      console.debug(error);
    }
    earlier.forEach((undo) => undo());
    if (turn !== this.#turn) return;
    this.main.replaceChildren(h("div.page", {}, page.content));
    this.host.history.name?.(`${page.title} · pcx`);
    if (this.root.activeElement !== this.search)
      this.search.value = new URLSearchParams(query).get("q") ?? "";
    const drawings = this.#showing.splice(0);
    drawings.forEach((draw) => draw()); // a grid must have its height before the scrolling
    this.main.scrollTop = place?.scroll ?? 0;
    drawings.forEach((draw) => draw());
    this.main.ariaBusy = null;
    await this.#restoreFocus(place?.focus, turn);
    if (turn === this.#turn) this.isBusy = false;
  }

  // What had the focus may be in a part that is still being loaded.
  async #restoreFocus(key, turn) {
    if (this.#turn > 1 || this.host.history.hasAddresses) {
      if (key !== "search") this.main.focus({ preventScroll: true });
    }
    for (let tries = 0; key && tries < 10 && turn === this.#turn; tries++) {
      const quoted = `"${CSS.escape(key)}"`;
      const target = this.root.querySelector(
        `[data-key=${quoted}], [href=${quoted}]:not([data-key])`,
      );
      if (target) return target.focus({ preventScroll: true });
      await new Promise((resolve) => setTimeout(resolve, 50));
    }
  }
}
