// A box for each rack, and a square for each host. Only the squares that change are touched.

import { call } from "./api.js";
import { element, hostAddress, quiet } from "./dom.js";
import { chosenHost } from "./host.js";
import { Panel } from "./panel.js";

const LARGE_RACK = 96;

const titleOf = ({ topology }) => Object.values(topology).join(" / ") || "No rack";
const { compare } = new Intl.Collator("en", { numeric: true });
const byTitle = (a, b) => compare(titleOf(a), titleOf(b));

let squares = new Map();
let layout;

export function showMap() {
  const panel = new Panel("map");
  const find = panel.control("find");
  const sift = () => {
    const wanted = find.value.trim().toLowerCase();
    for (const [name, square] of squares) square.hidden = !name.toLowerCase().includes(wanted);
    for (const box of panel.content.querySelectorAll(".rack")) {
      box.hidden = !box.querySelector("a:not([hidden])");
    }
  };
  const mark = () => {
    panel.content.querySelector("[aria-current]")?.removeAttribute("aria-current");
    squares.get(chosenHost())?.setAttribute("aria-current", "true");
  };
  find.oninput = sift;
  addEventListener("hashchange", mark);

  panel.follow(() => call("map_fleet"), ({ items: racks }) => {
    const places = JSON.stringify(racks.map((r) => [r.topology, r.hosts.map(([name]) => name)]));
    if (places !== layout) {
      [layout, squares] = [places, new Map()];
      panel.content.replaceChildren(...(racks.length ? racks.toSorted(byTitle).map(box) : [quiet("No host is known.")]));
      sift();
      mark();
    }
    for (const rack of racks) rack.hosts.forEach(paint);
  });
}

function box({ topology, hosts }) {
  for (const [name] of hosts) {
    squares.set(name, Object.assign(element("a"), { href: hostAddress(name) }));
  }
  return element(
    hosts.length > LARGE_RACK ? "div.rack.large" : "div.rack",
    element("p", titleOf({ topology })),
    element("div", hosts.map(([name]) => squares.get(name))),
  );
}

function paint([name, state, use]) {
  const square = squares.get(name);
  const title = `${name}: ${state}, ${use}% in use`;
  if (square.title !== title) {
    square.title = title;
    square.className = state === "up" ? `use${use === 100 ? 4 : Math.ceil(use / 33)}` : state;
  }
}
