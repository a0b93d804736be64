// Line charts. A line is {label, style, points}, and a point is
// [round, seconds, bytes, value, planned seconds, a device's carrier bytes].

const VALUE = 3;
const AXES = [
  { label: "Rounds", column: 0, title: "Round" },
  { label: "Time", column: 1, title: "Running time", units: TIMES },
  { label: "Bytes", column: 2, title: "Payload, up and down, all devices", units: SIZES },
  { label: "Days", column: 4, title: "Days at the planned pace", units: [["d", 86400]], paced: true },
  { label: "Carrier", column: 5, title: "Carrier bytes of one device", units: SIZES, paced: true },
];
const COLOURS = 8;
const DASHES = ["none", "6 3", "2 3"];
const MARGIN = { left: 48, right: 14, top: 10, bottom: 38 };
const LOG_AXIS_RATIO = 30;

const colour = (style) => `var(--c${style % COLOURS})`;
const stroke = (style) => ({
  class: "line",
  stroke: colour(style),
  "stroke-dasharray": DASHES[Math.floor(style / COLOURS)],
});
const swatch = (style) =>
  svg("svg", { class: "swatch" }, svg("path", { d: "M0 4H20", ...stroke(style) }));

function linearScale(low, high, wanted, { widen = false, least = 0 } = {}) {
  if (high - low <= Math.abs(high) * 1e-9) {
    const room = Math.abs(high) / 20 || 1;
    [low, high] = high > 0 ? [low - room, high] : [low, high + room];
  }
  const rough = Math.max((high - low) / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  if (widen) [low, high] = [Math.floor(low / step + 1e-9) * step, Math.ceil(high / step - 1e-9) * step];
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  const ticks = Array.from({ length }, (_, place) => (first + place) * step);
  return { ticks, share: (value) => (value - low) / (high - low) };
}

function logScale(low, high, wanted) {
  const powers = linearScale(Math.log10(low), Math.log10(high), wanted, { widen: true, least: 1 });
  return {
    log: true,
    ticks: powers.ticks.map((power) => 10 ** power),
    share: (value) => powers.share(Math.log10(value)),
  };
}

function horizontalScale({ lines, many }, axis, wanted) {
  const ends = lines.map(({ points }) => points.at(-1)[axis.column]);
  const high = Math.max(...ends);
  // Dense and sparse runs differ by powers of ten, and would not both show on a linear axis.
  if (axis.units === SIZES && high > LOG_AXIS_RATIO * Math.min(...ends) && many) {
    const low = Math.max(1, Math.min(...lines.map(({ points }) => points[0][axis.column])));
    const scale = logScale(low, high, wanted);
    return { ...scale, share: (value) => scale.share(value || low), format: bytes };
  }
  if (!axis.units) return { ...linearScale(0, high, wanted, { least: 1 }), format: count };
  const unit = unitFor(high, axis.units);
  const scale = linearScale(0, high / unit[1], wanted);
  return {
    ticks: scale.ticks.map((tick) => tick * unit[1]),
    share: (value) => scale.share(value / unit[1]),
    format: (value) => (value ? inUnit(value, unit, 3) : "0"),
  };
}

function verticalScale({ lines, metric }) {
  const values = lines.flatMap(({ points }) => points.map((point) => point[VALUE]));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (metric === "accuracy" && low >= 0 && high <= 1) {
    const format = (value) => `${digits(100 * value, 4)}%`;
    return { ...linearScale(low, high, 5, { widen: true }), format };
  }
  const wide = metric === "loss" && low > 0 && high > LOG_AXIS_RATIO * low;
  const scale = wide ? logScale(low, high, 5) : linearScale(low, high, 5, { widen: true });
  return { ...scale, format: number };
}

function drawChart(plot, chart, axis) {
  const { title, lines } = chart;
  const right = plot.clientWidth - MARGIN.right;
  const bottom = plot.clientHeight - MARGIN.bottom;
  const across = horizontalScale(chart, axis, Math.max(4, Math.floor(right / 80)));
  const up = verticalScale(chart);
  const x = (value) => MARGIN.left + across.share(value) * (right - MARGIN.left);
  const y = (value) => bottom - up.share(value) * (bottom - MARGIN.top);
  const place = (point) => [x(point[axis.column]).toFixed(1), y(point[VALUE]).toFixed(1)];
  const text = (content, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, content);
  const cursor = svg("path", { class: "cursor" });
  const picture = svg(
    "svg",
    { role: "img", "aria-label": `${title} against ${axis.label.toLowerCase()}` },
    ...up.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${MARGIN.left} ${y(tick)}H${right}` }),
      text(up.format(tick), MARGIN.left - 8, y(tick) + 4, "end"),
    ]),
    ...across.ticks.map((tick) => text(across.format(tick), x(tick), bottom + 17, "middle")),
    text(axis.title + (across.log ? " (log scale)" : ""), (MARGIN.left + right) / 2, bottom + 35, "middle"),
    ...lines.toReversed().flatMap(({ style, points }) => {
      const [cx, cy] = place(points.at(-1));
      return [
        svg("polyline", { points: points.map(place).join(" "), ...stroke(style) }),
        svg("circle", { cx, cy, r: 3, fill: colour(style) }),
      ];
    }),
    cursor,
  );
  const readout = html("div", { class: "card readout", hidden: "" });
  plot.replaceChildren(picture, readout);

  plot.onpointermove = plot.onpointerdown = (event) => {
    const at = Math.min(Math.max(event.clientX - plot.getBoundingClientRect().left, MARGIN.left), right);
    const distance = (point) => Math.abs(x(point[axis.column]) - at);
    readout.replaceChildren(...lines.map(({ label, style, points }) => {
      const near = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
      const [time, size] = axis.paced ? near.slice(4) : near.slice(1);
      const where = `round ${count(near[0])}, ${duration(time)}, ${bytes(size)}`;
      return html("p", {}, swatch(style), `${label} `, html("b", {}, up.format(near[VALUE])), ` · ${where}`);
    }));
    cursor.setAttribute("d", `M${at} ${MARGIN.top}V${bottom}`);
    readout.style.inset = at > right / 2 ? `0 auto auto ${MARGIN.left}px` : "0 0 auto auto";
    readout.hidden = false;
  };
  plot.onpointerleave = () => {
    readout.hidden = true;
    cursor.removeAttribute("d");
  };
}

// One run: a metric's test, validation and training curves share a chart, and partial ones are dashed.
// Several: each curve gets a chart, with a line for each run.
function chartsOf(runs) {
  const charts = new Map();
  runs.forEach((run, index) => {
    for (const { name, points } of run.curves) {
      const [, source = "test", metric, partial = ""] =
        name.match(/^(?:(validation|training)[_ ])?(.*?)( \(partial\))?$/s);
      const many = runs.length > 1;
      const title = sentence(many ? name : metric);
      const own = source === "test" ? "evaluation" : source;
      const style = many ? index : ["test", "training", "validation"].indexOf(source) + (partial ? COLOURS : 0);
      if (!charts.has(title)) charts.set(title, { title, metric, many, lines: [] });
      charts.get(title).lines.push({ label: many ? run.name : sentence(own + partial), style, points });
    }
  });
  const rank = ({ metric, title }) =>
    metric === "accuracy" ? 0 : metric !== "loss" ? 3 : title.startsWith("Training") ? 2 : 1;
  for (const chart of charts.values()) chart.lines.sort((a, b) => a.style - b.style);
  return [...charts.values()].sort((a, b) => rank(a) - rank(b));
}

function showCharts(runs, axis) {
  const charts = chartsOf(runs);
  const figures = charts.map(({ title, lines }) => {
    const keys = lines.map(({ label, style }) => html("span", {}, swatch(style), label));
    const caption = html("figcaption", {}, html("h3", {}, title), html("div", { class: "legend" }, ...keys));
    return html("figure", { class: "card" }, caption, html("div", { class: "plot" }));
  });
  const empty = html("p", { class: "empty" }, "Curves appear after the first round.");
  byId("charts").replaceChildren(...(figures.length ? figures : [empty]));
  charts.forEach((chart, place) => drawChart(figures[place].lastChild, chart, axis));
}
