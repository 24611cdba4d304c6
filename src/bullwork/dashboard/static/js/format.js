// Numbers and times, for people. Times are seconds since the epoch.

import { h } from "./dom.js";

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const day = new Intl.DateTimeFormat();
let skew = 0;

// Ages follow the server's clock, in case this machine's is wrong.
export const setClock = (serverNow) => (skew = serverNow - Date.now() / 1000);
export const now = () => Date.now() / 1000 + skew;

export const number = (value) => whole.format(value);
export const compact = (value) => short.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);
export const words = (name) => name.replaceAll("_", " ");

export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${Number((share * 100).toFixed(share < 0.1 ? 1 : 0))}%`;
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 0.00095) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 9.95 ? `${Number(seconds.toFixed(1))} s` : span(seconds);
}

const UNITS = Object.entries({ d: 86_400, h: 3600, min: 60, s: 1 });

// How many of each unit, from the largest that is not zero.
function inUnits(total) {
  const left = (index) => (index ? total % UNITS[index - 1][1] : total);
  const counts = UNITS.map(([unit, size], index) => [Math.floor(left(index) / size), unit]);
  return counts.slice(counts.findIndex(([count]) => count));
}

const spelt = (counts) =>
  counts
    .filter(([count]) => count)
    .map(([count, unit]) => `${number(count)} ${unit}`)
    .join(" ") || "0 s";

// A measured time, in its two largest units.
export const span = (seconds) => spelt(inUnits(Math.max(Math.round(seconds), 0)).slice(0, 2));

// A time that somebody set, with nothing left out.
export function exact(seconds) {
  const milliseconds = Math.round(seconds * 1000);
  return spelt([...inUnits(Math.floor(milliseconds / 1000)), [milliseconds % 1000, "ms"]]);
}

export function relative(time) {
  const ahead = time - now();
  if (Math.abs(ahead) < 1) return "just now";
  return ahead > 0 ? `in ${span(ahead)}` : `${span(-ahead)} ago`;
}

export const absolute = (time) => moment.format(time * 1000);

const zoned = new Map();

// In an IANA zone, or without one in the reader's. It names the zone, since a browser may lack a new one.
export function inZone(time, timeZone) {
  const fields = { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" };
  try {
    if (!zoned.has(timeZone)) {
      zoned.set(timeZone, new Intl.DateTimeFormat(undefined, { ...fields, timeZone, timeZoneName: "short" }));
    }
    return zoned.get(timeZone).format(time * 1000);
  } catch {
    return absolute(time);
  }
}

export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
export const stamp = (time) => (day.format(time * 1000) === day.format(now() * 1000) ? clock(time) : absolute(time));
export const when = (time) => (time == null ? "–" : h("time", { title: absolute(time) }, relative(time)));

// Arguments on one line: `to: "a@example.com", copies: 2`.
export function inline(data) {
  if (data?.constructor !== Object) return JSON.stringify(data);
  return Object.entries(data)
    .map(([name, value]) => `${name}: ${JSON.stringify(value)}`)
    .join(", ");
}
