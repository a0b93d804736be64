// Puts the page together, and keeps it current when a server is behind it.

const POLL_EVERY = 2000;
const POLL_TIMEOUT = 20000;
const NAMED_DEVICES = 3;
const { runs, polling } = JSON.parse(byId("data").textContent);
const paced = runs.some((run) => parseFloat(run.settings.every) > 0);
const axes = AXES.filter((choice) => paced || !choice.paced);
let axis = axes.find((choice) => choice.paced && runs.some((run) => run.plan)) ?? axes[0];

const pill = (run) => html("span", { class: `pill ${run.tone}` }, sentence(run.state));

function headlineCard({ title, figure, verdict, detail, tone }) {
  const [main, rest = ""] = figure.split(/(?= of )/);
  return html(
    "div",
    { class: "card" },
    html("h3", {}, title),
    html("p", { class: "figure" }, main, " ", html("small", {}, rest)),
    html("p", { class: `verdict ${tone}` }, verdict),
    html("p", { class: "detail" }, detail),
  );
}

function showRun(run) {
  const { algorithm } = run.settings;
  document.title = `${run.name} · ${run.state} · flare-fl`;
  byId("name").textContent = run.name;
  byId("state").replaceWith(fill(pill(run), { id: "state" }, []));
  byId("about").textContent =
    `${run.task} · ${algorithm} · ${count(run.trained_weights)} trained weights · as of ${date(run.as_of)}`;
  const cards = run.headlines.map(headlineCard);
  const [, fleet, , progress] = cards;
  if (run.in_trouble) {
    const named = run.devices.slice(0, Math.min(run.in_trouble, NAMED_DEVICES));
    const more = run.in_trouble > named.length ? ", …" : "";
    const link = html("a", { href: "#fleet" }, named.map((d) => d.name).join(", ") + more);
    fleet.append(html("p", { class: "detail names" }, link));
  }
  if (run.rounds) progress.append(html("progress", { max: run.rounds, value: run.round }));
  update(byId("headlines"), cards);
  const settings = Object.entries(run.settings).filter(([, value]) => value !== null);
  update(byId("settings").lastChild, settings.map(([key, value]) => {
    const text = typeof value === "object" ? JSON.stringify(value) : value;
    return html("div", {}, html("dt", {}, key), html("dd", {}, text));
  }));
  byId("fleet").hidden = byId("settings").hidden = false;
  showDevices(run);
  showGateways(run.gateways);
}

function showGateways(gateways) {
  const tones = { serving: "good", lost: "bad", stopped: "plain" };
  const columns = [
    { label: "Gateway", kind: "name", cell: ({ name }) => name },
    { label: "State", kind: "state", cell: ({ state }) => pill({ state, tone: tones[state] }) },
    { label: "Devices", kind: "number", cell: ({ devices }) => count(devices) },
  ];
  fillTable(byId("gateways").querySelector("table"), columns, gateways);
  byId("gateways").hidden = !gateways.length;
}

function fillTable({ tHead, tBodies }, columns, rows) {
  update(tHead, [html("tr", {}, ...columns.map(({ label, kind }) => html("th", { class: kind }, label)))]);
  update(tBodies[0], rows.map((row) => tableRow(columns, row)));
}

function showComparison() {
  document.title = `${runs.length} runs · flare-fl`;
  byId("name").textContent = `${runs.length} runs compared`;
  byId("about").textContent = [...new Set(runs.map((run) => run.task))].join(", ");
  const titles = new Set(runs.map((run) => run.headlines[0].title));
  const result = ({ headlines: [{ title, figure }] }) => (titles.size > 1 ? `${title} ${figure}` : figure);
  const columns = [
    { label: "Run", kind: "name", cell: (run) => [swatch(runs.indexOf(run)), run.name] },
    { label: "State", kind: "state", cell: pill },
    { label: "Algorithm", kind: "number", cell: (run) => run.settings.algorithm },
    { label: titles.size > 1 ? "Result" : [...titles][0], kind: "number", cell: result },
    { label: "Rounds", kind: "number", cell: (run) => count(run.round) },
    { label: "Devices", kind: "number", cell: (run) => run.headlines[1].figure },
    { label: "Running time", kind: "number", cell: (run) => duration(run.seconds) },
    { label: "Payload up", kind: "number", cell: (run) => bytes(run.traffic.up_bytes) },
    { label: "Payload down", kind: "number", cell: (run) => bytes(run.traffic.down_bytes) },
    { label: "Traffic", kind: "number", cell: (run) => run.headlines[2].verdict },
  ];
  fillTable(byId("runs").firstChild, columns, runs);
  byId("runs").hidden = false;
}

function show() {
  const notices = runs.flatMap((run) =>
    run.notices.map((text) => (runs.length > 1 ? `${run.name}: ${text}` : text)));
  update(byId("notices"), notices.map((text) => html("p", { class: "notice" }, text)));
  if (runs.length > 1) showComparison();
  else showRun(runs[0]);
  showTables(runs);
  if (!document.querySelector(".readout:not([hidden])")) showCharts(runs, axis);
}

function setUpAxes() {
  const buttons = axes.map((choice) => {
    const button = html("button", { "aria-pressed": choice === axis }, choice.label);
    button.onclick = () => {
      axis = choice;
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      showCharts(runs, axis);
    };
    return button;
  });
  byId("axes").append(...buttons);
  addEventListener("resize", () => showCharts(runs, axis));
}

async function refresh() {
  let trouble = "The server does not answer. If the run has ended, its folder holds report.html.";
  try {
    const response = await fetch("view.json", { signal: AbortSignal.timeout(POLL_TIMEOUT) });
    if (response.ok) [runs[0], trouble] = [await response.json(), ""];
    else trouble = await response.text();
  } catch {
    // The notice says so, and the next poll tries again.
  }
  byId("lost").hidden = !trouble;
  if (!trouble) return show();
  byId("lost").textContent = `${trouble} Below is what it last said.`;
  if (runs[0].live) fill(byId("state"), { class: "pill warning" }, []).textContent = "No contact";
}

async function poll() {
  if (!document.hidden) await refresh().catch(reportError);
  setTimeout(poll, POLL_EVERY);
}

setUpAxes();
show();
if (polling) setTimeout(poll, POLL_EVERY);
