// Shows recent requests, each as a bar of its phases on one scale.

import { arrange, bar, byId, bytes, duration, element, figure, pill } from "./show.js";

const PHASES = ["queue", "prefill", "transfer", "other", "decode"];

let latest = [];
/** The rows, by `keyOf`. They are kept between polls, so that an open one stays open and its text stays selected. */
let rows = new Map();

const keyOf = (request) => `${request.started_at_ms} ${request.total_ms} ${request.request_id}`;

const phases = (request) => PHASES.map((name) => [name, request[`${name}_ms`]]);

function row(request) {
  const facts = {
    Request: request.request_id,
    Key: request.key,
    Model: request.model || "not known",
    Version: request.weight_version || "none",
    Phases: phases(request).map(([name, ms]) => `${name} ${duration(ms)}`).join(" · "),
    ...(request.decode_queue_ms >= 1 && { Queue: `${duration(request.decode_queue_ms)} of it for room on the decode worker` }),
    "First token": request.first_token_ms === null ? "none" : duration(request.first_token_ms),
    Tokens: `${figure(request.prompt_tokens)} in the prompt, ${figure(request.cached_tokens)} of them cached · ` +
      `${figure(request.generated_tokens)} generated` +
      (request.refused_tokens ? ` · ${figure(request.refused_tokens)} refused` : ""),
    Workers: [...new Set([request.prefill_worker, request.decode_worker])].join(" → ") || "none",
    Moved: bytes(request.transfer_bytes),
    Failovers: [request.failovers, ...request.failed_over_from.map(({ worker, cause }) => `from ${worker} (${cause})`)].join(" · "),
  };
  const summary = element("summary", "",
    element("span", "faint", new Date(request.started_at_ms).toLocaleTimeString("en-GB")),
    element("code", "", request.request_id),
    element("span", "marks", pill(request.outcome), ...(request.failovers ? [pill("failover")] : [])),
    bar(phases(request), request.total_ms),
    element("span", "number", duration(request.total_ms)),
  );
  const list = Object.entries(facts).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  return element("details", "", summary, element("dl", "", ...list));
}

export function showRequests(requests) {
  latest = requests;
  rows = new Map(requests.map((request) => [keyOf(request), rows.get(keyOf(request)) ?? row(request)]));
  const [wanted, order] = [byId("filter").value.trim().toLowerCase(), byId("order").value];
  const matches = ({ request_id, key, model, weight_version, prefill_worker, decode_worker, outcome, failed_over_from }) =>
    [request_id, key, model, weight_version, prefill_worker, decode_worker, outcome, ...failed_over_from.flatMap(({ worker, cause }) => ["failover", worker, cause])]
      .some((text) => text.toLowerCase().includes(wanted));
  const shown = requests.filter(matches).sort((a, b) => b[order] - a[order]);
  const longest = Math.max(1, ...shown.map((request) => request.total_ms));
  const made = shown.map((request) => {
    const made = rows.get(keyOf(request));
    made.querySelector(".bar").style.width = `${Math.max(1, (100 * request.total_ms) / longest)}%`;
    return made;
  });
  arrange(byId("requests"), made.length ? made : [element("p", "faint", "No such request has ended lately.")]);
  placeTabStop();
}

/** The list is one stop for the Tab key, and the arrow keys move within it. */
function placeTabStop() {
  const summaries = [...byId("requests").querySelectorAll("summary")];
  const stop = summaries.includes(document.activeElement) ? document.activeElement : summaries[0];
  summaries.forEach((summary) => (summary.tabIndex = summary === stop ? 0 : -1));
}

byId("requests").addEventListener("focusin", placeTabStop);
byId("requests").addEventListener("keydown", (event) => {
  const row = event.target.closest("details");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("summary").focus();
});

for (const id of ["filter", "order"]) byId(id).addEventListener("input", () => showRequests(latest));
