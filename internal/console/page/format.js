const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (n) => whole.format(n);
export const compact = (n) => (n < 100000 ? whole : short).format(n);
export const brief = (n) => (n < 10000 ? whole : short).format(n);
export const plural = (n, noun, nouns = noun + "s") => `${count(n)} ${n === 1 ? noun : nouns}`;

// known formats a value, unless it is null.
export const known = (value, format) => (value == null ? "unknown" : format(value));

const calendar = new Intl.DateTimeFormat("en", {
  year: "numeric", month: "2-digit", day: "2-digit", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short",
});

// moment is a time with its date and zone, as in 2026-06-01 14:02:11 UTC.
export function moment(time) {
  const part = Object.fromEntries(calendar.formatToParts(new Date(time)).map(({ type, value }) => [type, value]));
  return `${part.year}-${part.month}-${part.day} ${part.hour}:${part.minute}:${part.second} ${part.timeZoneName}`;
}

// shorten cuts the middle out of a name, since names that are alike mostly differ at one end.
export function shorten(name, most) {
  const letters = [...name], head = Math.floor((most - 1) / 2);
  return letters.length > most ? letters.slice(0, head).join("") + "…" + letters.slice(head + 1 - most).join("") : name;
}

export function bytes(n) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), units.length - 1);
  return `${+(n / 1024 ** power).toFixed(1)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${+seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} d`;
}

// relative measures from the node's clock, which the browser's may not match.
export function relative(time, now) {
  const seconds = Math.round((now - Date.parse(time)) / 1000);
  if (Math.abs(seconds) < 2) return "just now";
  return seconds > 0 ? `${duration(seconds)} ago` : `in ${duration(-seconds)}`;
}
