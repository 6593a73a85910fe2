import { h } from "./dom.js";
import { brief, bytes, compact, count, moment, plural } from "./format.js";
import { card, heading, notice, pill, stat, table, tone } from "./parts.js";

const tallestBar = 74; // pixels

function topicState(topic) {
  if (topic.state !== "delivering" || topic.healthy) return topic.state;
  return topic.subscriptions.some((subscription) => subscription.failing) ? "failing" : "dead letters";
}

export function topicCard(view, topic) {
  const problems = (topic.problems?.length ? topic.problems : [topic.reason]).filter(Boolean).map((text) => notice(tone(topic.state), text));
  if (["unavailable", "not set up"].includes(topic.state)) return card("topic", topic.name, topic.site, pill(view, topic.state), problems);
  const facts = [topic.site, `${plural(topic.ledgers, "ledger")}, ${bytes(topic.ledger_bytes)}`, topic.owner && `owned by ${topic.owner}`];
  return card("topic", topic.name, facts.filter(Boolean).join(" · "), pill(view, topicState(topic)), problems,
    (topic.subscriptions ?? []).map((subscription) => h("div.subscription", dueBars(subscription), figures(subscription))),
    deadLetters(topic, view.extras.dead_letters?.[topic.name]));
}

function deadLetters(topic, listing) {
  const total = (topic.subscriptions ?? []).reduce((sum, subscription) => sum + subscription.dead_letters, 0);
  if (!total || !listing) return null;
  const messages = listing.messages ?? [];
  return h("div.block.dead-letters",
    heading("Dead letters", messages.length < total && `${count(messages.length)} of ${count(total)}; waybill topic list --dead shows more`),
    listing.error ? notice("warn", listing.error) : table(["Message", "Key", "Subscription", "Due", "Attempts", "Error"], messages.map((m) => [
      h("code", m.id), m.key ?? "–", m.subscription, moment(m.due), count(m.attempts), m.error ?? "unknown",
    ])));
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
        h("div.bar", h("b", brief(span.messages)), h("div", { style: { height: `${height(span)}px` } })),
        h("small", /^\d/.test(span.within) ? `≤ ${span.within}` : span.within)))));
}
