// Draws a workflow from left to right, each step one column past the furthest of those it waits for.

import { link } from "./api.js";
import { svg } from "./dom.js";
import { counted } from "./format.js";
import { stateName } from "./parts.js";

const [HEIGHT, JOIN, GAP_X, GAP_Y, MARGIN] = [50, 10, 44, 12, 20];
const [LETTER, PADDING, NARROWEST, MOST_LETTERS] = [8, 24, 112, 28];
// Columns are centred within at most this height. Centred on a very tall column, its neighbours would be out of sight.
const CENTRE_WITHIN = 8 * (HEIGHT + GAP_Y);

function linkedNodes({ steps, joins, edges, gaps }) {
  const nodes = new Map();
  const add = (id, node) => nodes.set(id, { id, before: [], after: [], ...node }).get(id);
  const connect = (from, to) => from.after.push(to) && to.before.push(from);
  for (const step of steps) {
    const name = step.task.length > MOST_LETTERS ? `…${step.task.slice(1 - MOST_LETTERS)}` : step.task;
    add(step.id, { step, name, width: Math.max(NARROWEST, name.length * LETTER + PADDING) });
  }
  for (const id of joins) add(id, { width: JOIN, isJoin: true });
  for (const [from, to] of edges) connect(nodes.get(from), nodes.get(to));

  // With its middle left out, a long chain would look like two that run side by side.
  for (const { source, targets, omitted } of gaps) {
    const gap = add(`after ${source}`, { width: NARROWEST, note: counted(omitted, "more step") });
    connect(nodes.get(source), gap);
    for (const id of targets) connect(gap, nodes.get(id));
  }
  return [...nodes.values()];
}

// An edge that skips columns gets an empty place in each, so that it never runs behind another step.
function inColumns(nodes) {
  const depth = (node) => (node.depth ??= Math.max(-1, ...node.before.map(depth)) + 1);
  const columns = [];
  for (const node of nodes) (columns[depth(node)] ??= []).push(node);
  for (const node of nodes) {
    node.before = node.before.map((from) => {
      while (from.depth + 1 < node.depth) {
        from = { depth: from.depth + 1, width: 0, before: [from] };
        columns[from.depth].push(from);
      }
      return from;
    });
  }
  return columns;
}

function place(columns) {
  const pitch = HEIGHT + GAP_Y;
  const height = Math.max(...columns.map((column) => column.length)) * pitch;
  const pull = ({ before }) => before.reduce((total, from) => total + from.y / before.length, 0);
  let x = MARGIN;
  for (const column of columns) {
    const top = Math.max(Math.min(height, CENTRE_WITHIN) - column.length * pitch, 0) / 2;
    const widest = Math.max(...column.map((node) => node.width));
    column.sort((a, b) => pull(a) - pull(b));
    column.forEach((node, row) => {
      Object.assign(node, { x, y: MARGIN + top + row * pitch + HEIGHT / 2, width: node.step ? widest : node.width });
    });
    x += widest + GAP_X;
  }
  return { width: x - GAP_X + MARGIN, height: height - GAP_Y + 2 * MARGIN };
}

function edgesInto(to) {
  const [bend, middle] = [to.x - GAP_X, to.x - GAP_X / 2];
  const curve = (from) =>
    `M${from.x + from.width} ${from.y}H${bend}C${middle} ${from.y} ${middle} ${to.y} ${to.x} ${to.y}`;
  return to.before.map((from) => svg("path.edge", { d: curve(from) }));
}

function box({ id, step, name, note, isJoin, x, y, width }) {
  if (isJoin) return svg("circle.join", { cx: x + JOIN / 2, cy: y, r: JOIN / 2, "data-key": id });
  if (!step) return note && svg("text.note", { x: x + width / 2, y: y + 4, "data-key": id }, note);
  const idle = step.waiting ? "waiting" : step.reason === "skipped" && "skipped";
  const status = idle || stateName(step.state);
  const attributes = { class: idle ? "idle" : step.state, "aria-label": `${step.task}, ${status}`, "data-key": id };
  return svg(
    "a.node",
    { href: link("job", { id, queue: step.queue }), ...attributes },
    svg("title", `${step.task} in ${step.queue}`),
    svg("rect", { x, y: y - HEIGHT / 2, width, height: HEIGHT, rx: 8 }),
    svg("text.task", { x: x + 12, y: y - 4 }, name),
    svg("circle", { cx: x + 15, cy: y + 10, r: 3 }),
    svg("text.status", { x: x + 24, y: y + 14 }, status),
  );
}

export function drawGraph(graph) {
  const columns = inColumns(linkedNodes(graph));
  if (!columns.length) return null;
  const size = place(columns);
  const nodes = columns.flat();
  const edges = nodes.map(edgesInto);
  return svg("svg", { ...size, role: "group", "aria-label": "The workflow’s steps" }, svg("g", edges), nodes.map(box));
}
