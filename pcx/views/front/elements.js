// Building elements. Text only ever becomes a text node, so nothing that a user wrote can run.

function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const isDrawn = ["svg", "polyline"].includes(name);
  const element = isDrawn
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== false && value != null)
      element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const link = (address, ...children) => h("a", { href: `#${address}` }, children);
const hint = (...children) => h("p.hint", {}, children);
const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share) || 0}%`;
const chance = (p) => (p < 0.001 ? "< 0.001" : p.toPrecision(2));
const plural = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;
const rounded = (value) => `${+value.toPrecision(4)}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const joined = (parts) => parts.flatMap((part, place) => (place ? [", ", part] : [part]));

function button(text, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, "data-key": text, ...attributes }, text);
}

// A tile is an image, highlighted words, or the lines of a signal. Any may have a heatmap.
function picture(tile, name = "") {
  const frame = h("span.picture");
  if (tile?.src) {
    frame.classList.toggle("outlined", Boolean(tile.isOutlined));
    frame.append(h("img", { src: tile.src, alt: name, class: tile.isTiny ? "tiny" : null }));
  } else if (tile?.words) {
    const word = ([text, colour]) =>
      colour ? h("mark", { style: { background: colour } }, text) : text;
    frame.classList.add("words");
    frame.append(...tile.words.map(word));
  } else if (tile?.lines) {
    const line = (values) =>
      h("polyline", {
        points: values
          .map((y, x) => `${(100 * x) / (values.length - 1 || 1)},${100 - y}`)
          .join(" "),
      });
    frame.append(
      h(
        "svg",
        { viewBox: "0 -5 100 110", preserveAspectRatio: "none", role: "img", "aria-label": name },
        tile.lines.map(line),
      ),
    );
  } else {
    frame.classList.add("words", "absent");
    frame.append(name);
  }
  if (tile?.heat) frame.append(h("img.heat", { src: tile.heat, alt: "" }));
  if (tile?.veil) frame.append(h("img.veil", { src: tile.veil, alt: "" }));
  return frame;
}

function figure(tile, caption, address) {
  const content = [picture(tile, tile ? "" : "no picture"), h("span.caption", {}, caption)];
  return address ? h("a.figure", { href: `#${address}` }, content) : h("span.figure", {}, content);
}

const strip = (figures) => h("div.strip", {}, figures);

function bar(share) {
  const width = percent(Math.min(1, Math.abs(share)));
  return h("span.bar", {}, h(share < 0 ? "i.against" : "i", { style: { width } }));
}

function facts(pairs) {
  const shown = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== "");
  const fact = ([term, value, meaning]) => [
    h("dt", {}, term),
    h("dd", {}, value, meaning && h("span.hint", {}, ` ${meaning}`)),
  ];
  return h("dl", {}, shown.map(fact));
}

// Fill an element once it is about to be seen, so that a thousand classes cost what ten do.
function whenSeen(app, element, fill) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      fill().then((content) => element.replaceChildren(...[content].flat()), app.complain);
    },
    { root: app.main, rootMargin: "600px" },
  );
  observer.observe(element);
  app.onLeaving(() => observer.disconnect());
  return element;
}
