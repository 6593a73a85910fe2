import { h, patch } from "./dom.js";
import { count, moment, relative } from "./format.js";
import { groupCard } from "./groups.js";
import { linkCard } from "./links.js";
import { badge, card, pill, table } from "./parts.js";
import { siteCard } from "./ranges.js";
import { topicCard } from "./topics.js";
import { banner, verdict } from "./verdict.js";

const statusMillis = 1500, restMillis = 3000, timeoutMillis = 10000;

// A node that has been silent this long vouches for nothing.
const staleMillis = 4000;

// The page is a function of this. now is the time on the node's clock.
const view = { status: null, history: {}, extras: {}, failure: null, stale: false, now: 0, open: new Set(), pointer: null };

let heardAt = clocks();

// The wall clock can be set back, and the other may stand still while the machine sleeps.
function clocks() {
  return [Date.now(), performance.now()];
}

const since = (then) => Math.max(...clocks().map((time, i) => time - then[i]));

function nodeCard({ node }) {
  const peers = node.nodes?.length ? `with etcd: ${node.nodes.join(", ")}` : null;
  return card("node", node.name, [`started ${relative(node.started_at, view.now)}`, peers].filter(Boolean).join(" · "), null,
    table(["Job", "State", "Restarts"], (node.jobs ?? []).map((job) => [
      h("code", job.id), [pill(view, job.state), job.error && h("small", job.error)], count(job.restarts),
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

function silence({ status, failure, now }) {
  return banner("bad", "This node is not answering", h("p", failure && `${failure}. `,
    status && `Every state is unknown. The figures are from ${moment(status.generated_at)}, ${relative(status.generated_at, now)}. `,
    "Trying again…"));
}

function render() {
  const { status } = view;
  view.stale = view.failure !== null || since(heardAt) > staleMillis;
  if (!status && !view.stale) return;
  view.now = status && Date.parse(status.generated_at) + since(heardAt);
  patch(document.getElementById("main"), [view.stale ? silence(view) : verdict(view), h(view.stale ? "div.cards.stale" : "div.cards", status && cards(status))]);
  patch(document.getElementById("pulse"), [h("span.muted", status?.node.name), view.stale ? badge("unavailable", "offline") : badge("live")]);
  const troubles = view.stale ? "?" : status.concerns.length;
  document.title = troubles ? `(${troubles}) Waybill` : "Waybill";
}

// fetch refuses a URL with credentials, which a relative one would inherit.
const address = (path) => new URL(path, location.origin + location.pathname).href;

// A message's id can be too large for a number.
const keepLargeIds = (key, value, context) => (key === "id" && Number.isInteger(value) && !Number.isSafeInteger(value) ? context?.source ?? value : value);

async function get(path) {
  const response = await fetch(address(path), { signal: AbortSignal.timeout(timeoutMillis) });
  if (!response.ok) throw new Error(`${response.status} ${(await response.text()).trim()}`);
  return JSON.parse(await response.text(), keepLargeIds);
}

// poll returns a function that starts a request if one is due.
function poll(path, everyMillis, use, fail) {
  let askedAt = null, busy = false;
  return async () => {
    if (busy || (askedAt && since(askedAt) < everyMillis)) return;
    [askedAt, busy] = [clocks(), true];
    await get(path).then(use, fail);
    busy = false;
    render();
  };
}

const pollStatus = poll("api/status", statusMillis,
  (status) => ([view.status, view.failure, heardAt] = [status, null, clocks()]),
  (error) => (view.failure = error.message));
const pollHistory = poll("api/history", restMillis, (history) => (view.history = history), () => {});
const pollExtras = poll("api/extras", restMillis, (extras) => (view.extras = extras), () => (view.extras = {}));

// A tab in the background goes on asking for the status, since its title shows that.
function tick() {
  pollStatus();
  if (!document.hidden) [pollHistory, pollExtras].forEach((start) => start());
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

document.addEventListener("visibilitychange", tick);

// The page's policy lets a script's address come only from such a function.
const ticker = { createScriptURL: () => address("tick.js") };
new Worker((window.trustedTypes?.createPolicy("ticker", ticker) ?? ticker).createScriptURL("")).onmessage = tick;
setInterval(tick, 1000); // should the worker not load
tick();
