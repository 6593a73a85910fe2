import { h } from "./dom.js";
import { bytes, compact, count, plural, relative } from "./format.js";
import { card, heading, isOpen, legend, notice, opener, pill, stat, table, tone } from "./parts.js";

const newestShown = 24;

export function groupCard(view, group) {
  if (group.error) return card("group", group.name, "", pill("unavailable"), notice("bad", group.error));
  const now = view.status.generated_at;
  const orphans = Object.entries(group.orphans ?? {}).sort((a, b) => b[1] - a[1]);
  return card("group", group.name, [group.catalog, group.schedule].filter(Boolean).join(" · "), pill(group.running ? "moving" : "idle"),
    (group.errors ?? []).map((error) => notice("warn", error)),
    h("dl.stats.wide",
      stat("Last run", group.last_run ? relative(group.last_run, now) : "never", group.next_run && `next ${relative(group.next_run, now)}`),
      stat("Rows moved", compact(group.rows_moved)),
      stat("Orphan rows", compact(group.orphan_rows), orphans.slice(0, 3).map(([subject, rows]) => `${subject} ${compact(rows)}`).join(", ")),
      stat("Segments retained", count(group.segments_retained), group.series_gap_rows > 0 && plural(group.series_gap_rows, "gap row"))),
    h("div.block", heading("Segments by stage", legend("live", "due", "moving", "gone")),
      (group.stages ?? []).map((stage) => stageStrip(view, group, stage))));
}

function stageStrip(view, group, stage) {
  const segments = stage.segments ?? [];
  const all = isOpen(view, "stage", group.name, stage.name);
  const shown = segments.filter((segment, i) => all || i >= segments.length - newestShown || !["live", "gone"].includes(segment.state));
  const path = (segment) => ["segment", group.name, stage.name, segment.name];
  const opened = shown.filter((segment) => isOpen(view, ...path(segment)));
  return [
    h("div.strip", h("div.name", stage.name, h("small", { title: stage.location }, `${stage.location.replace(/^\/.*\//, "…/")} · ${stage.ttl ? "keeps " + stage.ttl : "for ever"}`)),
      h("div.cells.segments",
        stage.error ? notice("bad", stage.error) : !segments.length && h("span.muted", "No segments yet"),
        shown.length < segments.length && h("button.more", opener(view, "stage", group.name, stage.name), `${segments.length - shown.length} older`),
        shown.map((segment) => h(`button.cell.${tone(segment.state)}`, { ...opener(view, ...path(segment)), title: segment.state },
          h("b", segment.name.replace(/^seg-(\d{4})(\d\d)(\d\d)/, "$1-$2-$3")),
          h("small", segment.state === "live" ? `${compact(segment.rows)} rows` : segment.state),
          segment.orphans > 0 && h("span.orphans", { title: plural(segment.orphans, "orphan row") }, `${compact(segment.orphans)} orphans`))))),
    opened.length > 0 && h("div.details", table(["Segment", "State", "Parts", "Rows", "Size", "Orphans"], opened.map((segment) => [
      h("code", segment.name), [pill(segment.state), segment.reason && h("small", segment.reason)],
      count(segment.parts), count(segment.rows), bytes(segment.bytes), count(segment.orphans),
    ]))),
  ];
}
