// Polls the router, and asks for the admin key when it is refused.

import { forgetOutage, offerModels } from "./chat.js";
import { doubtWorkers, showHandoffs, showWorkers } from "./cluster.js";
import { showUsage } from "./keys.js";
import { showPlots } from "./plots.js";
import { showRequests } from "./requests.js";
import { bearer, byId, element, update } from "./show.js";

const PAUSE_MS = 1000;
const TIMEOUT_MS = 10000;

class Locked extends Error {}

async function get(path) {
  const headers = bearer();
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401 || response.status === 403) throw new Locked();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.text();
}

async function refresh() {
  const view = JSON.parse(await get("v1/cluster"));
  const [recent, metrics] = await Promise.all([get("v1/cluster/requests").then(JSON.parse), get("metrics")]);
  const served = [...new Set(view.workers.flatMap((worker) => [worker.model, ...worker.adapters]))].sort();
  const models = [...new Set([...served, ...view.absent_models.map((model) => model.name)])];
  update(byId("models"), [element("span", "", models.join(", "))]);
  byId("cluster").hidden = false;
  offerModels(models);
  showWorkers(view);
  showUsage(view);
  showHandoffs(recent.requests);
  showRequests(recent.requests);
  showPlots(metrics, view.workers);
}

function showConnection(state, detail = "") {
  Object.assign(byId("connection"), { className: `pill ${state}`, textContent: state, title: detail });
  byId("cluster").classList.toggle("stale", state !== "live");
  byId("outage").hidden = state !== "offline";
  if (state === "live") forgetOutage();
  else doubtWorkers();
}

function askForKey() {
  showConnection("locked");
  byId("login-error").textContent = sessionStorage.getItem("adminKey") ? "That is not the admin key." : "";
  sessionStorage.removeItem("adminKey");
  byId("cluster").hidden = true;
  byId("login").hidden = false;
  byId("admin-key").focus();
}

async function poll() {
  try {
    if (!document.hidden) {
      await refresh();
      showConnection("live");
    }
  } catch (error) {
    if (error instanceof Locked) return askForKey();
    showConnection("offline", error.message);
  }
  setTimeout(poll, PAUSE_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("adminKey", byId("admin-key").value);
  byId("login").reset();
  byId("login").hidden = true;
  poll();
});

poll();
