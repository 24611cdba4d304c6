// The dialog that enqueues a job.

import { link, parseExactly, post } from "./api.js";
import { openDialog, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { button } from "./parts.js";
import { go, shared } from "./state.js";

export function openEnqueue() {
  const { meta, workers, queues } = shared;
  const names = new Set([...meta.tasks.map((task) => task.name), ...workers.flatMap((worker) => worker.tasks)]);
  const field = (label, tag, attributes) =>
    h("label", label, h(tag, { autocomplete: "off", spellcheck: "false", ...attributes }));
  const suggestions = (id, values) =>
    h(
      "datalist",
      { id },
      [...values].sort().map((value) => h("option", { value })),
    );
  const problem = h("p.problem", { role: "alert" });
  const submit = h("button.primary", "Enqueue");
  let template = "";
  let insistedOn = null;

  function onTask() {
    const { task, data, queue } = form.elements;
    const known = meta.tasks.find((each) => each.name === task.value.trim());
    queue.placeholder = known?.queue ?? meta.default_queue;
    submit.textContent = "Enqueue";
    insistedOn = null;
    if (data.value !== template) return;
    const blanks = known?.parameters && Object.fromEntries(known.parameters.map((name) => [name, null]));
    data.value = template = blanks ? JSON.stringify(blanks, null, 2) : "";
  }

  async function onsubmit(event) {
    event.preventDefault();
    const { task, data, queue, countdown, priority } = Object.fromEntries(new FormData(form));
    submit.disabled = true;
    try {
      const job = await post("enqueue", {
        task,
        data: parseExactly(data.trim() || "{}"),
        queue: queue.trim() || null,
        countdown: countdown ? Number(countdown) : null,
        priority: priority ? Number(priority) : null,
        force: insistedOn === task,
      });
      dialog.close();
      toast(`Enqueued in ${job.queue}.`);
      if (meta.has_store) go(link("job", job));
    } catch (error) {
      problem.textContent = error instanceof SyntaxError ? `The data is not JSON. ${error.message}` : error.message;
      if (error.code === "unknown_task") [insistedOn, submit.textContent] = [task, "Enqueue anyway"];
    }
    submit.disabled = false;
  }

  const form = h(
    "form",
    { onsubmit },
    field("Task", "input", { name: "task", list: "task-names", required: true, autofocus: true, oninput: onTask }),
    field("Data, as JSON", "textarea.mono", { name: "data", rows: 7, placeholder: '{"x": 2, "y": 3}' }),
    h(
      "div.fields",
      field("Queue", "input", { name: "queue", list: "queue-names", placeholder: meta.default_queue }),
      field("Delay in seconds", "input", { name: "countdown", type: "number", min: 0, step: "any", placeholder: "0" }),
      field("Priority", "input", { name: "priority", type: "number", min: 1, placeholder: "1 is first" }),
    ),
    suggestions("task-names", names),
    suggestions(
      "queue-names",
      queues.map((queue) => queue.name),
    ),
    problem,
    h(
      "footer",
      button("Cancel", () => dialog.close()),
      submit,
    ),
  );
  const dialog = openDialog("Enqueue a job", form);
}
