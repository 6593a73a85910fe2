import { h } from "./dom.js";

const tones = {
  good: ["healthy", "streaming", "verified", "running", "live", "delivering"],
  busy: ["copying", "recovering", "waiting", "moving", "fenced", "cleaning", "held"],
  warn: ["lagging", "paused", "due", "retained", "stopped", "impaired", "not set up"],
  bad: ["diverged", "unavailable", "blocked", "retrying", "differs"],
};

// tone is the colour of a state. A word always goes with it.
export const tone = (state) => Object.keys(tones).find((name) => tones[name].includes(state)) ?? "idle";

export const pill = (state, text = state) => h(`span.pill.${tone(state)}`, text);
export const notice = (kind, ...text) => h(`p.notice.${kind}`, text);
export const heading = (title, aside) => h("div.heading", h("h3", title), aside && h("span.muted", aside));
export const legend = (...states) => h("span.legend", states.map((state) => h(`span.${tone(state)}`, state)));

export const stat = (label, value, note) => h("div.stat", h("dt", label), h("dd", value), note && h("dd.note", note));

export const card = (kind, name, subtitle, pills, ...body) =>
  h("section.card", { id: `${kind}-${name}` },
    h("header", h("span.kind", kind), h("h2", name), h("span.muted", subtitle), h("span.pills", pills)), body);

// On a phone each row becomes a block, whose cells are labelled by data-label.
export const table = (columns, rows) =>
  h("table", h("thead", h("tr", columns.map((column) => h("th", column)))),
    h("tbody", rows.map((row) => h("tr", row.map((cell, i) => h("td", { "data-label": columns[i] }, h("span", cell)))))));

// opener gives the attributes of a button that shows or hides the details named by path.
export function opener(view, ...path) {
  const key = JSON.stringify(path);
  return { "data-open": key, "aria-expanded": view.open.has(key) };
}

export const isOpen = (view, ...path) => view.open.has(JSON.stringify(path));
