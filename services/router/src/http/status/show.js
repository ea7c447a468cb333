// Builds elements and formats figures. A string given to `element` becomes a text node, so nothing is parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Acts like `replaceChildren`, but leaves alone the children that are already in place. */
export function arrange(parent, children) {
  const kept = new Set(children);
  [...parent.children].filter((child) => !kept.has(child)).forEach((child) => child.remove());
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** Acts like `replaceChildren`, but keeps each child that would not change, so that its text stays selected. */
export function update(parent, children) {
  arrange(parent, children.map((child, index) => (child.isEqualNode(parent.children[index]) ? parent.children[index] : child)));
}

export const pill = (word) => element("span", `pill ${word}`, word);

/** Makes a stacked bar of [class, size] parts, in which `whole` is the full width. */
export function bar(parts, whole) {
  const segments = parts.map(([name, size]) => {
    const segment = element("span", name);
    segment.style.width = `${(100 * size) / (whole || 1)}%`;
    return segment;
  });
  return element("div", "bar", ...segments);
}

export const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const duration = (ms) => (ms < 1000 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`);

export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${figure(count / 1024 ** power)} ${units[power]}`;
}

/** Gives the headers that present the key that opened the page. A header holds bytes, so the key goes as UTF-8. */
export function bearer() {
  const key = sessionStorage.getItem("adminKey");
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.trim()))}` } : {};
}
