// A map of samples, on which a lasso chooses some.

const colourOf = (place) =>
  `hsl(${(place * 137.508 + 210) % 360} ${place % 2 ? 55 : 75}% ${place % 3 ? 52 : 42}%)`;

function isInside(polygon, x, y) {
  let inside = false;
  for (let now = 0, before = polygon.length - 2; now < polygon.length; before = now, now += 2) {
    const [x1, y1, x2, y2] = [polygon[now], polygon[now + 1], polygon[before], polygon[before + 1]];
    if (y1 > y !== y2 > y && x < x1 + ((y - y1) * (x2 - x1)) / (y2 - y1)) inside = !inside;
  }
  return inside;
}

function within(polygon, rows, { x, y }) {
  const [xs, ys] = [0, 1].map((axis) => polygon.filter((_, place) => place % 2 === axis));
  const [left, right, top, bottom] = [
    Math.min(...xs),
    Math.max(...xs),
    Math.min(...ys),
    Math.max(...ys),
  ];
  const mayBeInside = (row) =>
    x[row] >= left && x[row] <= right && y[row] >= top && y[row] <= bottom;
  return rows.filter((row) => mayBeInside(row) && isInside(polygon, x[row], y[row]));
}

// `groups` colours the points. `lasso` is a flat list of corners, in the map's own coordinates.
function sampleMap(app, rows, points, groups, lasso, onLasso) {
  const description =
    "Map of the samples. Drag around some to list them, or use the filters above.";
  const [dots, line] = [h("canvas", { role: "img", "aria-label": description }), h("canvas.lasso")];
  const element = h("div.map", {}, dots, line);
  const [xs, ys] = [points.x, points.y].map((values) => {
    let [low, high] = [Infinity, -Infinity];
    for (const row of rows) [low, high] = [Math.min(low, values[row]), Math.max(high, values[row])];
    const margin = 0.04 * (high - low || 1);
    return { low: low - margin, size: high - low + 2 * margin };
  });
  const across = (x) => ((x - xs.low) / xs.size) * dots.width;
  const down = (y) => ((y - ys.low) / ys.size) * dots.height;

  function drawDots() {
    for (const canvas of [dots, line]) {
      [canvas.width, canvas.height] = [
        element.clientWidth * devicePixelRatio,
        element.clientHeight * devicePixelRatio,
      ];
    }
    const pen = dots.getContext("2d");
    const size = devicePixelRatio * (rows.length > 20_000 ? 1.5 : rows.length > 3_000 ? 3 : 5);
    for (const [group, members] of Map.groupBy(rows, (row) => groups[row])) {
      pen.fillStyle = group < 0 ? "grey" : colourOf(group);
      for (const row of members)
        pen.fillRect(across(points.x[row]) - size / 2, down(points.y[row]) - size / 2, size, size);
    }
    drawLasso();
  }

  function drawLasso() {
    const pen = line.getContext("2d");
    pen.reset();
    for (let place = 0; place < lasso.length; place += 2)
      pen.lineTo(across(lasso[place]), down(lasso[place + 1]));
    pen.closePath();
    Object.assign(pen, {
      fillStyle: "#8883",
      strokeStyle: getComputedStyle(element).color,
      lineWidth: 1.5 * devicePixelRatio,
    });
    pen.fill();
    pen.stroke();
  }

  let latest = null;
  const add = (event) => {
    latest = [event.offsetX, event.offsetY];
    lasso.push(
      xs.low + (event.offsetX / element.clientWidth) * xs.size,
      ys.low + (event.offsetY / element.clientHeight) * ys.size,
    );
    drawLasso();
  };
  line.onpointerdown = (event) => {
    line.setPointerCapture(event.pointerId);
    lasso = [];
    add(event);
  };
  line.onpointermove = (event) =>
    latest && Math.hypot(event.offsetX - latest[0], event.offsetY - latest[1]) > 8 && add(event);
  line.onpointerup = () => {
    latest = null;
    if (lasso.length < 6) lasso = [];
    drawLasso();
    onLasso(lasso);
  };
  const resizing = new ResizeObserver(drawDots);
  resizing.observe(element);
  app.onLeaving(() => resizing.disconnect());
  return element;
}
