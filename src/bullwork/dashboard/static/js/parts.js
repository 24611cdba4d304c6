// Small pieces that several pages share.

import { link } from "./api.js";
import { h, svg } from "./dom.js";
import { inline, number } from "./format.js";

export const STATES = ["pending", "scheduled", "started", "retry", "success", "failure", "revoked"];

const ICONS = {
  overview: "M2 13l3.500-5 3 3L14 3",
  jobs: "M2.500 4h11M2.500 8h11M2.500 12h7",
  dead: "M8 2.200l6.200 11H1.800zM8 6.500v3M8 11.400v.1",
  workers: "M2.500 2.500h11v4.500h-11zM2.500 9h11v4.500h-11zM5 4.750h.1M5 11.250h.1",
  schedules: "M8 2a6 6 0 100 12A6 6 0 008 2zM8 5v3.200l2 1.300",
  workflows: "M1.500 6.500h3.500v3H1.500zM11 2.500h3.500v3H11zM11 10.500h3.500v3H11zM5 8h3M11 4H8v8h3",
  keys: "M5.500 7.500a3 3 0 100 6 3 3 0 000-6zM7.700 8.300L13 3M11 5l2 2",
  events: "M1.500 8h3L6.500 3l3 10 2-5h3",
  theme: "M8 2a6 6 0 100 12A6 6 0 008 2zM8 2v12M8 5.500l2.800-2.600M8 9l5-4.300M8 12.500l6-5",
  plus: "M8 3v10M3 8h10",
  done: "M3 8.500l3.200 3.200L13 4.500",
  search: "M7 2.500a4.500 4.500 0 100 9 4.500 4.500 0 000-9zM10.400 10.400L14 14",
  off: "M8 2a6 6 0 100 12A6 6 0 008 2zM3.800 3.800l8.400 8.400",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const badge = (text, tone) => h("span.badge", { class: tone }, text);

const STATE_NAMES = { started: "running", retry: "retrying", success: "succeeded", failure: "failed" };
export const stateName = (state) => STATE_NAMES[state] ?? state;
export const stateBadge = (state) => badge(stateName(state), state);

export const jobLink = (job, text = job.id) =>
  h("a.mono", { href: link("job", { id: job.id, queue: job.queue }) }, text);

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const header = (title, note, ...controls) =>
  h("header.head", { "data-key": "head" }, h("div", h("h1", title), note && h("p", note)), h("div.controls", controls));

export const card = (title, content, aside) =>
  h("section.card", { "data-key": title }, h("header", h("h2", title), aside), content);

export const empty = (iconName, title, ...advice) =>
  h("div.empty", { "data-key": "empty" }, icon(iconName), h("h2", title), h("p", advice));

export const notice = (tone, ...content) => h("div.notice", { class: tone }, content);

export const count = (value, href, tone) =>
  value ? h("a.count", { href, class: tone }, number(value)) : h("span.faint", value === 0 ? "0" : "–");

export function select(label, value, choices, onchange) {
  const options = choices.map(([key, text]) => h("option", { value: key, selected: key === value }, text));
  return h("select", { "aria-label": label, value, onchange: (event) => onchange(event.target.value) }, options);
}

// `onchange` gets the text without the spaces around it.
export const filterBox = (label, value, onchange, attributes = {}) =>
  h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value,
    onchange: ({ target }) => onchange(target.value.trim()),
    ...attributes,
  });

// What the browser offers for an input whose `list` is this id.
export const suggestions = (id, values) =>
  h(
    "datalist",
    { id },
    [...values].sort().map((value) => h("option", { value })),
  );

export function queueSelect(queues, value, onchange, all = "All queues") {
  const names = [...new Set([...queues.map((queue) => queue.name), value].filter(Boolean))];
  const choices = [...(all ? [["", all]] : []), ...names.map((name) => [name, name])];
  return select("Queue", value ?? "", choices, onchange);
}

// A column is [heading, cell(row), class]. On a phone each row becomes a card, with the headings as labels.
export function table(columns, rows, keyOf) {
  const heading = ([title, , kind]) => h("th", { class: kind, scope: "col" }, title || h("span.unseen", "Actions"));
  const cells = (row) => columns.map(([title, cell, kind]) => h("td", { class: kind, "data-label": title }, cell(row)));
  const body = rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row)));
  return h(
    "div.scroll",
    { "data-key": "table" },
    h("table", h("thead", h("tr", columns.map(heading))), h("tbody", body)),
  );
}

// Rows should hold still under a pointer. A touch screen's hover sticks, so it does not count.
export const isPointingAtRows = () =>
  matchMedia("(hover: hover)").matches && Boolean(document.querySelector("tbody:hover"));

// Without this note, rows that are held still would look up to date.
export const heldNote = (isHeld) => isHeld && " · not refreshed while you point at the rows";

export const meter = (value, max, label, tone) => h("progress", { value, max, class: tone, "aria-label": label });

// Progress can be any JSON. A number from 0 to 100 is a percentage, as in Bull; so is {done, total}.
export function progress(value) {
  if (value == null) return null;
  const share = typeof value === "number" ? value : (100 * (value.done ?? value.current)) / value.total;
  if (!(share >= 0 && share <= 100)) return h("span.mono.clip", inline(value));
  const text =
    typeof value === "number" ? `${Number(share.toFixed(1))}%` : `${value.done ?? value.current}/${value.total}`;
  return h("span.progress", meter(share, 100, "Progress"), text);
}
