// Builds elements. Text only ever becomes text nodes, so no name can become markup.

export function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...present(children));
  return made;
}

export const present = (...children) => children.flat(Infinity).filter((one) => one || one === 0);

export const quiet = (text) => element("p.quiet", text);

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 3 });

export const link = (text, onclick) => Object.assign(element("button.link", text), { onclick });

export const hostAddress = (name) => `#${new URLSearchParams({ host: name })}`;

export const hostLink = (name) => Object.assign(element("a", name), { href: hostAddress(name) });

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
  return element("table", row("th", headings), rows.map((cells) => row("td", cells)));
}

export function facts(pairs) {
  const shown = pairs.filter(([, value]) => present(value).length);
  return element("dl", shown.map(([name, value]) => [element("dt", name), element("dd", value)]));
}

export function bar(part, whole) {
  const filled = element("span");
  filled.style.width = `${whole ? Math.min(100, (100 * part) / whole) : 0}%`;
  return element("span.bar", filled);
}

export function time(moment) {
  const date = new Date(moment);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString("en-GB") : date.toLocaleString("sv").slice(0, 16);
}
