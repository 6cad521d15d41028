// The fleet's totals, and each aggregate with its stack, workers and free capacity.

import { call } from "./api.js";
import { bar, element, number, present, table } from "./dom.js";
import { Panel } from "./panel.js";

const ILL = ["faulty", "disabled", "down"];

export function showAggregates() {
  new Panel("aggregates").follow(load, draw);
}

async function load() {
  const [{ now, ...fleet }, status] = await Promise.all([call("summarize_fleet"), call("status")]);
  const problems = status.workers.flatMap((one) => one.problems.map((p) => `${one.name}: ${p}`));
  return { fleet, served: status.aggregates, problems };
}

function draw({ fleet, served, problems }) {
  document.getElementById("totals").replaceChildren(...totals(fleet));
  const workers = new Map(served.map((one) => [one.name, one.workers]));
  const rows = fleet.aggregates.map(({ name, stack, hosts, resources, queued }) => [
    element("b", name),
    stack ?? element("span.quiet", "none"),
    workers.has(name) && (workers.get(name).join(", ") || element("span.bad", "none")),
    [number(count(hosts)), element("span.quiet", ILL.map((s) => hosts[s] > 0 && `, ${hosts[s]} ${s}`))],
    free(resources.PGPU),
    free(resources.VCPU),
    queued,
  ]);
  const headings = ["Name", "Stack", "Workers", "Hosts", "Free GPUs", "Free vCPUs", "Queued"];
  return [problems.map((text) => element("p.bad", text)), table(headings, rows)];
}

function totals({ hosts, resources, queued, at_risk }) {
  const figure = (value, what, tag = "span") => element(tag, element("b", number(value)), ` ${what}`);
  return present(
    figure(count(hosts), "hosts"),
    resources.PGPU && figure(resources.PGPU.free, `of ${number(resources.PGPU.capacity)} GPUs free`),
    figure(queued, "queued"),
    at_risk > 0 && figure(at_risk, "at risk", "span.bad"),
    hosts.faulty > 0 && figure(hosts.faulty, "faulty", "span.bad"),
    hosts.down > 0 && figure(hosts.down, "down", "span.bad"),
  );
}

const count = (hosts) => Object.values(hosts).reduce((sum, one) => sum + one, 0);

const free = (of) => of && [bar(of.free, of.capacity), `${number(of.free)} of ${number(of.capacity)}`];
