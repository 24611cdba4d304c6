import { get, link } from "../api.js";
import { h } from "../dom.js";
import { absolute, span, when } from "../format.js";
import { badge, empty, header, table } from "../parts.js";

const MISSED = { skip: "Skip them", once: "Run once", all: "Run them all" };

const stack = (first, second) => h("div.stack", first, second && h("span.muted", second));

function lastRun({ last_run: time, last_id: id, queue }) {
  if (!time) return h("span.faint", "Never");
  return id ? h("a", { href: queue ? link("job", { id, queue }) : link("workflow", { id }) }, when(time)) : when(time);
}

const COLUMNS = [
  ["Schedule", (each) => [h("span.name", each.name), !each.active && badge("no worker", "retry")], "lead"],
  ["Runs", (each) => stack(each.task, each.queue ? `in ${each.queue}` : "and the rest of a workflow"), "half"],
  ["When", (each) => (each.cron ? stack(h("span.mono", each.cron), each.tz) : `Every ${span(each.every)}`), "half"],
  ["Next run", ({ next_run: time }) => (time ? stack(h("b", when(time)), absolute(time)) : "–"), "half"],
  ["Last run", lastRun, "half"],
  ["After missed runs", (each) => MISSED[each.missed] ?? each.missed, "half"],
];

export function open() {
  let schedules;

  return {
    title: "Schedules",
    section: "schedules",

    async load() {
      ({ schedules } = await get("schedules"));
    },

    draw() {
      const example = h("code", 'app.schedule("name", task.s(), every=60)');
      return [
        header("Schedules", "Periodic jobs, which the workers fire"),
        h(
          "section.card",
          schedules.length
            ? table(COLUMNS, schedules, (each) => each.name)
            : empty("schedules", "No schedules", "Declare one with ", example, " and start a worker."),
        ),
      ];
    },
  };
}
