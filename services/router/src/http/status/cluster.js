// The workers, and the pages that pass between them.

import { bar, byId, bytes, element, figure, pill } from "./show.js";

const PAGE_STATES = ["in_use", "quarantined", "cached", "free"];

const cell = (...children) => element("td", "", ...children);
const number = (text) => element("td", "number", text);

function workerRow({ id, address, role, state, device, running, waiting, pages, transfer }) {
  const counts = PAGE_STATES.filter((name) => pages[name] || name !== "quarantined")
    .map((name) => `${figure(pages[name])} ${name.replace("_", " ")}`);
  return element("tr", "",
    cell(element("code", "", id), element("small", "", address)),
    cell(pill(role)),
    cell(pill(state)),
    cell(device),
    number(running),
    number(waiting),
    cell(bar(PAGE_STATES.map((name) => [name, pages[name]]), pages.total), element("small", "", counts.join(" · "))),
    cell(transfer.transport),
    number(bytes(transfer.bytes_sent)),
    number(bytes(transfer.bytes_received)),
  );
}

export function showWorkers({ workers, unreachable }) {
  const sorted = workers.toSorted((a, b) => b.role.localeCompare(a.role) || a.id.localeCompare(b.id));
  byId("workers").replaceChildren(...sorted.map(workerRow));
  const troubles = [
    ...(workers.length ? [] : ["No worker has joined."]),
    ...workers.filter((worker) => worker.reason).map((worker) => `${worker.id} is refused: ${worker.reason}`),
    ...workers.filter((worker) => worker.warning).map((worker) => `${worker.id} warns: ${worker.warning}`),
    ...unreachable.map((worker) => `${worker.address} is unreachable: ${worker.error}`),
  ];
  byId("troubles").replaceChildren(...troubles.map((text) => element("p", "error", text)));
}

export function showHandoffs(requests) {
  const pairs = new Map();
  for (const request of requests.filter((request) => request.prefill_worker !== request.decode_worker)) {
    const name = `${request.prefill_worker.slice(0, 8)} → ${request.decode_worker.slice(0, 8)}`;
    const { count, moved } = pairs.get(name) ?? { count: 0, moved: 0 };
    pairs.set(name, { count: count + 1, moved: moved + request.transfer_bytes });
  }
  const rows = [...pairs].sort().map(([name, { count, moved }]) =>
    element("tr", "", cell(element("code", "", name)), number(`${count} ×`), number(bytes(moved))));
  byId("handoffs").replaceChildren(rows.length ? element("table", "", ...rows) : element("span", "faint", "None was split."));
}
