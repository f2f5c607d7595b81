// The three places in which the app runs: a file, a local server and a notebook.

const browserHistory = {
  hasAddresses: true,
  address: () => location.hash.slice(1) || "/",
  place: () => history.state,
  push: (address, place) => history.pushState(place, "", `#${address}`),
  replace: (address, place) => history.replaceState(place, "", `#${address}`),
  listen: (show) => addEventListener("popstate", show),
  name: (title) => (document.title = title),
};

// A widget must leave the notebook's own address alone.
function ownHistory() {
  const entries = [{ address: "/" }];
  let show;
  return {
    address: () => entries.at(-1).address,
    place: () => entries.at(-1).place,
    push: (address, place) => entries.push({ address, place }),
    replace: (address, place) => (entries[entries.length - 1] = { address, place }),
    back: () => entries.length > 1 && entries.pop() && show(),
    listen: (listener) => (show = listener),
  };
}

// A page on disk may not fetch files, so parts that are not within it come as scripts.
function fileHost({ parts, folder, block }) {
  const waiting = new Map();
  window.pcxPart = (name, content) => waiting.get(name)?.resolve(content);
  const part = (name) => {
    if (name in parts || !folder) return Promise.resolve(parts[name]);
    if (!waiting.has(name)) {
      const promised = Promise.withResolvers();
      const script = h("script", {
        src: `${encodeURIComponent(folder)}/${name.replace("/", "-")}.js`,
      });
      script.onerror = () =>
        promised.reject(new Error(`This needs the folder ${folder} beside the page.`));
      promised.promise.catch(() => {}).then(() => (script.remove(), waiting.delete(name)));
      waiting.set(name, promised);
      document.head.append(script);
    }
    return waiting.get(name).promise;
  };
  const ofRows = async (kind, rows) => {
    const blocks = [...new Set(rows.map((row) => Math.floor(row / block)))];
    const found = new Map(
      await Promise.all(blocks.map(async (each) => [each, await part(`${kind}/${each}`)])),
    );
    return rows.map((row) => found.get(Math.floor(row / block))[row] ?? null);
  };
  const answers = {
    part: ({ name }) => part(name),
    tiles: ({ rows }) => ofRows("tiles", rows),
    sample: async ({ row }) => (await ofRows("details", [row]))[0],
  };
  return { history: browserHistory, request: async (name, values) => answers[name](values) };
}

function answered({ error, result }) {
  if (error) throw new Error(error);
  return result;
}

function serverHost() {
  const request = async (name, values) => {
    const options = {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ name, values }),
    };
    const response = await fetch("request", options).catch(() => {
      throw new Error("pcx explore has stopped. Start it again, and open the new address.");
    });
    return answered(await response.json());
  };
  return { history: browserHistory, isLive: true, request };
}

function widgetHost(model) {
  const waiting = new Map();
  model.on("msg:custom", (message) => {
    waiting.get(message.id)?.(message);
    waiting.delete(message.id);
  });
  const request = (name, values) => {
    const id = `${Math.random()}`; // several views of one widget all hear every answer
    const answer = new Promise((resolve) => waiting.set(id, resolve));
    model.send({ id, name, values });
    return answer.then(answered);
  };
  return {
    history: ownHistory(),
    isLive: true,
    request,
    selected: (rows) => request("select", { rows }),
  };
}

function run(element, host) {
  const app = new App(element, host);
  app.start().catch(app.complain);
}

function render({ model, el }) {
  const element = h("div", { style: { height: "680px" }, "data-lm-suppress-shortcuts": true });
  element.addEventListener("keydown", (event) => event.stopPropagation());
  const theme = document.body.dataset.jpThemeLight;
  if (theme) element.style.colorScheme = theme === "true" ? "light" : "dark";
  el.append(element);
  run(element, widgetHost(model));
}
