import { get, link } from "../api.js";
import { h } from "../dom.js";
import { absolute, counted, span, when } from "../format.js";
import { badge, button, empty, header, stateBadge, table } from "../parts.js";
import { go } from "../state.js";

const MISSED = { skip: "Skip them", once: "Run once", all: "Run them all" };

const stack = (first, second) => h("div.stack", first, second && h("span.muted", second));

function lastRun({ last_run: time, last_id: id, queue }) {
  if (!time) return h("span.faint", "Never");
  return id ? h("a", { href: queue ? link("job", { id, queue }) : link("workflow", { id }) }, when(time)) : when(time);
}

const named = (each) => [
  h("span.name", each.name),
  each.paused && badge("paused", "scheduled"),
  !each.active && badge("no worker", "retry"),
];

const result = ({ last_state: state, last_error: error }) =>
  state ? stack(h("span", stateBadge(state)), error?.type) : "–";

const COLUMNS = [
  ["Schedule", named, "lead"],
  ["Runs", (each) => stack(each.task, each.queue ? `in ${each.queue}` : "and the rest of a workflow"), "half"],
  ["When", (each) => (each.cron ? stack(h("span.mono", each.cron), each.tz) : `Every ${span(each.every)}`), "half"],
  ["Next run", ({ next_run: time }) => (time ? stack(h("b", when(time)), absolute(time)) : "–"), "half"],
  ["Last run", lastRun, "half"],
  ["Result", result, "half"],
  ["After missed runs", (each) => MISSED[each.missed] ?? each.missed, "half"],
];

export function open({ prefix, cursor }) {
  const here = (changes) => link("schedules", { prefix, ...changes });
  let page;

  return {
    title: "Schedules",
    section: "schedules",

    async load() {
      page = await get("schedules", { prefix, cursor });
    },

    draw() {
      const example = h("code", 'app.schedule("name", task.s(), every=60)');
      const advice = prefix ? [`No name starts with ${prefix}.`] : ["Declare one with ", example, " and start a worker."];
      const search = h("input", {
        type: "search",
        placeholder: "Name starts with",
        "aria-label": "Name starts with",
        value: prefix,
        onchange: ({ target }) => go(here({ prefix: target.value.trim() })),
      });
      return [
        header("Schedules", "Periodic jobs, which the workers fire", search),
        h(
          "section.card",
          page.schedules.length
            ? table(COLUMNS, page.schedules, (each) => each.name)
            : empty("schedules", "No schedules", ...advice),
          (cursor || page.cursor) &&
            h(
              "footer.pager",
              h("span.muted", `${counted(page.schedules.length, "schedule")} on this page`),
              button("First", () => go(here()), { disabled: !cursor }),
              button("Next", () => go(here({ cursor: page.cursor })), { disabled: !page.cursor }),
            ),
        ),
      ];
    },
  };
}
