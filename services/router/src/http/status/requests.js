// Recent requests, each as a bar of its phases on one scale.

import { bar, byId, bytes, duration, element, figure, pill } from "./show.js";

let latest = [];
/** By key. Rows are kept between polls, so that an open one stays open and its text stays selected. */
let rows = new Map();

const keyOf = (request) => `${request.started_at_ms} ${request.total_ms} ${request.request_id}`;

function phases({ queue_ms, prefill_ms, transfer_ms, decode_ms, total_ms }) {
  const other = Math.max(0, total_ms - queue_ms - prefill_ms - transfer_ms - decode_ms);
  return [["queue", queue_ms], ["prefill", prefill_ms], ["transfer", transfer_ms], ["other", other], ["decode", decode_ms]];
}

function row(request) {
  const facts = {
    Request: request.request_id,
    Model: request.model,
    Phases: phases(request).map(([name, ms]) => `${name} ${duration(ms)}`).join(" · "),
    "First token": request.generated_tokens ? duration(request.first_token_ms) : "none",
    Tokens: `${figure(request.prompt_tokens)} in the prompt, ${figure(request.cached_tokens)} of them cached · ` +
      `${figure(request.generated_tokens)} generated`,
    Workers: [...new Set([request.prefill_worker, request.decode_worker])].join(" → ") || "none",
    Moved: bytes(request.transfer_bytes),
    Failovers: request.failovers,
  };
  const summary = element("summary", "",
    element("span", "faint", new Date(request.started_at_ms).toLocaleTimeString("en-GB")),
    element("code", "", request.request_id),
    element("span", "", pill(request.outcome)),
    bar(phases(request), request.total_ms),
    element("span", "number", duration(request.total_ms)),
  );
  const list = Object.entries(facts).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  return element("details", "", summary, element("dl", "", ...list));
}

export function showRequests(requests) {
  latest = requests;
  rows = new Map(requests.map((request) => [keyOf(request), rows.get(keyOf(request)) ?? row(request)]));
  const [wanted, order] = [byId("filter").value.trim(), byId("order").value];
  const matches = (request) =>
    [request.request_id, request.prefill_worker, request.decode_worker, request.outcome].some((text) => text.includes(wanted));
  const shown = requests.filter(matches).sort((a, b) => b[order] - a[order]);
  const longest = Math.max(1, ...shown.map((request) => request.total_ms));
  const made = shown.map((request) => {
    const made = rows.get(keyOf(request));
    made.querySelector(".bar").style.width = `${Math.max(1, (100 * request.total_ms) / longest)}%`;
    return made;
  });
  arrange(byId("requests"), made.length ? made : [element("p", "faint", "No such request has ended lately.")]);
}

/** Like `replaceChildren`, but leaves alone those that are already in place. */
function arrange(parent, children) {
  const kept = new Set(children);
  [...parent.children].filter((child) => !kept.has(child)).forEach((child) => child.remove());
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

for (const id of ["filter", "order"]) byId(id).addEventListener("input", () => showRequests(latest));
