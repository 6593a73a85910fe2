import { h, svg } from "./dom.js";
import { moment, plural, relative } from "./format.js";

const icons = { good: "M7 12.5l3.5 3.5L17 9", warn: "M12 6.5v7M12 17.4v.1", bad: "M8 8l8 8M16 8l-8 8" };

export const banner = (kind, title, ...body) =>
  h(`section.verdict.${kind}`, svg("svg", { viewBox: "0 0 24 24", "aria-hidden": true }, svg("circle", { cx: 12, cy: 12, r: 12 }), svg("path", { d: icons[kind] })),
    h("div", h("h1", { role: "status" }, title), body));

// verdict answers the page's question: is my data safe, and if not, where and why.
export function verdict({ status, now }) {
  if (!status.concerns.length) return banner("good", status.links.length ? "Your data is safe" : "All is well", h("p", reassurance(status, now)));
  const critical = status.concerns.filter((concern) => concern.critical).length;
  const lesser = status.concerns.length - critical;
  const title = [critical && `${plural(critical, "problem needs", "problems need")} you`, lesser && `${plural(lesser, "thing")} to watch`]
    .filter(Boolean).join(", and ");
  return banner(critical ? "bad" : "warn", title,
    h("ul", status.concerns.map((concern) =>
      h(`li.${concern.critical ? "bad" : "warn"}`,
        h("a", { href: "#" + encodeURIComponent(`${concern.kind}-${concern.name}`) }, `${concern.kind} ${concern.name}`), " ", concern.what))));
}

function reassurance({ links, generated_at }, now) {
  if (!links.length) return "Every job is running, and none has reported a fault.";
  const oldest = (field) => new Date(Math.min(...links.map((link) => Date.parse(link[field] ?? generated_at)))).toISOString();
  return `Everything committed up to ${moment(oldest("safe_time"))} has arrived. ` +
    `${links.length > 1 ? "The oldest" : "The last"} verification was ${relative(oldest("verified_at"), now)}, and found no difference.`;
}
