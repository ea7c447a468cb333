// Plots the last two minutes. Each point is the change in the router's counters over the ten seconds before it.

import { byId, bytes, duration, element, figure } from "./show.js";

const SPAN_MS = 120000;
const WINDOW_MS = 10000;
const SVG = "http://www.w3.org/2000/svg";

const latency = (title, histogram) => ({
  title,
  format: duration,
  lines: { median: (a, b) => quantile(0.5, a[histogram], b[histogram]), p95: (a, b) => quantile(0.95, a[histogram], b[histogram]) },
});
const perSecond = (change, a, b) => (change < 0 ? NaN : (1000 * change) / (b.time - a.time));
const received = (a, b) => [...b.received].reduce((sum, [id, total]) => sum + total - (a.received.get(id) ?? total), 0);

/** Each of a plot's lines is a function from two samples to a value, or to NaN for a gap. */
const PLOTS = [
  latency("First token", "ttft"),
  latency("Token gap", "itl"),
  { title: "Output", format: (rate) => `${figure(rate)} tokens/s`, lines: { rate: (a, b) => perSecond(b.tokens - a.tokens, a, b) } },
  { title: "KV transfer", format: (rate) => `${bytes(rate)}/s`, lines: { rate: (a, b) => perSecond(received(a, b), a, b) } },
];

let samples = [];

/** Reads the counters that the plots need, summed over all models. */
function sample(metrics, workers) {
  const received = new Map(workers.map((worker) => [worker.id, worker.transfer.bytes_received]));
  const taken = { time: performance.now(), tokens: 0, ttft: new Map(), itl: new Map(), received };
  for (const [, name, labels, value] of metrics.matchAll(/^(baton_\w+)\{(.*)\} (\S+)$/gm)) {
    const { le, phase } = Object.fromEntries([...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((match) => match.slice(1)));
    const count = (buckets) => buckets.set(le, (buckets.get(le) ?? 0) + Number(value));
    if (name === "baton_generated_tokens_total") taken.tokens += Number(value);
    if (name === "baton_token_gap_seconds_bucket") count(taken.itl);
    if (name === "baton_request_phase_seconds_bucket" && phase === "first_token") count(taken.ttft);
  }
  return taken;
}

/** Gives a quantile in milliseconds, interpolated within its bucket as Prometheus does. */
function quantile(share, before, after) {
  const added = (bound) => after.get(bound) - (before.get(bound) ?? 0);
  const rank = share * added("+Inf");
  if (!(rank > 0)) return NaN;
  let [lower, below] = [0, 0];
  for (const bound of after.keys()) {
    if (bound === "+Inf") break;
    if (added(bound) >= rank) return 1000 * (lower + ((bound - lower) * (rank - below)) / (added(bound) - below));
    [lower, below] = [Number(bound), added(bound)];
  }
  return 1000 * lower;
}

function draw({ title, format, lines }, windows, now) {
  const series = Object.values(lines).map((line) => windows.map(([a, b]) => line(a, b)));
  const top = Math.max(0, ...series.flat().filter(Number.isFinite));
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", `${-SPAN_MS} -1 ${SPAN_MS} 1`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("aria-hidden", "true");
  const tints = ["first", "second"];
  series.forEach((values, line) => {
    const steps = values.map((value, index) => {
      const point = `${windows[index][1].time - now} ${-value / (top || 1)}`;
      if (!Number.isFinite(value)) return "";
      return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
    });
    const path = document.createElementNS(SVG, "path");
    path.setAttribute("d", steps.join(""));
    path.setAttribute("class", tints[line]);
    picture.prepend(path);
  });
  const legend = series.length > 1 ? Object.keys(lines).flatMap((name, line) => [element("i", tints[line]), name]) : [];
  const current = series[0].at(-1);
  return element("section", "card",
    element("h2", "", title, element("span", "legend", ...legend)),
    element("div", "between",
      element("output", "", Number.isFinite(current) ? format(current) : "–"),
      element("span", "axis", top ? format(top) : "")),
    picture,
    element("div", "between axis", element("span", "", "2 min ago"), element("span", "", "now")),
  );
}

export function showPlots(metrics, workers) {
  const newest = sample(metrics, workers);
  samples = [...samples.filter(({ time }) => time > newest.time - SPAN_MS - WINDOW_MS), newest];
  const windows = samples
    .map((end) => [samples.findLast(({ time }) => time <= end.time - WINDOW_MS) ?? samples[0], end])
    .filter(([start, end]) => start !== end && end.time > newest.time - SPAN_MS);
  byId("plots").replaceChildren(...PLOTS.map((plot) => draw(plot, windows, newest.time)));
}
