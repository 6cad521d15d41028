// The host that the address names: its tree, and who holds each device.

import { call } from "./api.js";
import { bar, element, facts, number, quiet } from "./dom.js";
import { Panel } from "./panel.js";

const MOST_CLAIMS = 1000;

export const chosenHost = () => new URLSearchParams(location.hash.slice(1)).get("host");

export function showHost() {
  const panel = new Panel("host");
  const refresh = panel.follow(load, draw);
  addEventListener("hashchange", () => {
    refresh();
    panel.root.scrollIntoView({ block: "nearest" });
  });
}

async function load() {
  const name = chosenHost();
  if (!name) return {};
  const [{ report_age, ...host }, claims] = await Promise.all([
    call("get_host", { name }),
    call("list_claims", { host: name, limit: MOST_CLAIMS }),
  ]);
  return { host, claims };
}

function draw({ host, claims }) {
  if (!host) return quiet("Choose a host on the map.");
  const pairs = (mapping) => Object.entries(mapping).map(([key, value]) => [key, asText(value)]);
  return [
    element("h3", host.name),
    !host.up && element("p.bad", "Down"),
    host.disabled && element("p.bad", `Disabled: ${host.disabled}`),
    tree(host, claims.items),
    claims.next && quiet(`Only ${number(MOST_CLAIMS)} of its claims are shown.`),
    facts([
      ["aggregates", host.aggregates.join(", ")],
      ["traits", host.traits.join(", ")],
      ["pools", host.pools.join(", ")],
      ...pairs(host.topology),
    ]),
    element("h3", "Capabilities"),
    facts(pairs(host.capabilities)),
  ];
}

function tree(host, claims) {
  const [stocks, faults] = [host.providers, host.faults].map((of) => new Map(Object.entries(of)));
  const below = new Map();
  // A provider with no inventory is known only from the paths beneath it.
  const branch = (path) => {
    if (!below.has(path)) {
      const cut = path.length > host.name.length ? path.lastIndexOf("/") : -1;
      const holders = claims.filter((claim) => Object.hasOwn(claim.allocations, path));
      const shown = element(
        "li",
        cut >= 0 && element("b", path.slice(cut + 1), " "),
        Object.entries(stocks.get(path) ?? {}).map(stock),
        faults.has(path) && element("span.bad", faults.get(path), " "),
        element("span.quiet", holders.map(holder).join(", ")),
        element("ul"),
      );
      below.set(path, shown.lastChild);
      if (cut >= 0) branch(path.slice(0, cut)).append(shown);
    }
    return below.get(path);
  };
  for (const path of stocks.keys()) branch(path);
  return element("ul", branch(host.name).parentNode);
}

function stock([name, { capacity, claimed, foreign }]) {
  const text = `${name} ${number(claimed + foreign)} of ${number(capacity)}`;
  const others = foreign > 0 && ` (${number(foreign)} foreign)`;
  return element("span.stock", bar(claimed + foreign, capacity), text, others);
}

function holder({ instance_uuid, project_id, state, lease_id }) {
  const notes = [project_id, state !== "active" && state, lease_id].filter(Boolean);
  return notes.length ? `${instance_uuid} (${notes.join(", ")})` : instance_uuid;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
