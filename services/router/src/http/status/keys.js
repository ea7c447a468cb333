// Shows what each key has used of each model.

import { byId, element, figure, update } from "./show.js";

function row({ key, model, requests, refused_requests, prompt_tokens, cached_tokens, generated_tokens, refused_tokens }) {
  const ended = Object.values(requests).reduce((total, count) => total + count, 0);
  const counts = [ended, refused_requests, prompt_tokens, cached_tokens, generated_tokens, refused_tokens];
  const numbers = counts.map((count) => element("td", "number", figure(count)));
  return element("tr", "", element("td", "", key), element("td", "", model), ...numbers);
}

export function showUsage({ usage, keys_error }) {
  update(byId("usage"), usage.map(row));
  byId("keys-error").textContent = keys_error ? `The key file was refused, and the older keys stay: ${keys_error}` : "";
}
