// Dialogs and toasts. The native <dialog> traps focus, closes on Escape and gives focus back.

import { h } from "./dom.js";
import { button } from "./parts.js";

export function openDialog(title, content) {
  const dialog = h("dialog", { "aria-labelledby": "dialog-title" }, h("h2", { id: "dialog-title" }, title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Focus starts on Cancel, so that a stray Enter destroys nothing.
export function confirm({ title, text, verb, danger = true }) {
  const dialog = openDialog(title, [
    h("p", text),
    h(
      "footer",
      button("Cancel", () => dialog.close(), { autofocus: true }),
      button(verb, () => dialog.close("yes"), { class: danger ? "danger solid" : "primary" }),
    ),
  ]);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")));
}

export function toast(content, isError = false) {
  const element = h("div.toast", { class: isError ? "failure" : null }, content);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), isError ? 12_000 : 5000);
}
