// JSON values, coloured, in a card from which they can be copied.

import { toast } from "./dialogs.js";
import { h } from "./dom.js";
import { button, card } from "./parts.js";

const TOKEN = /("(?:[^"\\]|\\.)*")(:)?|-?\d[\d.e+-]*|true|false|null/g;

export function highlighted(value) {
  const text = JSON.stringify(value, null, 2);
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    const kind = match[2] ? "key" : match[1] === '"********"' ? "masked" : match[1] ? "string" : "literal";
    parts.push(text.slice(done, match.index), h("span", { class: kind }, match[1] ?? match[0]), match[2]);
    done = match.index + match[0].length;
  }
  return h("pre.json", { tabindex: 0 }, parts, text.slice(done));
}

// The clipboard exists only on HTTPS and localhost.
const copy = (value, what) =>
  navigator.clipboard &&
  button("Copy", () => navigator.clipboard.writeText(JSON.stringify(value, null, 2)).then(() => toast("Copied.")), {
    class: "small",
    "aria-label": `Copy ${what}`,
  });

export function valueCard(title, value, isShortened) {
  const aside = isShortened ? h("span.muted", "Shortened; bullwork show --json has all of it") : copy(value, title);
  return card(title, highlighted(value), aside);
}
