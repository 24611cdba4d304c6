// The dialog that sends a durable job the signal that it waits for.

import { postWithJson } from "./api.js";
import { openDialog, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { button } from "./parts.js";
import { shared } from "./state.js";

export const signalButton = (job, history) =>
  !shared.meta.read_only && button("Send the signal", () => openSignal(job, history), { "data-key": "signal" });

// `total` names the wait that is on the screen, so the signal cannot answer a later one.
function openSignal({ id, queue, task }, { signal: { name, type, fields }, total }) {
  const problem = h("p.problem", { role: "alert" });
  const submit = h("button.primary", "Send");
  const cancel = button("Cancel", () => dialog.close());
  const blanks = Object.fromEntries(fields.map((field) => [field, null]));
  const input = h(
    "textarea.mono",
    { rows: 6, placeholder: "null", spellcheck: "false", autofocus: true },
    fields.length > 0 && JSON.stringify(blanks, null, 2),
  );

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = cancel.disabled = true;
    try {
      await postWithJson("job/signal", { id, queue, name, total }, "value", input.value.trim() || "null");
      dialog.close();
      toast(`Sent ${name}.`);
    } catch (error) {
      problem.textContent = error instanceof SyntaxError ? `The value is not JSON. ${error.message}` : error.message;
    }
    submit.disabled = cancel.disabled = false;
    shared.refresh();
  }

  const dialog = openDialog(
    `Send the signal ${name}`,
    h(
      "form",
      { onsubmit },
      h("p", `To ${task} (${id}). `, aboutType(type)),
      type !== "None" && h("label", "Value, as JSON", input),
      problem,
      h("footer", cancel, submit),
    ),
  );
}

function aboutType(type) {
  if (!type) return "The dashboard does not know its type, and a value that does not fit fails the job.";
  return type === "None" ? "It takes no value." : `Its type is ${type}.`;
}
