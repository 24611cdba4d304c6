// Builds and updates the page. Strings only ever become text nodes and attribute values, never markup.

const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];

export const h = (tag, ...rest) => build(tag, (name) => document.createElement(name), rest);
export const svg = (tag, ...rest) =>
  build(tag, (name) => document.createElementNS("http://www.w3.org/2000/svg", name), rest);

// `tag` may carry classes, as in "div.card.wide". A plain object after it holds the attributes.
function build(tag, create, rest) {
  const [name, ...classes] = tag.split(".");
  const { class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = create(name);
  if (classes.length || more) element.setAttribute("class", [...classes, more ?? ""].join(" ").trim());
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) element[key] = value;
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  for (const child of nodes(rest)) element.append(child);
  return element;
}

function nodes(children) {
  return [children]
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

// Makes `parent` hold `children` by changing only what differs, so that a refresh keeps focus, selected text
// and scroll positions. `data-key` tells siblings apart; `data-keep` leaves an element's insides alone.
export function patch(parent, children) {
  const fresh = nodes(children);
  const wanted = new Set(fresh.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) === undefined) continue;
    if (wanted.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove();
  }
  let next = parent.firstChild;
  for (const node of fresh) {
    const key = keyOf(node);
    const old = key === undefined ? next && keyOf(next) === undefined && next : keyed.get(key);
    keyed.delete(key);
    const same = old && old.nodeName === node.nodeName;
    if (old && old === next) next = next.nextSibling;
    else if (same) parent.insertBefore(old, next);
    if (same) {
      update(old, node);
    } else {
      if (old) old.remove();
      parent.insertBefore(node, next);
    }
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

const keyOf = (node) => node.dataset?.key;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Whether a <details> is open is the reader's choice.
  const ours = (name) => name !== "open";
  const hasNewValue = old.getAttribute("value") !== fresh.getAttribute("value");
  for (const name of old.getAttributeNames().filter(ours)) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const name of fresh.getAttributeNames().filter(ours)) {
    if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  if (!old.hasAttribute("data-keep")) patch(old, [...fresh.childNodes]);
  // A field that someone has touched ignores its attributes.
  if (hasNewValue && old.matches("input, select")) old.value = fresh.getAttribute("value") ?? "";
}
