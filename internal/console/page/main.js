import { h, patch } from "./dom.js";
import { clock, count, relative } from "./format.js";
import { groupCard } from "./groups.js";
import { linkCard } from "./links.js";
import { card, pill, table } from "./parts.js";
import { siteCard } from "./ranges.js";
import { topicCard } from "./topics.js";
import { banner, verdict } from "./verdict.js";

const refreshMillis = 2000, timeoutMillis = 15000;

// The page is a function of this.
const view = { status: null, history: {}, failure: null, open: new Set(), pointer: null };

function nodeCard({ node, generated_at }) {
  const peers = node.nodes?.length ? `with etcd: ${node.nodes.join(", ")}` : null;
  return card("node", node.name, [`started ${relative(node.started_at, generated_at)}`, peers].filter(Boolean).join(" · "), null,
    table(["Job", "State", "Restarts"], node.jobs.map((job) => [
      h("code", job.id), [pill(job.state), job.error && h("small", job.error)], count(job.restarts),
    ])));
}

function cards(status) {
  const all = [
    ...status.links.map((link) => linkCard(view, link)),
    ...status.sites.map((site) => siteCard(view, site)),
    ...status.groups.map((group) => groupCard(view, group)),
    ...status.topics.map((topic) => topicCard(view, topic)),
  ];
  const absent = ["links", "groups", "topics"].filter((kind) => !status[kind].length);
  return [all, nodeCard(status), absent.length > 0 && h("p.empty", `This node's file has no ${absent.join(" and no ")}.`)];
}

function render() {
  const { status, failure } = view;
  const top = failure
    ? banner("bad", "This node is not answering", h("p", failure, ". ", status && `What follows is from ${clock(status.generated_at)}. `, "Trying again…"))
    : verdict(status);
  patch(document.getElementById("main"), [top, h(failure ? "div.stale" : "div", status && cards(status))]);
  patch(document.getElementById("pulse"), [h("span.muted", status?.node.name), failure ? pill("unavailable", "offline") : pill("live")]);
  const troubles = failure ? 1 : status.concerns.length;
  document.title = troubles ? `(${troubles}) Waybill` : "Waybill";
}

async function get(path) {
  // fetch refuses a URL with credentials, which a relative one would inherit.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(timeoutMillis) });
  if (!response.ok) throw new Error(`${response.status} ${(await response.text()).trim()}`);
  return response.json();
}

async function refresh() {
  if (!document.hidden || !view.status) {
    try {
      view.status = await get("api/status");
      view.history = await get("api/history");
      view.failure = null;
    } catch (error) {
      view.failure = error.message;
    }
  }
  setTimeout(refresh, refreshMillis);
  render();
}

document.addEventListener("click", (event) => {
  const key = event.target.closest("[data-open]")?.dataset.open;
  if (!key) return;
  if (!view.open.delete(key)) view.open.add(key);
  render();
});

document.addEventListener("pointermove", (event) => {
  const plot = event.target.closest?.("[data-chart]");
  if (!plot && !view.pointer) return;
  const box = plot?.getBoundingClientRect();
  view.pointer = plot && { id: plot.dataset.chart, at: (event.clientX - box.left) / box.width };
  render();
});

refresh();
