// Draws a workflow from left to right. Chains and groups nest, so columns by depth leave few crossings.

import { link } from "./api.js";
import { svg } from "./dom.js";
import { stateName } from "./parts.js";

const [WIDTH, HEIGHT, JOIN, GAP_X, GAP_Y, MARGIN] = [190, 50, 10, 48, 12, 20];
const FITS = 22;
// A tall column is not centred on, or its neighbours would be out of sight.
const CENTRE_WITHIN = 8 * (HEIGHT + GAP_Y);

// Each node goes one column past the furthest of those it waits for.
function inColumns({ steps, joins, edges }) {
  const nodes = new Map();
  for (const step of steps) nodes.set(step.id, { step, width: WIDTH });
  for (const id of joins) nodes.set(id, { width: JOIN });
  for (const [id, node] of nodes) Object.assign(node, { id, before: [] });
  for (const [from, to] of edges) nodes.get(to).before.push(nodes.get(from));
  const depth = (node) => (node.depth ??= Math.max(-1, ...node.before.map(depth)) + 1);
  const columns = [];
  for (const node of nodes.values()) (columns[depth(node)] ??= []).push(node);
  return columns;
}

function place(columns) {
  const pitch = HEIGHT + GAP_Y;
  const height = Math.max(...columns.map((column) => column.length)) * pitch;
  let x = MARGIN;
  for (const column of columns) {
    const top = Math.max(Math.min(height, CENTRE_WITHIN) - column.length * pitch, 0) / 2;
    column.forEach((node, row) => Object.assign(node, { x, y: MARGIN + top + row * pitch + HEIGHT / 2 }));
    x += Math.max(...column.map((node) => node.width)) + GAP_X;
  }
  return { width: x - GAP_X + MARGIN, height: height - GAP_Y + 2 * MARGIN };
}

function edge(from, to) {
  const bend = to.x - GAP_X;
  const middle = bend + GAP_X / 2;
  const d = `M${from.x + from.width} ${from.y}H${bend}C${middle} ${from.y} ${middle} ${to.y} ${to.x} ${to.y}`;
  return svg("path.edge", { d });
}

function box({ id, step, x, y }) {
  if (!step) return svg("circle.join", { cx: x + JOIN / 2, cy: y, r: JOIN / 2, "data-key": id });
  const idle = step.waiting ? "waiting" : step.reason === "skipped" && "skipped";
  const status = idle || stateName(step.state);
  const name = step.task.length > FITS ? `…${step.task.slice(1 - FITS)}` : step.task;
  const attributes = { class: idle ? "idle" : step.state, "aria-label": `${step.task}, ${status}`, "data-key": id };
  return svg(
    "a.node",
    { href: link("job", { id, queue: step.queue }), ...attributes },
    svg("title", `${step.task} in ${step.queue}`),
    svg("rect", { x, y: y - HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text.task", { x: x + 12, y: y - 4 }, name),
    svg("circle", { cx: x + 15, cy: y + 10, r: 3 }),
    svg("text.status", { x: x + 24, y: y + 14 }, status),
  );
}

export function drawGraph(graph) {
  const columns = inColumns(graph);
  if (!columns.length) return null;
  const size = place(columns);
  const nodes = columns.flat();
  const edges = nodes.flatMap((node) => node.before.map((from) => edge(from, node)));
  return svg("svg", { ...size, role: "group", "aria-label": "The workflow’s steps" }, svg("g", edges), nodes.map(box));
}
