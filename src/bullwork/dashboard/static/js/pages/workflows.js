import { get, link } from "../api.js";
import { h } from "../dom.js";
import { counted, number, when } from "../format.js";
import { pager } from "../pager.js";
import { empty, filterBox, header, heldNote, isPointingAtRows, progress, stateBadge, table } from "../parts.js";
import { go } from "../state.js";

const TABS = [
  [undefined, "All"],
  ["started", "Running"],
  ["failure", "Failed"],
  ["revoked", "Revoked"],
];
const PAGE_SIZE = 50;

function failedAt({ failed_job: id, failed_task: task, failed, error }) {
  if (!id) return "–";
  const others = failed > 1 && `, and ${number(failed - 1)} more`;
  return h("div.stack", h("a", { href: link("job", { id }) }, task), h("span.muted", error.type, others));
}

const COLUMNS = [
  [
    "Workflow",
    ({ id, tasks }) => h("div.stack", h("span.name", tasks[0]), h("a.mono", { href: link("workflow", { id }) }, id)),
    "lead",
  ],
  ["Then", ({ tasks }) => h("span.clip.two.muted", tasks.slice(1).join(", ")), "wide"],
  ["State", ({ state }) => stateBadge(state), "half"],
  ["Steps done", ({ done, total }) => progress({ done, total })],
  ["Stopped at", failedAt, "half"],
  ["Started", (each) => when(each.started_at), "figure"],
];

export function open({ state, match, cursor }) {
  const here = (changes) => link("workflows", { state, match, ...changes });
  let page;
  let isHeld = false;

  return {
    title: "Workflows",
    section: "workflows",

    async load(isPoll) {
      isHeld = isPoll && isPointingAtRows();
      if (!isHeld) page = await get("workflows", { state, match, cursor, limit: PAGE_SIZE });
      // The server ends a page early when it has searched for long.
      this.isCostly = Boolean(page.cursor) && page.workflows.length < PAGE_SIZE;
    },

    draw() {
      const tab = ([each, label]) =>
        h("a", { href: here({ state: each }), "aria-current": each === state && "true" }, label);
      const search = filterBox("Task or id", match, (text) => go(here({ match: text })));
      return [
        header("Workflows", ["Those that are running, or that failed and can resume", heldNote(isHeld)], search),
        h(
          "section.card",
          h("nav.tabs", { "aria-label": "States" }, TABS.map(tab)),
          page.workflows.length ? table(COLUMNS, page.workflows, (each) => each.id) : nothing(),
          pager(`${counted(page.workflows.length, "workflow")} on this page`, here, cursor, page.cursor),
        ),
      ];
    },
  };

  function nothing() {
    if (page.cursor) return empty("search", "None so far", "None of those searched matches. Next searches on.");
    const title = cursor ? "No more workflows" : state || match ? "No open workflow matches" : "No open workflows";
    const byId = match && [", or ", h("a", { href: link("workflow", { id: match }) }, `look for the id ${match}`)];
    const unlisted = "One that has succeeded, or has no dead letter to resume from, is not listed. Open any of its jobs";
    return empty("workflows", title, unlisted, byId, ".");
  }
}
