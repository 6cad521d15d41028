// The calendar: a page of leases, on one axis of time.

import { call } from "./api.js";
import { element, quiet, table, time } from "./dom.js";
import { Panel } from "./panel.js";

const PAGE = 50;
const STEP_MS = 5000;

export function showLeases() {
  const panel = new Panel("leases");
  const [previous, next] = ["previous", "next"].map((name) => panel.control(name));
  const cursors = [];
  let last;

  const load = async () => {
    const page = await call("list_leases", { after: cursors.at(-1), limit: PAGE });
    return { page, depth: cursors.length, now: Math.ceil(Date.now() / STEP_MS) * STEP_MS };
  };
  const refresh = panel.follow(load, ({ page, depth, now }) => {
    last = page.next;
    [previous.disabled, next.disabled] = [!depth, !last];
    return page.items.length ? calendar(page.items, now) : quiet("There are none.");
  });
  previous.onclick = () => {
    cursors.pop();
    refresh();
  };
  next.onclick = () => {
    if (cursors.at(-1) !== last) cursors.push(last);
    refresh();
  };
}

function calendar(leases, now) {
  const moments = leases.flatMap((one) => [one.start, one.end]).filter(Boolean).map(Date.parse);
  const until = Math.max(now + 60_000, ...moments);
  // One lease that began long ago must not squeeze the future.
  const from = Math.max(Math.min(now, ...moments), now - (until - now) / 2);
  const percent = (moment) => Math.max(0, (100 * (moment - from)) / (until - from));
  const span = (look, start, end) => {
    const made = element(`span.${look}`);
    made.style.left = `${percent(start)}%`;
    if (end) made.style.width = `${percent(end) - percent(start)}%`;
    return made;
  };
  const track = ({ start, end, state, at_risk }) => {
    const window = [Date.parse(start), end ? Date.parse(end) : until];
    const look = at_risk ? "at-risk" : state;
    const made = element("div.track", start && span(look, ...window), span("now", now));
    made.title = start ? `${time(start)} to ${end ? time(end) : "no end"}` : "It has no slot yet";
    return made;
  };
  const axis = element("div.axis", [from, (from + until) / 2, until].map((t) => element("span", time(t))));
  const startOf = (lease) => (lease.start ? Date.parse(lease.start) : until);
  const rows = leases
    .toSorted((a, b) => startOf(a) - startOf(b))
    .map((one) => [one.private ?? one.id, one.project_id, one.aggregate, state(one), track(one)]);
  return table(["Lease", "Project", "Aggregate", "State", axis], rows);
}

function state({ state, position, at_risk, overstaying }) {
  return [
    state,
    position && ` (${position})`,
    at_risk && element("p.bad", `At risk: ${at_risk}`),
    overstaying.length > 0 && element("p.bad", `${overstaying.length} overstaying`),
  ];
}
