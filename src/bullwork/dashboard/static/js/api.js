// The JSON API. Addresses are relative, so the dashboard works under any path.

export class ApiError extends Error {
  constructor(reply) {
    super(reply.message);
    this.reply = reply;
    this.code = reply.error;
  }
}

export function query(values = {}) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  return text.size ? `?${text}` : "";
}

export const link = (page, values) => `#/${page}${query(values)}`;

// Built from the path alone, since fetch refuses an address that was typed with a password in it.
export const address = (path, values) => `${location.origin}${location.pathname}api/${path}${query(values)}`;

export const get = (path, values) => request(address(path, values), { signal: AbortSignal.timeout(15_000) });

const send = (path, body) =>
  request(address(path), { method: "POST", headers: { "content-type": "application/json" }, body });

export const post = (path, body) => send(path, JSON.stringify(body));

// Adds a member as it was typed, since parsing it would turn 10.0 into 10. It throws if that is not one JSON value.
export async function postWithJson(path, body, name, text) {
  JSON.parse(text);
  return send(path, `${JSON.stringify(body).slice(0, -1)},${JSON.stringify(name)}:${text}}`);
}

// Keeps the digits of integers too large for a JavaScript number, such as 64-bit ids. In a job's data and result,
// which are only ever shown, it also keeps 10.0 apart from 10.
export function parseExactly(text) {
  const wholeFloats = new Map();

  function withFloats(holder, key) {
    const value = holder[key];
    // Data that itself looks like a job comes past here twice.
    if (wholeFloats.get(holder)?.delete(key)) return JSON.rawJSON(`${value}.0`);
    if (value instanceof Object) for (const name of Object.keys(value)) value[name] = withFloats(value, name);
    return value;
  }

  return JSON.parse(text, function (key, value, context) {
    if (!JSON.rawJSON) return value;
    if (typeof value === "number") {
      if (Math.abs(value) > Number.MAX_SAFE_INTEGER) return JSON.rawJSON(context.source);
      if (context.source.endsWith(".0")) wholeFloats.set(this, (wholeFloats.get(this) ?? new Set()).add(key));
    }
    return (key === "data" || key === "value") && "enqueued_at" in this ? withFloats(this, key) : value;
  });
}

async function request(url, options) {
  let response, reply;
  try {
    response = await fetch(url, options);
    reply = parseExactly(await response.text());
  } catch {
    const message = response ? `It answered with status ${response.status}.` : "The request got no answer.";
    throw new ApiError({ error: "unreachable", message });
  }
  if (!response.ok) throw new ApiError({ error: "error", message: `Status ${response.status}.`, ...reply });
  return reply;
}
