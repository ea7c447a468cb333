// Shows the workers, and the handoffs of pages between them.

import { arrange, bar, byId, bytes, element, figure, pill, update } from "./show.js";

const PAGE_STATES = ["in_use", "quarantined", "cached", "free"];

/** Each worker's table row, by the worker's id. */
let rows = new Map();

const cell = (...children) => element("td", "", ...children);
const number = (text) => element("td", "number", text);
/** The ranks of a group stay together. */
const sortKey = ({ id, group }) => (group ? `${group.id} ${String(group.rank).padStart(3, "0")}` : id);

function workerCells({ id, address, role, state, weight_version, device, kv_type, running, waiting, pages, transfer, group }) {
  const counts = PAGE_STATES.filter((name) => pages[name] || name !== "quarantined")
    .map((name) => `${figure(pages[name])} ${name.replace("_", " ")}`);
  const place = group ? `${address} · rank ${group.rank} of ${group.id}` : address;
  return [
    cell(element("code", "", id), element("small", "", place)),
    cell(pill(role)),
    element("td", "state", pill(state)),
    cell(element("code", "", weight_version)),
    cell(device, element("small", "", `${kv_type} KV`)),
    number(running),
    number(waiting),
    cell(bar(PAGE_STATES.map((name) => [name, pages[name]]), pages.total), element("small", "", counts.join(" · "))),
    cell(transfer.transport),
    number(bytes(transfer.bytes_sent)),
    number(bytes(transfer.bytes_received)),
  ];
}

export function showWorkers({ workers, unreachable, absent_models, discovery_error, rollouts, rollout_error }) {
  const sorted = workers.toSorted((a, b) => b.role.localeCompare(a.role) || sortKey(a).localeCompare(sortKey(b)));
  rows = new Map(sorted.map(({ id }) => [id, rows.get(id) ?? element("tr")]));
  sorted.forEach((worker) => update(rows.get(worker.id), workerCells(worker)));
  arrange(byId("workers"), [...rows.values()]);
  const troubles = [
    ...(discovery_error ? [`The router cannot reach etcd: ${discovery_error}`] : []),
    ...(rollout_error ? [`The router cannot follow rollouts: ${rollout_error}`] : []),
    ...absent_models.map(({ name, held }) => `${name} has no worker; requests held: ${figure(held)}`),
    ...(workers.length ? [] : ["No worker has joined."]),
    ...workers.filter((worker) => worker.reason).map((worker) => `${worker.id} gets no requests: ${worker.reason}`),
    ...workers.filter((worker) => worker.warning).map((worker) => `${worker.id} warns: ${worker.warning}`),
    ...unreachable.map((worker) => `${worker.address} is unreachable: ${worker.error}`),
  ];
  update(byId("troubles"), troubles.map((text) => element("p", "error", text)));
  showVersions(rollouts);
}

/** A lone version that no step has named is in the workers' table already. */
function showVersions(rollouts) {
  const shown = rollouts.filter(({ versions }) => versions.some(({ standing, percent }) => standing !== "open" || percent < 100));
  byId("rollouts").hidden = !shown.length;
  update(byId("versions"), shown.flatMap(({ model, versions }) => versions.map(({ name, id, standing, percent, workers, source }) =>
    element("tr", "", cell(model), cell(element("code", "", name), element("small", "", name === id ? "" : id)),
      cell(pill(standing)), number(`${Math.round(100 * percent) / 100}%`), number(workers), cell(source)))));
}

/** Marks every worker's state as unknown, because the router's last report may no longer hold. */
export function doubtWorkers() {
  rows.forEach((row) => update(row.querySelector(".state"), [pill("unknown")]));
}

export function showHandoffs(requests) {
  const pairs = new Map();
  for (const request of requests.filter((request) => request.prefill_worker !== request.decode_worker)) {
    const name = `${request.prefill_worker.slice(0, 8)} → ${request.decode_worker.slice(0, 8)}`;
    const { count, moved } = pairs.get(name) ?? { count: 0, moved: 0 };
    pairs.set(name, { count: count + 1, moved: moved + request.transfer_bytes });
  }
  const lines = [...pairs].sort().map(([name, { count, moved }]) =>
    element("tr", "", cell(element("code", "", name)), number(`${count} ×`), number(bytes(moved))));
  update(byId("handoffs"), [lines.length ? element("table", "", ...lines) : element("span", "faint", "None was split.")]);
}
