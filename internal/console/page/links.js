import { chart } from "./chart.js";
import { h } from "./dom.js";
import { bytes, clock, compact, count, duration, plural, relative } from "./format.js";
import { lanePicture, laneState } from "./lanes.js";
import { card, isOpen, notice, opener, pill, stat, table, tone } from "./parts.js";
import { verificationMap } from "./ranges.js";

const lanesShownUnasked = 4;

export function linkCard(view, link) {
  link = { ...link, lanes: link.lanes ?? [] };
  const samples = view.history[link.name] ?? [];
  const series = (field) => samples.map((sample) => ({ time: sample.time, value: sample[field] }));
  return card("link", link.name, `${link.from} → ${link.to}`, [pill(link.state), pill(link.health)],
    link.reason && notice(tone(link.health === "healthy" ? link.state : link.health), link.reason),
    (link.not_followed ?? []).map((object) => notice("warn", "Not followed: ", object)),
    h("div.overview", lanePicture(link), figures(link, view.status.generated_at)),
    h("div.charts",
      chart(view, `lag ${link.name}`, "Lag", series("lag_seconds"), duration, 0.1),
      chart(view, `rows ${link.name}`, "Throughput", series("rows_per_second"), (n) => `${compact(n)} rows/s`, 10)),
    link.lanes.length > 0 && [verificationMap(view, link), laneTable(view, link)]);
}

function figures(link, now) {
  // With a shard out of reach, a zero or a "never" may only be what could not be read.
  const known = (value, text) => (!value && link.health === "unavailable" ? "unknown" : text);
  return h("dl.stats",
    stat("Lag", link.lag_seconds == null ? "unknown" : duration(link.lag_seconds)),
    stat("Safe up to", known(link.safe_time, link.safe_time ? clock(link.safe_time) : "nothing yet"), link.safe_time && relative(link.safe_time, now)),
    stat("Verified", known(link.verified_at, link.verified_at ? relative(link.verified_at, now) : "never")),
    stat("Rows applied", known(link.rows_applied, compact(link.rows_applied)),
      ["drifted", "saved", "discarded"].filter((kind) => link[`rows_${kind}`]).map((kind) => `${count(link[`rows_${kind}`])} ${kind}`).join(", ")),
    stat("Retained WAL", known(link.retained_wal_bytes, bytes(link.retained_wal_bytes))),
    stat("Recoveries", [known(link.recoveries, count(link.recoveries)), link.recoveries_pending > 0 && pill("recovering", `${link.recoveries_pending} pending`)],
      link.rows_recovered > 0 && plural(link.rows_recovered, "row")));
}

function laneTable(view, link) {
  const many = link.lanes.length > lanesShownUnasked;
  const all = !many || isOpen(view, "lanes", link.name);
  const lanes = link.lanes.filter((lane) => all || laneState(lane) !== "streaming");
  return h("div.block.lane-list",
    lanes.length > 0 && table(["Lane", "State", "Owner", "Cursor", "In queue", "Last shipped"], lanes.map((lane) => [
      h("b", `${lane.from} → ${lane.to}`),
      [pill(laneState(lane)), lane.reason && !link.reason?.includes(lane.reason) && h("small", lane.reason)],
      lane.owner || "–", h("code", lane.cursor), count(lane.in_queue),
      lane.last_ship_time ? relative(lane.last_ship_time, view.status.generated_at) : "–",
    ])),
    many && h("button.more", opener(view, "lanes", link.name), all ? "Hide streaming lanes" : `Show all ${link.lanes.length} lanes`));
}
