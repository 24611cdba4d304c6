// A job's options and its task's, by the names that using() and @app.task give them.

import { h } from "./dom.js";
import { exact } from "./format.js";
import { card } from "./parts.js";

const DURATIONS = ["time_limit", "soft_time_limit", "dedupe_window", "debounce", "debounce_max"];

function backoff({ kind, delay, cap, jitter }) {
  if (kind === "fixed") return delay ? `fixed, ${exact(delay)}` : "none";
  return `exponential, ${exact(delay)} to ${exact(cap)}${jitter ? ", with jitter" : ""}`;
}

function text(name, value) {
  if (DURATIONS.includes(name)) return exact(value);
  if (name === "backoff") return backoff(value);
  if (name === "rate_limit") return `${value.starts} in ${exact(value.period)}`;
  return typeof value === "string" && value ? value : JSON.stringify(value);
}

function pairsCard(title, pairs) {
  const rows = pairs.map(([name, value]) => h("div", h("dt.mono", name), h("dd", value)));
  return rows.length > 0 && card(title, h("dl.facts", rows));
}

const inWords = (options) => Object.entries(options).map(([name, value]) => [name, text(name, value)]);

export const optionCards = ({ options, task_options, headers }) => [
  pairsCard("Options", inWords(options)),
  pairsCard("From its task", inWords(task_options)),
  pairsCard("Headers", Object.entries(headers)),
];
