// The API groups one slice at a time, and this page merges the slices. A group's buttons act on exactly the
// ids that were counted, so what is confirmed is what happens.

import { action } from "../actions.js";
import { get, link, post } from "../api.js";
import { h } from "../dom.js";
import { counted, inline, number, sum, when } from "../format.js";
import { button, empty, header, jobLink, notice, queueSelect, table } from "../parts.js";
import { go, shared } from "../state.js";

const FIRST_READ = 2000;
const FURTHER_READ = 20_000;
const BATCH = 1000;
const SAMPLES = 10;
const MOST_SHOWN = 200;

export function open({ queue }, repaint) {
  const chosen = () => shared.queues.filter((each) => each.dead_letters && (!queue || each.name === queue));
  const total = () => sum(chosen(), (each) => each.dead_letters);
  let scan = null;
  let isClosed = false;
  let isReading = false;
  const grouped = () => sum([...scan.groups.values()], (group) => group.ids.size);

  // Takes the queues in turn, so that a flooded one cannot hide the others.
  async function read(into, amount, afterSlice) {
    const untouched = () => into.unread.some(({ cursor }) => !cursor);
    for (let seen = 0; into.unread.length && !isClosed && (seen < amount || untouched());) {
      const [place] = into.unread;
      const slice = await get("dead", place);
      into.unread.shift();
      if (slice.cursor) into.unread.push({ ...place, cursor: slice.cursor });
      for (const { ids, ...group } of slice.groups) {
        const key = JSON.stringify([place.queue, group.task, group.type, group.pattern]);
        if (!into.groups.has(key)) into.groups.set(key, { ...group, key, queue: place.queue, ids: new Set() });
        const merged = Object.assign(into.groups.get(key), { oldest_at: group.oldest_at });
        for (const id of ids) merged.ids.add(id);
        seen += ids.length;
      }
      afterSlice?.();
    }
  }

  async function readMore() {
    if (isReading) return;
    isReading = true;
    await read(scan, FURTHER_READ, repaint).catch(shared.refresh);
    isReading = false;
    repaint();
  }

  return {
    title: "Dead letters",
    section: "dead",

    // Groups hold still while someone reads them; a notice says when the total has changed.
    async load(isPoll) {
      if (isPoll && (scan.groups.size || !total())) return;
      const fresh = { groups: new Map(), unread: chosen().map(({ name }) => ({ queue: name })), total: total() };
      await read(fresh, FIRST_READ);
      scan = fresh;
    },

    draw() {
      const groups = [...scan.groups.values()].sort((a, b) => b.ids.size - a.ids.size);
      const isPartial = scan.unread.length > 0;
      const everything = async (verb) => {
        let count = 0;
        for (const { name } of chosen()) count += (await post(`dead/${verb}`, { queue: name, all: true })).count;
        return count;
      };
      const where = queue ? `in ${queue}` : "in every queue";
      return [
        header(
          "Dead letters",
          groups.length
            ? `${counted(total(), "job")} failed for good, grouped by task and error`
            : "Jobs that failed for good",
          queueSelect(shared.queues, queue, (name) => go(link("dead", { queue: name }))),
          total() > 0 &&
            bulkActions(" all", "dead letters", `all ${counted(total(), "dead letter")} ${where}`, everything),
        ),
        isPartial &&
          notice(
            "retry",
            h(
              "span",
              h("strong", "This grouping is partial. "),
              `It covers the newest ${number(grouped())} of ${number(total())}, and a group’s buttons act on those alone.`,
            ),
            button(isReading ? "Reading…" : "Group more", readMore),
          ),
        scan.total !== total() &&
          notice(
            "",
            h("span", `The total has gone from ${number(scan.total)} to ${number(total())} since this was grouped.`),
            button("Group again", shared.refresh),
          ),
        h(
          "section.card",
          { "data-key": "groups" },
          groups.length
            ? table(columns(isPartial), groups.slice(0, MOST_SHOWN), (group) => group.key)
            : empty(
                "done",
                "No dead letters",
                "A job that runs out of retries is kept here until you replay or delete it.",
              ),
          groups.length > MOST_SHOWN &&
            h("footer.pager.muted", `The largest ${MOST_SHOWN} of ${number(groups.length)} groups`),
        ),
      ];
    },

    close: () => (isClosed = true),
  };
}

function bulkActions(suffix, about, what, apply) {
  return [
    action(`Replay${suffix}`, about, {
      ask: { title: "Replay dead letters?", text: `This runs ${what} again, with retries reset.`, danger: false },
      run: async () => `Replayed ${counted(await apply("replay"), "job")}.`,
    }),
    action(`Delete${suffix}`, about, {
      tone: "danger",
      ask: { title: "Delete dead letters?", text: `This deletes ${what} for good.` },
      run: async () => `Deleted ${counted(await apply("delete"), "job")}.`,
    }),
  ];
}

function groupActions({ ids, queue, task, type }) {
  const oldestFirst = [...ids].reverse();
  return bulkActions(
    "",
    `${task} ${type}`,
    `${counted(ids.size, `${task} job`)} that failed with ${type}`,
    async (verb) => {
      let count = 0;
      for (let at = 0; at < oldestFirst.length; at += BATCH) {
        count += (await post(`dead/${verb}`, { queue, ids: oldestFirst.slice(at, at + BATCH) })).count;
      }
      return count;
    },
  );
}

function columns(isPartial) {
  const error = ({ newest, type, ids, queue }) =>
    h(
      "div.stack",
      h(
        "a.error.clip.two",
        { href: link("job", { id: newest.id, queue }) },
        h("b", type),
        ` ${newest.error?.message ?? ""}`,
      ),
      h("span.mono.muted.clip", inline(newest.data)),
      ids.size > 1 &&
        h(
          "details.samples",
          h("summary", ids.size > SAMPLES ? `Newest ${SAMPLES} jobs` : `All ${ids.size} jobs`),
          [...ids].slice(0, SAMPLES).map((id) => jobLink({ id, queue })),
        ),
    );
  const task = ({ task, queue }) =>
    h(
      "div.stack",
      h("a.name", { href: link("jobs", { queue, state: "failure", task }) }, task),
      h("span.muted", queue),
    );
  return [
    ["Task", task, "lead"],
    ["Newest error", error, "wide"],
    ["Jobs", ({ ids }) => h("b.size", number(ids.size), isPartial && "+"), "figure"],
    ["First", (group) => when(group.oldest_at), "figure"],
    ["Last", (group) => when(group.newest.finished_at), "figure"],
    ["", groupActions, "actions"],
  ];
}
