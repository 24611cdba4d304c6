import { get, link } from "../api.js";
import { h } from "../dom.js";
import { number, span, when } from "../format.js";
import { button, card, empty, header, queueSelect, table } from "../parts.js";
import { go, shared } from "../state.js";

const columns = (readAt) => [
  ["Key", ({ key }) => h("span.name.mono", key || '""'), "lead"],
  ["Kind", ({ kind }) => kind],
  ["Waiting", ({ waiting }) => number(waiting), "figure"],
  ["Oldest", ({ waiting_since: since }) => span(readAt - since), "figure"],
];

export function open({ queue }) {
  let reading;
  let reply;

  function readAgain() {
    reading = null;
    shared.refresh();
  }

  return {
    title: "Keys",
    section: "keys",

    // Reading the keys scans the queue, so only a person starts it, even after it has failed.
    async load() {
      reading ??= get("keys", { queue }).catch((error) => ({ error }));
      reply = await reading;
      if (reply.error?.code === "unsupported") throw reply.error;
    },

    draw() {
      const again = button("Read again", readAgain);
      if (reply.error) {
        return [header("Keys", null, again), h("div.card", empty("off", "That did not work", reply.error.message))];
      }
      const choices = reply.queues.map((name) => ({ name }));
      const list = (title, keys) =>
        card(
          title,
          table(columns(reply.now), keys, (each) => keys.indexOf(each)),
        );
      const nothing = reply.queues.includes(reply.queue)
        ? empty("keys", "No key has a backlog", `No job with a key was waiting in ${reply.queue}.`)
        : empty("keys", "No keys", "Give a task a ", h("code", "fair_key"), " or an ", h("code", "order_key"), ".");
      return [
        header(
          "Keys",
          ["Whose jobs are waiting · read ", when(reply.now), ", and not refreshed by itself"],
          reply.queue && queueSelect(choices, reply.queue, (name) => go(link("keys", { queue: name })), null),
          again,
        ),
        reply.largest.length
          ? h("div.halves", list("Busiest", reply.largest), list("Longest waiting", reply.oldest))
          : h("div.card", nothing),
      ];
    },
  };
}
