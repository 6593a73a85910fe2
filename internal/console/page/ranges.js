import { h } from "./dom.js";
import { bytes, compact, count, known, moment, relative } from "./format.js";
import { ago, badge, card, heading, isOpen, legend, notice, opener, pill, present, progressBar, table, tone } from "./parts.js";

const phases = ["copying", "fenced", "cleaning"];

const placementsOf = (view, name) => view.status.sites.find((site) => site.name === name)?.placements ?? [];

// Hashes mean little to a reader, so their interval is given as a share of all hashes.
function interval({ start, end }) {
  if (!start.startsWith("0x") && !end.startsWith("0x")) return `${start} … ${end}`;
  const percent = (bound) => ({ min: 0, max: 100 })[bound] ?? +((100 * Number(bound)) / 2 ** 64).toFixed(2);
  return `${percent(start)}% … ${percent(end)}%`;
}

// A verification's unit is the lane, so a range takes the worst of its shard's lanes.
function verification(lanes) {
  if (lanes.some((lane) => lane.differences?.length)) return "differs";
  if (lanes.some((lane) => !lane.available)) return "unknown";
  return lanes.length && lanes.every((lane) => lane.verified) ? "verified" : "unverified";
}

// strips lists the placements of both ends. An end with none is one range of all keys for each shard.
function strips(view, link) {
  const placed = ["from", "to"].flatMap((end) =>
    placementsOf(view, link[end]).map((placement) => ({ end, title: `${link[end]} · ${placement.name}`, ...placement })));
  if (placed.length) return placed;
  return [{ end: "to", title: link.to, ranges: [...new Set(link.lanes.map((lane) => lane.to))].map((shard) => ({ shard })) }];
}

export function verificationMap(view, link) {
  return h("div.block",
    heading("Ranges by last verification", legend("verified", "unverified", "differs")),
    strips(view, link).map((strip) => {
      const lanesOf = (range) => link.lanes.filter((lane) => lane[strip.end] === range.shard);
      const path = (range) => ["link", link.name, strip.title, range.id ?? range.shard];
      return [
        h("div.strip", h("div.name", strip.title, strip.key && h("small", strip.key)),
          h("div.cells", strip.ranges.map((range) => {
            const state = present(view, verification(lanesOf(range)));
            return h(`button.cell.${tone(state)}${range.move ? ".moving" : ""}`, opener(view, ...path(range)),
              h("span", h("b", range.shard), " ", state), h("small", range.start ? interval(range) : "all keys"));
          }))),
        strip.ranges.filter((range) => isOpen(view, ...path(range))).map((range) => findings(view, range, lanesOf(range))),
      ];
    }));
}

function findings(view, range, lanes) {
  const differences = lanes.flatMap((lane) => (lane.differences ?? []).filter((d) => !d.detail).map((difference) => ({ lane, ...difference })));
  const oldest = lanes.map((lane) => lane.verified_at).sort((a, b) => Date.parse(a) - Date.parse(b))[0];
  const summary = {
    differs: () => (differences.length ? "differs. waybill verify lists more keys, and --repair mends the rows." : "differs only in the definitions below."),
    verified: () => `was equal when it was verified, ${relative(oldest, view.now)}, at ${moment(oldest)}.`,
    unknown: () => "cannot be judged while a database is not answering.",
    unverified: () => "has no verification that still holds. Run waybill verify, or wait for the background check.",
  }[verification(lanes)]();
  return h("div.details", h("p", "Shard ", h("b", range.shard), " ", summary),
    differences.length > 0 && table(["Table", "Lane", "Difference", "First keys"], differences.map((d) => [
      h("code", d.table), `${d.lane.from} → ${d.lane.to}`,
      ["missing", "extra", "changed"].filter((kind) => d[kind]).map((kind) => `${count(d[kind])} ${kind}`).join(", "),
      keys(d),
    ])));
}

function keys(difference) {
  const listed = difference.keys ?? [];
  const more = difference.missing + difference.extra + difference.changed - listed.length;
  return [listed.map((key) => h("code.key", key)), listed.length > 0 && more > 0 && h("span.muted", `and ${count(more)} more`)];
}

function shardSizes(view, site) {
  const sizes = view.extras.sizes?.[site.name];
  if (!sizes || !site.placements.length) return null;
  if (sizes.error) return h("div.block", heading("Shard sizes"), h("p", "They are unknown: ", sizes.error));
  const ranges = sizes.placements.flatMap((placement) => placement.ranges);
  return h("div.block", heading("Shard sizes", ["estimated ", ago(view, sizes.measured_at), ", without indexes"]),
    table(["Shard", "Ranges", "Rows", "Size"], site.shards.map(({ name }) => {
      const owned = ranges.filter((range) => range.shard === name);
      const total = (field) => (owned.some((range) => range[field] == null) ? null : owned.reduce((sum, range) => sum + range[field], 0));
      return [h("b", name), count(owned.length), known(total("rows"), compact), known(total("bytes"), bytes)];
    })));
}

// siteCard shows a site's sizes and moves, and its map if no link shows that already.
export function siteCard(view, site) {
  const moves = site.placements.flatMap((placement) => placement.ranges.filter((range) => range.move).map((range) => ({ placement, range })));
  const linked = view.status.links.some((link) => link.from === site.name || link.to === site.name);
  if (!site.error && !site.placements.length) return null;
  return card("site", site.name, site.shards.map((shard) => shard.name).join(", "), moves.length > 0 && pill(view, "moving"),
    site.error && notice("bad", site.error),
    !linked && site.placements.map((placement) =>
      h("div.strip", h("div.name", placement.name, h("small", placement.key)),
        h("div.cells", placement.ranges.map((range) =>
          h(`div.cell.idle${range.move ? ".moving" : ""}`, h("b", range.shard), h("small", interval(range))))))),
    moves.length > 0 && h("div.block", table(["Placement", "Range", "Move", "Phase"], moves.map(({ placement, range }) => [
      placement.name, h("code", interval(range)), `${range.move.from} → ${range.move.to}`,
      h("span.steps", phases.map((phase) => badge(phase === range.move.phase ? present(view, phase) : "other", phase))),
    ])), moves.filter(({ range }) => range.move.phase === "copying").map(({ range }) =>
      range.progress ? progressBar(view, { ...range.progress, activity: `copying ${interval(range)}` }) : h("p.muted", `No process reports progress on ${interval(range)}.`))),
    shardSizes(view, site));
}
