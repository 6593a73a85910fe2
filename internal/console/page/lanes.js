import { svg } from "./dom.js";
import { shorten } from "./format.js";
import { present, tone } from "./parts.js";

const width = 420, box = { width: 118, height: 36, gap: 12 }, top = 26;

export function laneState(lane) {
  if (!lane.available) return "unavailable";
  if (lane.reconnecting) return "reconnecting";
  return lane.state === "streaming" && lane.differences?.length ? "differs" : lane.state;
}

// labels shortens names, and numbers those that would then read the same.
function labels(names, most) {
  const short = names.map((name) => shorten(name, most));
  return short.map((label, i) => (short.indexOf(label) === short.lastIndexOf(label) ? label : `${shorten(names[i], most - 3)} #${i + 1}`));
}

// lanePicture draws both sites' shards, and a line for each lane in the colour of its state.
export function lanePicture(view, link) {
  const sides = ["from", "to"].map((end) => [...new Set(link.lanes.map((lane) => lane[end]))]);
  const step = box.height + box.gap;
  const rows = Math.max(2, ...sides.map((shards) => shards.length));
  const middle = (side, shard) => top + step * (sides[side].indexOf(shard) + (rows - sides[side].length + 1) / 2) + box.gap / 2;
  const height = top + rows * step + box.gap;
  const left = box.width + 10, right = width - left;

  const site = (side, name) => svg("g", { transform: `translate(${side ? right - 10 : 0})` },
    svg("rect.site", { width: box.width + 20, height, rx: 10 }),
    svg("text.label", { x: 12, y: 21 }, labels([link.from, link.to], 17)[side], svg("title", name)),
    sides[side].map((shard, i) => svg("g", { transform: `translate(10 ${middle(side, shard) - box.height / 2})` },
      svg("title", shard),
      svg("rect.shard", { width: box.width, height: box.height, rx: 7 }),
      svg("path.drum", { d: "M11,13a6,2.5 0 1 0 12,0a6,2.5 0 1 0 -12,0v10a6,2.5 0 0 0 12,0v-10M11,18a6,2.5 0 0 0 12,0" }),
      svg("text", { x: 31, y: 22.5 }, labels(sides[side], 11)[i]))));

  const line = (lane) => {
    const from = middle(0, lane.from), to = middle(1, lane.to), state = present(view, laneState(lane));
    const d = `M${left},${from}C${width / 2},${from} ${width / 2 - 8},${to} ${right - 7},${to}`;
    const flowing = ["streaming", "differs", "copying", "recovering"].includes(state);
    return svg(`g.lane.${tone(state)}${flowing ? ".flowing" : ""}`,
      svg("title", `${lane.from} → ${lane.to}: ${state}`),
      svg("path.track", { d }), svg("path.flow", { d }), svg("path.head", { d: `M${right},${to}l-8,-4.5v9z` }));
  };

  return svg("svg.lanes", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Lanes from ${link.from} to ${link.to}` },
    site(0, link.from), site(1, link.to), link.lanes.map(line));
}
