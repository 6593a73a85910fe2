import { h, svg } from "./dom.js";
import { moment } from "./format.js";

const width = 600, height = 100;

function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

// runs splits points where a value is unknown, so that a gap is drawn as a gap.
function runs(points) {
  const all = [[]];
  for (const point of points) {
    if (point.value == null) all.push([]);
    else all.at(-1).push(point);
  }
  return all.filter((run) => run.length > 1);
}

// chart draws points of {time, value}, on a scale that reaches at least floor.
export function chart(view, id, title, points, format, floor) {
  const drawn = runs(points);
  if (!drawn.length) {
    return h("figure.chart", h("figcaption", h("h3", title)), h("div.plot.blank", "Nothing to chart yet"));
  }
  const start = points[0].time, span = points.at(-1).time - start;
  const top = ceiling(Math.max(floor, ...points.map((point) => point.value ?? 0)));
  const x = (point) => (((point.time - start) / span) * width).toFixed(1);
  const y = (point) => (height - (point.value / top) * height).toFixed(1);
  const line = (run) => "M" + run.map((point) => `${x(point)},${y(point)}`).join("L");

  const pointed = view.pointer?.id === id && points.find((point) => point.time >= start + view.pointer.at * span);
  const shown = pointed || points.at(-1);
  const reading = shown.value == null || (view.stale && !pointed) ? "unknown" : format(shown.value);
  return h("figure.chart",
    h("figcaption", h("h3", title), h("span", pointed && h("span.muted", moment(shown.time), " "), h("b", reading))),
    h("div.plot", { "data-chart": id },
      svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${reading}` },
        svg("path.grid", { d: `M0,0H${width}M0,${height / 2}H${width}M0,${height}H${width}` }),
        drawn.map((run) => [svg("path.area", { d: `${line(run)}V${height}H${x(run[0])}Z` }), svg("path.line", { d: line(run) })]),
        pointed && svg("path.cursor", { d: `M${x(pointed)},0V${height}` })),
      h("span.scale", format(top))),
    h("div.axis", h("span", moment(start)), h("span", moment(start + span))));
}
