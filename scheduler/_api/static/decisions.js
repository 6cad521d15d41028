// Decisions that were made, and what a request would get. Both are shown as funnels.

import { call } from "./api.js";
import { bar, element, facts, hostLink, link, number, table, time } from "./dom.js";
import { Panel } from "./panel.js";

const RECENT = 15;
const LEADERS = 5;

export function showDecisions() {
  const [list, why] = [new Panel("decisions"), new Panel("why")];
  const [refused, asked] = [list.control("refused"), why.control("asked")];
  const lookUp = (id) => {
    asked.value = id;
    why.show(() => call("why", { id }), decision);
  };
  const row = (one) => [
    link(time(one.decided_at), () => lookUp(one.request_id)),
    one.project_id,
    [one.count > 1 && `${one.count} × `, one.flavor ?? element("span.quiet", "unnamed")],
    one.refusal ? element("span.bad", "refused") : `placed in ${one.aggregate}`,
  ];
  why.onSubmit(() => lookUp(asked.value.trim()));
  refused.onchange = list.follow(
    () => call("list_decisions", { refused: refused.checked, limit: RECENT }),
    ({ items }) => table(["Time", "Project", "Request", "Outcome"], items.map(row)),
  );
}

export function showExplanations() {
  const panel = new Panel("explain");
  const value = (name) => panel.control(name).value.trim() || undefined;
  const load = () => {
    const request = { flavor: value("flavor"), query: value("query"), count: value("count") && Number(value("count")) };
    return call("explain", { request: { ...request, ...otherKeys(value("more")) }, limit: LEADERS });
  };
  panel.onSubmit(() => panel.show(load, explanation));
  panel.control("flavor").onfocus = async () => {
    // They are only suggestions, and a failure shows when the form is sent.
    const { items } = await call("list_flavors").catch(() => ({ items: [] }));
    document.getElementById("flavors").replaceChildren(...items.map(({ name }) => new Option(name)));
  };
}

function otherKeys(text = "{}") {
  try {
    if (text.startsWith("{")) return JSON.parse(text);
  } catch {}
  throw new Error('Other keys must be a JSON object, like {"aggregate": "default"}.');
}

function decision(made) {
  return [
    made.refusal && element("p.bad", made.refusal),
    facts([["instance", made.instance_uuid], ["host", made.host && hostLink(made.host)]]),
    [...made.tried, ...(made.refusal ? [] : [made])].map(attempt),
  ];
}

function explanation(answer) {
  const rejected = Object.entries(answer.rejected).map(([host, { why }]) => [hostLink(host), why]);
  return [
    answer.refusal ? element("p.bad", answer.refusal) : element("p", "It would be placed."),
    answer.aggregate && attempt(answer),
    rejected.length > 0 && table(["Some that were rejected", "Why"], rejected),
  ];
}

function attempt({ aggregate, stack, funnel, nearest_miss: miss, ranked = [], hints = {}, warnings = [] }) {
  const all = funnel.length ? funnel[0].left + funnel[0].dropped : 0;
  const stages = funnel.map(({ stage, dropped, left }) => [
    stage,
    dropped > 0 && `−${number(dropped)}`,
    [bar(left, all), number(left)],
  ]);
  return [
    element("h3", `${aggregate}, by the stack ${stack}`),
    stages.length > 0 && table(["Stage", "Dropped", "Left"], stages),
    miss && element("p", `It would fit but for ${miss.relax}`, miss.host && [": ", hostLink(miss.host), ` is ${miss.why}`]),
    ranked.length > 0 && table(["Best hosts", "Score"], ranked.map((one) => [hostLink(one.host), number(one.score)])),
    facts(Object.entries(hints).map(([name, outcome]) => [`hint ${name}`, outcome])),
    warnings.map((text) => element("p.quiet", text)),
  ];
}
