import { action } from "../actions.js";
import { get, link, post } from "../api.js";
import { h } from "../dom.js";
import { counted, exact, inZone, inline, relative, when } from "../format.js";
import { pager } from "../pager.js";
import { badge, empty, filterBox, header, heldNote, isPointingAtRows, stateBadge, table } from "../parts.js";
import { go } from "../state.js";

const MISSED = { skip: "skips missed runs", all: "makes up every missed run" };

const stack = (first, ...notes) =>
  h(
    "div.stack",
    h("span", first),
    notes.map((note) => note && h("span.muted", note)),
  );

const runLink = ({ id, queue, name }, text) =>
  h("a", { href: link(queue ? "job" : "workflow", { id, queue, schedule: name }) }, text);

// A schedule remembers its last run for longer than the run is kept.
export const expiredRun = (name) =>
  name &&
  empty(
    "schedules",
    "This run is no longer stored",
    "Its result has expired, or it was deleted. ",
    h("a", { href: link("schedules", { prefix: name }) }, `The schedule ${name}`),
    " still shows how its last run ended.",
  );

// An interval has no zone of its own.
const moment = (time, { cron, tz }) => inZone(time, cron ? tz : undefined);

function named({ name, task, queue, data, saved, paused, active }) {
  const badges = [paused && badge("paused", "retry"), !active && badge("no worker", "retry")];
  return stack(
    h("span.titled", h("span.name", name), saved && h("span.chip", "saved"), badges),
    queue ? `${task} in ${queue}` : `A workflow, from ${task}`,
    data != null && h("span.mono.clip", inline(data)),
  );
}

function timing({ cron, tz, every, missed, overlap }) {
  const rule = cron ? h("span.mono", cron) : `Every ${exact(every)}`;
  return stack(rule, cron && tz, MISSED[missed], !overlap && "never overlaps");
}

const nextRun = (each) => (each.next_run ? stack(h("b", when(each.next_run)), moment(each.next_run, each)) : "–");

function lastRun(each) {
  const { last_run: time, last_id: id, last_state: state, last_error: error, queue, name } = each;
  if (!time) return h("span.faint", "Never");
  const result = state ? stateBadge(state) : badge("not known", "revoked");
  const started = h("time", { title: relative(time) }, moment(time, each));
  return stack(h("span.titled", result, error?.type), runLink({ id, queue, name }, started));
}

function actions({ name, task, version, paused, saved, last_id }) {
  const about = `schedule ${name}`;
  const call = (path, more) => post(`schedule/${path}`, { name, version, ...more });
  return [
    action("Run now", about, {
      ask: {
        title: `Run ${name} now?`,
        text: `This enqueues one run of ${task}, even if the last is unfinished. Its times stay as they are.`,
        danger: false,
      },
      run: () => call("run", { last_id }).then((run) => ["Enqueued as ", runLink(run, run.id)]),
    }),
    paused
      ? action("Resume", about, { run: () => call("resume").then(() => `Resumed ${name}, from its next tick.`) })
      : action("Pause", about, { run: () => call("pause").then(() => `Paused ${name}.`) }),
    saved &&
      action("Delete", about, {
        tone: "danger",
        ask: { title: `Delete ${name}?`, text: "The schedule is deleted for good. Runs that it has enqueued stay." },
        run: () => call("delete").then(() => `Deleted ${name}.`),
      }),
  ];
}

const COLUMNS = [
  ["Schedule", named, "lead"],
  ["When", timing, "half"],
  ["Next run", nextRun, "half"],
  ["Last run", lastRun, "half"],
  ["", actions, "actions"],
];

export function open({ prefix, cursor }) {
  const here = (changes) => link("schedules", { prefix, ...changes });
  let page;
  let isHeld = false;

  return {
    title: "Schedules",
    section: "schedules",

    async load(isPoll) {
      isHeld = isPoll && isPointingAtRows();
      if (!isHeld) page = await get("schedules", { prefix, cursor });
    },

    draw() {
      const example = h("code", 'app.schedule("name", task.s(), every=60)');
      const advice = prefix
        ? [`No name starts with “${prefix}”. Letter case counts.`]
        : ["Declare one with ", example, " and start a worker."];
      const search = filterBox("Name starts with", prefix, (text) => go(here({ prefix: text })));
      return [
        header("Schedules", ["Periodic jobs, which the workers fire", heldNote(isHeld)], search),
        h(
          "section.card.schedules",
          page.schedules.length
            ? table(COLUMNS, page.schedules, (each) => each.name)
            : empty("schedules", "No schedules", ...advice),
          pager(`${counted(page.schedules.length, "schedule")} on this page`, here, cursor, page.cursor),
        ),
      ];
    },
  };
}
