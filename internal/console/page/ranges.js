import { h } from "./dom.js";
import { count, relative } from "./format.js";
import { card, heading, isOpen, legend, notice, opener, pill, table, tone } from "./parts.js";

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
  return lanes.length && lanes.every((lane) => lane.verified_at) ? "verified" : "unverified";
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
            const state = verification(lanesOf(range));
            return h(`button.cell.${tone(state)}${range.move ? ".moving" : ""}`, opener(view, ...path(range)),
              h("span", h("b", range.shard), " ", state), h("small", range.start ? interval(range) : "all keys"));
          }))),
        strip.ranges.filter((range) => isOpen(view, ...path(range))).map((range) => findings(view, range, lanesOf(range))),
      ];
    }));
}

function findings(view, range, lanes) {
  const differences = lanes.flatMap((lane) => (lane.differences ?? []).map((difference) => ({ lane, ...difference })));
  const oldest = lanes.map((lane) => lane.verified_at).sort((a, b) => Date.parse(a) - Date.parse(b))[0];
  const summary = {
    differs: () => "differs. waybill verify lists every key, and --repair mends them.",
    verified: () => `was equal when it was verified, ${relative(oldest, view.status.generated_at)}.`,
    unverified: () => "has not been verified yet. Run waybill verify, or wait for the background check.",
  }[verification(lanes)]();
  return h("div.details", h("p", "Shard ", h("b", range.shard), " ", summary),
    differences.length > 0 && table(["Table", "Lane", "Difference", "First keys"], differences.map((d) => [
      h("code", d.table), `${d.lane.from} → ${d.lane.to}`,
      d.detail || ["missing", "extra", "changed"].filter((kind) => d[kind]).map((kind) => `${count(d[kind])} ${kind}`).join(", "),
      (d.keys ?? []).map((key) => h("code.key", key)),
    ])));
}

// siteCard shows a site's moves, and its map if no link shows that already.
export function siteCard(view, site) {
  const moves = site.placements.flatMap((placement) => placement.ranges.filter((range) => range.move).map((range) => ({ placement, range })));
  const linked = view.status.links.some((link) => link.from === site.name || link.to === site.name);
  if (!site.error && !moves.length && (linked || !site.placements.length)) return null;
  return card("site", site.name, site.shards.map((shard) => shard.name).join(", "), moves.length > 0 && pill("moving"),
    site.error && notice("bad", site.error),
    !linked && site.placements.map((placement) =>
      h("div.strip", h("div.name", placement.name, h("small", placement.key)),
        h("div.cells", placement.ranges.map((range) =>
          h(`div.cell.idle${range.move ? ".moving" : ""}`, h("b", range.shard), h("small", interval(range))))))),
    moves.length > 0 && h("div.block", table(["Placement", "Range", "Move", "Phase"], moves.map(({ placement, range }) => [
      placement.name, h("code", interval(range)), `${range.move.from} → ${range.move.to}`,
      h("span.steps", phases.map((phase) => pill(phase === range.move.phase ? phase : "other", phase))),
    ]))));
}
