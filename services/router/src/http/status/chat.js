// The chat box. The admin key also opens the clients' routes, so the box needs no key of its own.

import { bearer, byId, duration, element, figure } from "./show.js";

const OUTAGE = "The router cannot be reached.";
/** What to tell the user about an answer that did not come to its own end, by its finish reason. */
const ENDINGS = { length: "cut off at the length limit", abort: "aborted, by a call or because the router is stopping" };

let history = [];
/** The AbortController of the answer that is streaming, if one is. */
let stopper = null;

export function offerModels(models) {
  const select = byId("model");
  if (JSON.stringify(models) === JSON.stringify([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...models.map((name) => new Option(name, name, false, name === select.value)));
}

export function forgetOutage() {
  if (byId("chat-error").textContent === OUTAGE) byId("chat-error").textContent = "";
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The answer was cut off.");
}

async function request(messages, signal) {
  const body = { model: byId("model").value || undefined, messages, stream: true, stream_options: { include_usage: true } };
  const headers = { "Content-Type": "application/json", ...bearer() };
  const response = await fetch("v1/chat/completions", { method: "POST", headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error?.message ?? `The router answered with status ${response.status}.`);
}

/** Streams the reasoning and then `answer` into `bubble`, and returns a line with the TTFT and the token rate. */
async function stream(messages, bubble, answer, signal) {
  const [start, log, reasoning] = [performance.now(), byId("messages"), element("i", "faint")];
  let first, tokens, ending;
  for await (const { error, choices, usage } of events(await request(messages, signal))) {
    if (error) throw new Error(error.message);
    const delta = choices[0]?.delta ?? {};
    const [said, thought] = [delta.content ?? "", delta.reasoning_content ?? delta.reasoning ?? ""];
    tokens = usage?.completion_tokens ?? tokens;
    ending = ENDINGS[choices[0]?.finish_reason] ?? ending;
    if (!said && !thought) continue;
    first ??= performance.now();
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    if (!bubble.firstChild) bubble.append(reasoning, answer);
    reasoning.append(thought);
    answer.appendData(said);
    if (following) log.scrollTop = log.scrollHeight;
  }
  const rate = tokens > 1 && first ? ` · ${figure((1000 * (tokens - 1)) / (performance.now() - first))} tokens/s` : "";
  return `${ending ? `${ending} · ` : ""}${first ? `first token after ${duration(first - start)}` : "no text"}${rate}`;
}

async function ask(question) {
  const [log, asked, bubble, answer] = [byId("messages"), element("p", "user", question), element("p", "assistant"), new Text()];
  const messages = [...history, { role: "user", content: question }];
  log.append(asked, bubble);
  log.scrollTop = log.scrollHeight;
  byId("question").value = byId("chat-error").textContent = "";
  byId("send").textContent = "Stop";
  stopper = new AbortController();
  try {
    log.append(element("small", "", await stream(messages, bubble, answer, stopper.signal)));
  } catch (error) {
    if (bubble.isConnected && bubble.firstChild) log.append(element("small", "", stopper.signal.aborted ? "stopped" : "broken off"));
    // Whatever goes wrong with the network, `fetch` throws a TypeError in the browser's own words.
    if (!stopper.signal.aborted) byId("chat-error").textContent = error instanceof TypeError ? OUTAGE : error.message;
  }
  stopper = null;
  byId("send").textContent = "Send";
  if (!asked.isConnected) return;
  if (bubble.firstChild) {
    history = [...messages, { role: "assistant", content: answer.data }];
  } else {
    // Nothing was answered, so the question goes back to be sent again.
    asked.remove();
    bubble.remove();
    byId("question").value ||= question;
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (stopper) stopper.abort();
  else if (byId("question").value.trim()) ask(byId("question").value);
});

// The second click of a double click would find the button changed to Stop.
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});

byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!stopper) byId("ask").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  stopper?.abort();
  history = [];
  byId("messages").replaceChildren();
  byId("chat-error").textContent = "";
});
