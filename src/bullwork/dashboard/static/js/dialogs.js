// Dialogs and toasts. The native <dialog> traps focus, closes on Escape and gives focus back.

import { h } from "./dom.js";
import { button } from "./parts.js";

// The second click of a double click lands on whatever the first one put there, which nobody has read.
export const firstClick = (handler) => (event) => (event.detail > 1 ? event.preventDefault() : handler?.(event));

export function openDialog(title, content) {
  const dialog = h("dialog", { "aria-labelledby": "dialog-title" }, h("h2", { id: "dialog-title" }, title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// `text` is one paragraph or several. Focus starts on Cancel, so that a stray Enter destroys nothing.
export function confirm({ title, text, verb, danger = true }) {
  const answer = (value) => firstClick(() => dialog.close(value));
  const dialog = openDialog(title, [
    [text].flat().map((paragraph) => paragraph && h("p", paragraph)),
    h(
      "footer",
      button("Cancel", answer(""), { autofocus: true }),
      button(verb, answer("yes"), { class: danger ? "danger solid" : "primary" }),
    ),
  ]);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")));
}

export function toast(content, isError = false) {
  const element = h("div.toast", { class: isError ? "failure" : null }, content);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), isError ? 12_000 : 5000);
}
