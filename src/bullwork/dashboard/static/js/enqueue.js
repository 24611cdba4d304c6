// The dialog that enqueues a job.

import { link, postWithJson } from "./api.js";
import { firstClick, openDialog, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { button, suggestions } from "./parts.js";
import { go, knownTasks, shared } from "./state.js";

export function openEnqueue() {
  const { meta, queues } = shared;
  const field = (label, tag, attributes) =>
    h("label", label, h(tag, { autocomplete: "off", spellcheck: "false", ...attributes }));
  const problem = h("p.problem", { role: "alert" });
  const submit = h("button.primary", { onclick: firstClick() }, "Enqueue");
  const cancel = button("Cancel", () => dialog.close());
  let template = "";
  // The unknown names that the person has been warned of. Submitting again insists on them.
  const warned = { unknown_task: null, unknown_queue: null };

  function forget(warning) {
    warned[warning] = null;
    submit.textContent = "Enqueue";
  }

  function onTask() {
    const { task, data, queue } = form.elements;
    const known = meta.tasks.find((each) => each.name === task.value.trim());
    queue.placeholder = known?.queue ?? meta.default_queue;
    forget("unknown_task");
    if (data.value !== template) return;
    const blanks = known?.parameters && Object.fromEntries(known.parameters.map((name) => [name, null]));
    data.value = template = blanks ? JSON.stringify(blanks, null, 2) : "";
  }

  async function onsubmit(event) {
    event.preventDefault();
    const { task, data, queue, countdown, priority } = Object.fromEntries(new FormData(form));
    const request = {
      task,
      queue: queue.trim() || null,
      countdown: countdown ? Number(countdown) : null,
      priority: priority ? Number(priority) : null,
      force: warned.unknown_task === task,
      new_queue: warned.unknown_queue === queue,
    };
    const send = (more) => postWithJson("enqueue", { ...request, ...more }, "data", data.trim() || "{}");
    submit.disabled = true;
    try {
      // A request cannot be cancelled once it is sent. A dry run therefore goes first, and does any waiting for a slow
      // broker. Cancel works until that has been answered.
      await send({ dry_run: true });
      if (!dialog.open) return;
      cancel.disabled = true;
      const job = await send();
      dialog.close();
      toast(`Enqueued in ${job.queue}.`);
      if (meta.has_store) go(link("job", job));
    } catch (error) {
      problem.textContent = error instanceof SyntaxError ? `The data is not JSON. ${error.message}` : error.message;
      // A browser closes a dialog at a second Escape, whatever the page says.
      if (cancel.disabled && !dialog.open) toast(error.message, true);
      if (error.code in warned) {
        warned[error.code] = error.code === "unknown_task" ? task : queue;
        submit.textContent = "Enqueue anyway";
      }
    }
    submit.disabled = cancel.disabled = false;
  }

  const form = h(
    "form",
    { onsubmit },
    field("Task", "input", { name: "task", list: "task-names", required: true, autofocus: true, oninput: onTask }),
    field("Data, as JSON", "textarea.mono", { name: "data", rows: 7, placeholder: '{"x": 2, "y": 3}' }),
    h(
      "div.fields",
      field("Queue", "input", {
        name: "queue",
        list: "queue-names",
        placeholder: meta.default_queue,
        oninput: () => forget("unknown_queue"),
      }),
      field("Delay in seconds", "input", { name: "countdown", type: "number", min: 0, step: "any", placeholder: "0" }),
      field("Priority", "input", { name: "priority", type: "number", min: 1, placeholder: "1 is first" }),
    ),
    suggestions("task-names", knownTasks()),
    suggestions(
      "queue-names",
      queues.map((queue) => queue.name),
    ),
    problem,
    h("footer", cancel, submit),
  );
  const dialog = openDialog("Enqueue a job", form);
  dialog.addEventListener("cancel", (event) => cancel.disabled && event.preventDefault());
}
