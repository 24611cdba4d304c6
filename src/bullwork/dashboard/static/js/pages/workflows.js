import { get, link } from "../api.js";
import { h } from "../dom.js";
import { when } from "../format.js";
import { empty, header, heldNote, isPointingAtRows, progress, stateBadge, table } from "../parts.js";

const COLUMNS = [
  [
    "Workflow",
    ({ id, tasks }) => h("div.stack", h("span.name", tasks[0]), h("a.mono", { href: link("workflow", { id }) }, id)),
    "lead",
  ],
  ["Then", ({ tasks }) => h("span.clip.two.muted", tasks.slice(1).join(", ")), "wide"],
  ["State", ({ state }) => stateBadge(state), "half"],
  ["Steps done", ({ done, total }) => progress({ done, total })],
  ["Error", ({ error }) => error?.type ?? "–", "half"],
  ["Started", (each) => when(each.started_at), "figure"],
];

export function open() {
  let reply;
  let isHeld = false;

  return {
    title: "Workflows",
    section: "workflows",

    async load(isPoll) {
      isHeld = isPoll && isPointingAtRows();
      if (!isHeld) reply = await get("workflows");
    },

    draw() {
      const { workflows, partial } = reply;
      return [
        header("Workflows", ["Those that are running, or that failed and can resume", heldNote(isHeld)]),
        h(
          "section.card",
          workflows.length
            ? table(COLUMNS, workflows, (each) => each.id)
            : empty("workflows", "No open workflows", "To see one that has succeeded, open any of its jobs."),
          partial &&
            h("footer.pager.muted", `Only ${workflows.length} are listed. Open any job to reach its workflow.`),
        ),
      ];
    },
  };
}
