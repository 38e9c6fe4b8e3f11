import { bars } from "./charts.js";
import { verdictOf } from "./diagnosis.js";
import { bandwidth, byId, count, duration, element, setText, timeOf } from "./format.js";

// A column is a heading, what it shows of a row, and perhaps a class.
function showTable(id, rows, columns, ifEmpty, remark = "") {
  const line = (tag, contentOf) =>
    element("tr", columns.map((column) => element(tag, [contentOf(column)], column[2])));
  const lines = rows.map((row) => line("td", ([, show]) => show(row)));
  const table = element("table", [line("th", ([heading]) => heading), ...lines]);
  const note = element("p", [rows.length > 0 ? remark : ifEmpty], "faint");
  byId(id).replaceChildren(rows.length > 0 ? table : "", note);
}

export function showTimings({ timings, dropped }) {
  const busOf = ({ busbw_gbytes_per_s: rate }) => (rate === null ? "" : bandwidth(rate * 1e9));
  const columns = [
    ["Op", (row) => row.op],
    ["Group", (row) => row.group ?? ""],
    ["Clock", (row) => row.clock, "minor"],
    ["Calls", (row) => count(row.count), "number"],
    ["p50", (row) => duration(row.p50_us / 1e3), "number"],
    ["p99", (row) => duration(row.p99_us / 1e3), "number"],
    ["Bus bandwidth", busOf, "number"],
  ];
  const remark = dropped > 0 ? `${count(dropped)} selected ops have no timing.` : "";
  showTable("timings", timings, columns, "No op has been timed.", remark);
}

export function showExperts({ layers, incomplete }) {
  const ratio = (value) => (value > 0 ? value.toFixed(2) : "");
  const perDispatch = ({ balancing: it }) => {
    const before = ratio(it?.imbalance_before);
    return it?.loans > 0 ? `${before} \u2192 ${ratio(it.imbalance_after)}` : before;
  };
  const columns = [
    ["Layer", (layer) => layer.name ?? ""],
    ["By expert", (layer) => bars(layer.rows_per_expert, "expert")],
    ["By rank", (layer) => bars(layer.rows_per_rank, "the group's rank")],
    ["Imbalance", (layer) => ratio(layer.imbalance), "number"],
    ["Per dispatch", perDispatch, "number"],
    ["Dropped", (layer) => count(layer.dropped), "number"],
  ];
  const remark = incomplete ? "Some load is missing, for lack of room." : "";
  showTable("experts", layers, columns, "No layer has reported any.", remark);
}

export function showCosts(incidents) {
  const columns = [
    ["Lost", (row) => duration(1e3 * row.lost_s), "number"],
    ["Time", (row) => timeOf(row.time), "whole minor"],
    ["Incident", (row) => (row.number === null ? "" : count(row.number)), "whole"],
    ["The costliest", (row) => row.message ?? "", "prose"],
  ];
  showTable("costs", incidents, columns, "");
}

// `open` is the number of the one that is shown in full. `toggle` gets that of one that is clicked.
export function showIncidents(incidents, open, toggle) {
  const button = ({ number }) => {
    const made = element("button", [count(number)]);
    made.id = `incident-${number}`;
    made.ariaLabel = `Explain incident ${number}`;
    made.ariaPressed = number === open;
    made.onclick = () => toggle(number);
    return made;
  };
  const verdict = (row) => {
    const { word, tone } = verdictOf(row.verdict);
    return element("span", [word], `verdict ${tone}`);
  };
  const stalled = (row) => (row.stalled_ms > 0 ? duration(row.stalled_ms) : "");
  const hasRestarted = incidents.some((row) => row.generation > 1);
  const columns = [
    ["", button, "whole"],
    ["Time", (row) => timeOf(row.time), "whole minor"],
    ["Verdict", verdict, "whole"],
    hasRestarted && ["Generation", (row) => count(row.generation), "number minor"],
    ["Step", (row) => count(row.step), "number"],
    ["Culprits", (row) => row.who, "who"],
    ["What", (row) => row.what, "prose minor"],
    ["Stalled, at least", stalled, "number minor"],
    ["", (row) => (row.passed ? "passed" : ""), "whole"],
  ];
  const focused = byId("incidents").querySelector(":focus")?.id;
  showTable("incidents", [...incidents].reverse(), columns.filter(Boolean), "");
  byId(focused)?.focus({ preventScroll: true });
  const total = incidents.at(-1)?.number ?? 0;
  const held = total > incidents.length ? `, of which ${count(incidents.length)} are kept` : "";
  setText("incident-count", `${count(total)} so far${held}. Click a number to see one in full.`);
  byId("history").hidden = total === 0;
}

// It takes one line until it is opened.
const folded = ({ message }) => element("details", [element("summary", [message])]);

// The latest is first, but a stall's details stay under it, in their order.
export function showEvents({ events }) {
  const rows = [];
  for (const event of events) {
    if (event.type === "stall_detail" && rows.length > 0) rows[0].details.push(event);
    else rows.unshift({ ...event, details: [] });
  }
  const columns = [
    ["Time", (event) => timeOf(event.time), "whole"],
    ["Event", (event) => element("div", [event.message, ...event.details.map(folded)]), "prose"],
    ["By", (event) => [event.user, event.address].filter(Boolean).join(" from "), "caller"],
  ];
  showTable("events", rows, columns, "Nothing has happened.");
}
