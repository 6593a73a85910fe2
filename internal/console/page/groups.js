import { h } from "./dom.js";
import { bytes, compact, count, known, moment, plural, relative } from "./format.js";
import { ago, card, heading, isOpen, legend, notice, opener, pill, present, stat, table, tone } from "./parts.js";

const newestShown = 24, subjectsShown = 3, faultsShown = 5;

function groupState(group) {
  if (group.stages?.some((stage) => stage.error)) return "unavailable";
  if (group.faults?.length) return "damaged";
  if (group.errors?.length) return "had errors";
  if (group.overdue) return "overdue";
  if (!group.last_run && !group.running) return "never run";
  if (group.segments_retained > 0) return "retained";
  return group.running ? "moving" : "idle";
}

// first keeps the start of a list, and says how much more there is.
const first = (texts, most) => (texts.length > most ? [...texts.slice(0, most), `and ${count(texts.length - most)} more`] : texts);

export function groupCard(view, group) {
  if (group.error) return card("group", group.name, "", pill(view, "unavailable"), notice("bad", group.error));
  const orphans = Object.entries(group.orphans ?? {}).sort((a, b) => b[1] - a[1]);
  return card("group", group.name, [group.catalog, group.schedule].filter(Boolean).join(" · "), pill(view, groupState(group)),
    first(group.faults ?? [], faultsShown).map((fault) => notice("bad", fault)),
    first(group.errors ?? [], faultsShown).map((error) => notice("warn", error)),
    h("dl.stats.wide",
      stat("Last run", group.last_run ? ago(view, group.last_run) : "never",
        [group.last_run && moment(group.last_run), group.next_run && h("div", `next ${relative(group.next_run, view.now)}`)]),
      stat("Rows moved", known(group.rows_moved, compact)),
      stat("Orphan rows", known(group.orphan_rows, compact),
        first(orphans.map(([subject, rows]) => `${subject} ${compact(rows)}`), subjectsShown).join(", ")),
      stat("Segments retained", count(group.segments_retained), group.series_gap_rows > 0 && plural(group.series_gap_rows, "gap row")),
      coldFiles(view, group)),
    h("div.block", heading("Segments by stage", legend("live", "due", "moving", "damaged", "gone")),
      (group.stages ?? []).map((stage) => stageStrip(view, group, stage))));
}

function coldFiles(view, group) {
  const cold = group.stages?.find((stage) => stage.cold);
  if (!cold) return null;
  if (cold.error) return stat("Cold files", "unknown");
  const total = (field) => (cold.segments ?? []).reduce((sum, segment) => sum + segment[field], 0);
  const faults = group.faults?.length ? `${count(group.faults.length)} missing or damaged` : "none missing";
  return stat("Cold files", count(total("parts")), view.stale ? bytes(total("bytes")) : `${bytes(total("bytes"))}, ${faults}`);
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
        shown.map((segment) => h(`button.cell.${tone(present(view, segment.state))}`, opener(view, ...path(segment)),
          h("b", segment.name.replace(/^seg-(\d{4})(\d\d)(\d\d)/, "$1-$2-$3")),
          h("small", segment.state === "live" ? `${compact(segment.rows)} rows` : present(view, segment.state)),
          segment.orphans > 0 && h("span.orphans", { title: plural(segment.orphans, "orphan row") }, `${compact(segment.orphans)} orphans`))))),
    opened.length > 0 && h("div.details", table(["Segment", "State", "Parts", "Rows", "Size", "Orphans"], opened.map((segment) => [
      h("code", segment.name), [pill(view, segment.state), segment.reason && h("small", segment.reason)],
      count(segment.parts), count(segment.rows), bytes(segment.bytes), count(segment.orphans),
    ]))),
  ];
}
