// The server groups all the dead letters. A button sends back the `seen` of its groups, so it acts on exactly the
// failures that were counted.

import { WORKFLOW_LOSS, action } from "../actions.js";
import { ApiError, address, link, parseExactly, post } from "../api.js";
import { h } from "../dom.js";
import { counted, inline, number, sum, when } from "../format.js";
import { button, empty, filterBox, header, jobLink, meter, notice, queueSelect, table } from "../parts.js";
import { go, shared } from "../state.js";

// The search for jobs takes a phrase in quotes, so people quote one here too.
const unquoted = (text) => text.replace(/^["“]([^"”]+)["”]$/, "$1").trim();

export function open({ queue, error }, repaint) {
  const total = () => sum(shared.queues, (each) => (!queue || each.name === queue ? each.dead_letters : 0));
  const here = (changes) => link("dead", { queue, error, ...changes });
  // How many the server has `read`, and at the end the `groups`. Or the `problem` that ended it.
  let listing;
  let totalWhenCounted;
  let counting;

  async function count() {
    counting?.abort();
    const { signal } = (counting = new AbortController());
    const [replies, totalBefore] = [repliesOf(address("dead", { queue, error }), signal), total()];
    const first = (await replies.next()).value;
    if (signal.aborted) return;
    [listing, totalWhenCounted] = [first, totalBefore];
    if (!listing.groups) follow(replies, signal);
  }

  async function follow(replies, signal) {
    try {
      for await (listing of replies) repaint();
    } catch (problem) {
      if (signal.aborted) return;
      listing = { problem };
      repaint();
    }
  }

  function bulkActions(suffix, about, what, { seen, workflow_steps: steps, messages = [], queue: home = queue }) {
    const apply = async (verb) => counted((await post(`dead/${verb}`, { queue: home, error, seen })).count, "job");
    const narrowed = error ? ` with “${error}” in the error` : "";
    const inside = messages.map((each) => `${number(each.count)} × ${each.text}`);
    const onlyThese = "Jobs that have failed since this page counted them are left alone.";
    return [
      action(`Replay${suffix}`, about, {
        ask: {
          title: "Replay dead letters?",
          text: [`This runs ${what}${narrowed} again, with retries reset.`, ...inside, onlyThese],
          danger: false,
        },
        run: async () => `Replayed ${await apply("replay")}.`,
      }),
      action(`Delete${suffix}`, about, {
        tone: "danger",
        ask: {
          title: "Delete dead letters?",
          text: [
            `This deletes ${what}${narrowed}. That cannot be undone.`,
            ...inside,
            steps > 0 && `That includes ${counted(steps, "workflow step")}. ${WORKFLOW_LOSS}`,
            onlyThese,
          ],
        },
        run: async () => `Deleted ${await apply("delete")}.`,
      }),
    ];
  }

  function groupActions(group) {
    const { task, type, count } = group;
    return bulkActions("", `${task} ${type}`, `${counted(count, `${task} job`)} that failed with ${type}`, group);
  }

  function content() {
    const { groups, seen, read } = listing;
    if (listing.problem) return empty("off", "The count did not finish", listing.problem.message, " ", again());
    if (!groups) {
      const bar = h("span.block", meter(read, Math.max(total(), read), "Dead letters counted"));
      return empty("search", "Counting…", `${number(read)} of ${number(Math.max(total(), read))} so far`, bar);
    }
    if (groups.length) {
      return [
        table(columns(groupActions), groups, (group) => group.id),
        seen.length > groups.length &&
          h("footer.pager.muted", `The largest ${groups.length} of ${number(seen.length)} groups`),
      ];
    }
    if (error && read) {
      const clear = h("a", { href: here({ error: null }) }, "Show them all");
      return empty("search", "No dead letters match", `None of ${number(read)} has “${error}” in its error. `, clear);
    }
    const advice = "A job that runs out of retries is kept here until you replay or delete it.";
    return empty("done", "No dead letters", advice);
  }

  const again = () => button("Count again", shared.refresh);

  return {
    title: "Dead letters",
    section: "dead",

    // Groups hold still while someone reads them; a notice says when the total has changed.
    async load(isPoll) {
      if (!isPoll || (listing.groups && !listing.read && total())) await count();
    },

    draw() {
      const { groups, count, read } = listing;
      const where = queue ? `in ${queue}` : "in every queue";
      const summary = error
        ? `${number(count)} of ${counted(read, "dead letter")} match`
        : `${counted(count, "job")} failed for good`;
      return [
        header(
          "Dead letters",
          count ? `${summary}, grouped by task, error type and where it was raised` : "Jobs that failed for good",
          queueSelect(shared.queues, queue, (name) => go(here({ queue: name }))),
          filterBox("Text in the error", error, (text) => go(here({ error: unquoted(text) }))),
          count > 0 && bulkActions(" all", "dead letters", `the ${counted(count, "dead letter")} ${where}`, listing),
        ),
        groups &&
          totalWhenCounted !== total() &&
          notice(
            "",
            h("span", `The total has gone from ${number(totalWhenCounted)} to ${number(total())} since this count.`),
            again(),
          ),
        h("section.card", { "data-key": "groups" }, content()),
      ];
    },

    close: () => counting?.abort(),
  };
}

// How many have been read, each time the server says so, and then the whole reply.
async function* repliesOf(url, signal) {
  let reply;
  try {
    const reader = (await fetch(url, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      text += chunk.value;
      const progress = text.match(/^\{"progress":\[([\d,]*\d)$/);
      if (progress) yield { read: Number(progress[1].split(",").at(-1)) };
    }
    reply = parseExactly(text);
  } catch {
    throw new ApiError({ error: "unreachable", message: "The request got no complete answer." });
  }
  if (!reply.groups) throw new ApiError({ error: "error", message: "The request was refused.", ...reply });
  yield reply;
}

function columns(groupActions) {
  const task = ({ task, queue }) =>
    h(
      "div.stack",
      h("a.name", { href: link("jobs", { queue, state: "failure", task }) }, task),
      h("span.muted", queue),
    );
  return [
    ["Task", task, "lead"],
    ["Error", errorCell, "wide"],
    ["Jobs", ({ count }) => h("b.size", number(count)), "figure"],
    ["First", (group) => when(group.oldest_at), "figure"],
    ["Last", (group) => when(group.newest.finished_at), "figure"],
    ["", groupActions, "actions"],
  ];
}

function errorCell({ type, raised_at: place, messages, count, newest, newest_ids: ids, queue }) {
  const line = (text, size) =>
    h("li", h("span.clip.two", { title: text }, text), size < count && h("span.muted", `× ${number(size)}`));
  const others = count - sum(messages, (each) => each.count);
  return h(
    "div.stack",
    h(
      "a.error",
      { href: link("job", { id: newest.id, queue }) },
      h("b", type),
      place && h("span.muted", ` at ${place}`),
    ),
    h(
      "ul.messages",
      messages.map((each) => line(each.text || "(no message)", each.count)),
      others > 0 && line("other messages", others),
    ),
    h("span.mono.muted.clip", count > 1 && "Newest · ", inline(newest.data)),
    count > 1 &&
      h(
        "details.samples",
        h("summary", count > ids.length ? `Newest ${ids.length} jobs` : `All ${count} jobs`),
        ids.map((id) => jobLink({ id, queue })),
      ),
  );
}
