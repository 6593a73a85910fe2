import { chart } from "./chart.js";
import { h } from "./dom.js";
import { bytes, compact, count, duration, known, moment, plural } from "./format.js";
import { lanePicture, laneState } from "./lanes.js";
import { ago, badge, card, heading, isOpen, notice, opener, pill, progressBar, stat, table } from "./parts.js";
import { verificationMap } from "./ranges.js";

const lanesShownUnasked = 4;

export function linkCard(view, link) {
  link = { ...link, lanes: link.lanes ?? [] };
  const samples = view.history[link.name] ?? [];
  const series = (field) => samples.map((sample) => ({ time: sample.time, value: sample[field] }));
  const state = link.state === "waiting" && link.lanes.some((lane) => lane.reconnecting) ? "reconnecting" : link.state;
  const critical = view.status.concerns.some((concern) => concern.kind === "link" && concern.name === link.name && concern.critical);
  return card("link", link.name, `${link.from} → ${link.to}`, [!view.stale && pill(view, state), pill(view, link.health)],
    link.reason && notice(critical ? "bad" : "warn", link.reason),
    link.known_at && notice("idle", `A target is not answering. What it stores is shown as of ${moment(link.known_at)}, `, ago(view, link.known_at), "."),
    (link.not_followed ?? []).map((object) => notice("warn", "Not followed: ", object)),
    (link.not_streamed ?? []).map((table) => notice("idle", table)),
    link.progress && progressBar(view, link.progress),
    h("div.overview", lanePicture(view, link), figures(view, link)),
    h("div.charts",
      chart(view, `lag ${link.name}`, "Lag", series("lag_seconds"), duration, 0.1),
      chart(view, `rows ${link.name}`, "Throughput", series("rows_per_second"), (n) => `${compact(n)} rows/s`, 10)),
    link.lanes.length > 0 && [verificationMap(view, link), definitions(link), laneTable(view, link)],
    largeTransactions(view, link), readiness(view, link));
}

function figures(view, link) {
  const time = (label, value, none) =>
    stat(label, value ? ago(view, value) : link.rows_applied == null ? "unknown" : none, value && moment(value));
  return h("dl.stats",
    stat("Lag", known(view.stale ? null : link.lag_seconds, duration)),
    time("Safe up to", link.safe_time, "nothing yet"),
    time("Verified", link.verified_at, "never"),
    stat("Rows applied", known(link.rows_applied, compact),
      ["drifted", "saved", "discarded"].filter((kind) => link[`rows_${kind}`]).map((kind) => `${count(link[`rows_${kind}`])} ${kind}`).join(", ")),
    stat("Retained WAL", known(view.stale ? null : link.retained_wal_bytes, bytes),
      link.retained_wal_limit_bytes != null && `limit ${bytes(link.retained_wal_limit_bytes)}`),
    stat("Recoveries", [known(link.recoveries, count), link.recoveries_pending > 0 && badge("recovering", `${link.recoveries_pending} pending`)],
      link.rows_recovered > 0 && plural(link.rows_recovered, "row")));
}

function definitions(link) {
  const differing = link.lanes.flatMap((lane) => (lane.differences ?? []).filter((d) => d.detail).map((d) => ({ shard: lane.to, ...d })));
  return differing.length > 0 && h("div.block.definitions", heading("Definitions that differ"),
    table(["Object", "Shard", "Difference", "Next step"], differing.map((d) => [h("code", d.table), d.shard, d.detail.replace(/^column: /, ""), d.advice])));
}

const tablesShown = 3;

function effect(t) {
  const counts = ["deleted", "updated", "inserted"].filter((kind) => t[kind]).map((kind) => `${count(t[kind])} ${kind}`);
  const what = [t.kept && "dropped", t.truncated && "truncated", t.old_values && "values replaced", ...counts];
  return h("div", h("code", t.table), ": ", what.filter(Boolean).join(", "));
}

function largeTransactions(view, link) {
  const large = view.extras.large_transactions?.[link.name];
  if (!link.history_seconds) return null;
  const title = heading("Large transactions of the last day", `history keeps ${duration(link.history_seconds)}, in ${known(link.history_bytes, bytes)}`);
  if (!large?.transactions || large.error) return h("div.block.large", title, h("p", "They are unknown", large?.error ? `: ${large.error}` : "."));
  return h("div.block.large", title,
    large.transactions.length === 0 ? h("p", "None is on record.") : table(["Transaction", "Time", "What it did"], large.transactions.map((t) => [
      h("code", t.id), moment(t.time),
      [t.tables.slice(0, tablesShown).map(effect), t.tables.length > tablesShown && h("small", `and ${plural(t.tables.length - tablesShown, "more table")}`)],
    ])),
    (large.more || large.incomplete) &&
      h("p.muted", large.more ? "There are more" : "The history is not complete", ": see ", h("code", "waybill history"), "."));
}

function readiness(view, link) {
  const obstacles = link.switchover_obstacles ?? [];
  const dryRun = [h("code", "waybill switchover --dry-run"), " also checks roles, slots and subscriptions."];
  if (view.stale) return h("div.block.readiness", heading("Switchover"), h("p", "Readiness is unknown."));
  return h("div.block.readiness", heading("Switchover"),
    obstacles.length ? [h("p", h("b", "Not ready."), " ", dryRun), h("ul", obstacles.map((obstacle) => h("li", obstacle)))]
      : h("p", h("b", "No known obstacle."), " ", dryRun));
}

function laneTable(view, link) {
  const many = link.lanes.length > lanesShownUnasked;
  const all = !many || isOpen(view, "lanes", link.name);
  const lanes = link.lanes.filter((lane) => all || laneState(lane) !== "streaming");
  return h("div.block.lane-list",
    lanes.length > 0 && table(["Lane", "State", "Owner", "Cursor", "In queue", "Last shipped"], lanes.map((lane) => [
      h("b", `${lane.from} → ${lane.to}`),
      [pill(view, laneState(lane)), lane.reason && !link.reason?.includes(lane.reason.replace(/^reconnecting: /, "")) && h("small", lane.reason)],
      lane.owner || "–", known(lane.cursor, (cursor) => h("code", cursor)), known(view.stale ? null : lane.in_queue, count),
      lane.last_ship_time ? ago(view, lane.last_ship_time) : "–",
    ])),
    many && h("button.more", opener(view, "lanes", link.name), all ? "Show fewer lanes" : `Show all ${link.lanes.length} lanes`));
}
