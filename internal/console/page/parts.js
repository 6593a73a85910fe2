import { h } from "./dom.js";
import { count, duration, moment, plural, relative } from "./format.js";

const tones = {
  good: ["healthy", "streaming", "verified", "running", "live", "delivering", "intact"],
  busy: ["copying", "recovering", "waiting", "moving", "fenced", "cleaning", "held", "verifying", "reconciling"],
  warn: ["lagging", "paused", "due", "retained", "impaired", "reconnecting", "failing", "dead letters", "had errors", "overdue", "never run"],
  bad: ["diverged", "unavailable", "blocked", "retrying", "differs", "stopped", "not set up", "damaged"],
};

// tone is the colour of a state. A word always goes with it.
export const tone = (state) => Object.keys(tones).find((name) => tones[name].includes(state)) ?? "idle";

// present is a state as of now, which nobody knows once the node has stopped answering.
export const present = (view, state) => (view.stale ? "unknown" : state);

export const badge = (state, text = state) => h(`span.pill.${tone(state)}`, text);
export const pill = (view, state) => badge(present(view, state));
export const ago = (view, time) => h("time", { datetime: time, title: moment(time) }, relative(time, view.now));
export const notice = (kind, ...text) => h(`p.notice.${kind}`, text);
export const heading = (title, aside) => h("div.heading", h("h3", title), aside && h("span.muted", aside));
export const legend = (...states) => h("span.legend", states.map((state) => h(`span.${tone(state)}`, state)));

export const stat = (label, value, note) => h("div.stat", h("dt", label), h("dd", value), note && h("dd.note", note));

// progressBar shows how far a copy, a recovery, a verification or a move has come.
export function progressBar(view, p) {
  const left = view.stale || p.seconds_left == null ? "time left unknown" : `about ${duration(p.seconds_left)} left`;
  const share = p.rows_total ? p.rows_done / p.rows_total : p.tables_done / Math.max(p.tables_total, 1);
  const figures = `${count(p.tables_done)} of ${plural(p.tables_total, "table")} · ${count(p.rows_done)} of about ${plural(p.rows_total, "row")} · ${left}`;
  return h("div.progress", heading(p.activity[0].toUpperCase() + p.activity.slice(1), figures),
    h("div.track", { role: "progressbar", "aria-valuenow": Math.floor(100 * share) }, h("div", { style: { width: `${100 * share}%` } })));
}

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
