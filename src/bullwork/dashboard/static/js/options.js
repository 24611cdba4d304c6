// A job's options, by the names that using() gives them.

import { h } from "./dom.js";
import { exact } from "./format.js";
import { card } from "./parts.js";

const DURATIONS = ["time_limit", "dedupe_window", "debounce", "debounce_max"];

function backoff({ kind, delay, cap, jitter }) {
  const growth = kind === "exponential" ? `exponential, ${exact(delay)} to ${exact(cap)}` : `${kind}, ${exact(delay)}`;
  return jitter ? `${growth}, with jitter` : growth;
}

function text(name, value) {
  if (DURATIONS.includes(name)) return exact(value);
  if (name === "backoff") return backoff(value);
  return typeof value === "string" && value ? value : JSON.stringify(value);
}

function pairsCard(title, pairs) {
  const rows = pairs.map(([name, value]) => h("div", h("dt.mono", name), h("dd", value)));
  return rows.length > 0 && card(title, h("dl.facts", rows));
}

export const optionCards = ({ options, headers }) => [
  pairsCard(
    "Options",
    Object.entries(options).map(([name, value]) => [name, text(name, value)]),
  ),
  pairsCard("Headers", Object.entries(headers)),
];
