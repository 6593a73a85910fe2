import { h } from "./dom.js";
import { bytes, compact, count, plural } from "./format.js";
import { card, heading, notice, pill, stat, tone } from "./parts.js";

const tallestBar = 74; // pixels

export function topicCard(view, topic) {
  const problems = (topic.problems?.length ? topic.problems : [topic.reason]).filter(Boolean).map((text) => notice(tone(topic.state), text));
  if (topic.state === "unavailable") return card("topic", topic.name, topic.site, pill(topic.state), problems);
  const facts = [topic.site, `${plural(topic.ledgers, "ledger")}, ${bytes(topic.ledger_bytes)}`, topic.owner && `owned by ${topic.owner}`];
  return card("topic", topic.name, facts.filter(Boolean).join(" · "), pill(topic.state), problems,
    (topic.subscriptions ?? []).map((subscription) => h("div.subscription", dueBars(subscription), figures(subscription))));
}

function figures(s) {
  const some = (...kinds) => kinds.filter((kind) => s[kind]).map((kind) => `${count(s[kind])} ${kind}`).join(", ");
  return h("dl.stats",
    stat("Pending", compact(s.delayed_messages), some("retrying")),
    stat("Delivered", compact(s.delivered), some("cancelled", "expired", "cleared")),
    stat("Dead letters", count(s.dead_letters), s.retrying + s.dead_letters > 0 && s.last_error));
}

function dueBars(subscription) {
  const spans = subscription.due ?? [];
  const most = Math.max(0, ...spans.map((span) => span.messages));
  const height = (span) => (span.messages ? Math.max(2, (tallestBar * span.messages) / most) : 0);
  return h("div", heading(`${subscription.name}: pending by due time`),
    most === 0 ? h("div.plot.blank", "Nothing is pending") : h("div.bars", spans.map((span) =>
      h(span.within === "overdue" ? "div.warn" : "div.busy",
        h("div.bar", h("b", compact(span.messages)), h("div", { style: { height: `${height(span)}px` } })),
        h("small", /^\d/.test(span.within) ? `≤ ${span.within}` : span.within)))));
}
