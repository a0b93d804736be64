// The table of devices. Only one page of it is ever in the document, so a large fleet stays quick.

const PAGE_SIZE = matchMedia("(max-width: 940px)").matches ? 10 : 25;
const table = { run: null, page: 0, sort: null, descending: false };
const byName = new Intl.Collator("en", { numeric: true }).compare;

function lastContact({ last_contact }) {
  const { as_of, live } = table.run;
  const quiet = as_of - last_contact;
  const recent = live ? "just now" : "at the end";
  const text = quiet < 3 ? recent : `${duration(quiet)} ${live ? "ago" : "earlier"}`;
  return quiet < 3 ? text : html("span", { title: date(last_contact) }, text);
}

function stateOf({ state, trouble }) {
  const tone = ["failing", "suspect"].includes(state) ? "bad" : "warning";
  return trouble ? html("span", { class: `pill ${tone}` }, sentence(state)) : sentence(state);
}

const noteOf = ({ remark, note }) => `${remark} ${note}`.trim();
const measured = (key, format) => (device) => (device.updates ? format(device[key]) : "–");
const DEVICE_COLUMNS = [
  { label: "Device", key: "name", kind: "name", cell: (d) => d.name },
  { label: "State", key: null, kind: "state", cell: stateOf },
  { label: "Last contact", key: "last_contact", kind: "number", cell: lastContact },
  { label: "Training time", key: "seconds", kind: "number", cell: measured("seconds", duration) },
  { label: "Updates", key: "updates", kind: "number", cell: (d) => count(d.updates) },
  { label: "Up", key: "up_bytes", kind: "number", cell: (d) => bytes(d.up_bytes) },
  { label: "Down", key: "down_bytes", kind: "number", cell: (d) => bytes(d.down_bytes) },
  {
    label: "Plan", key: "plan_bytes", kind: "number",
    cell: (d) => (d.plan_bytes ? `${bytes(d.plan_bytes)} (${digits(100 * d.plan_share, 2)}%)` : "–"),
  },
  { label: "Loss", key: "loss", kind: "number", cell: (d) => (d.loss === null ? "–" : number(d.loss, 3)) },
  {
    label: "Residual norm", key: "residual_norm", kind: "number",
    cell: measured("residual_norm", (norm) => number(norm, 3)),
  },
  {
    label: "Note", key: "errors", kind: "note",
    cell: (d) => (d.errors > 1 ? [noteOf(d), " ", html("small", {}, `${count(d.errors)} errors`)] : noteOf(d)),
  },
];

const deviceColumns = () => DEVICE_COLUMNS.filter(({ key }) => key !== "plan_bytes" || runs[0].plan);

function chosenDevices() {
  const wanted = byId("search").value.trim().toLowerCase();
  const { run, sort, descending } = table;
  const found = run.devices.filter((d) => `${d.name}\n${d.state}\n${noteOf(d)}`.toLowerCase().includes(wanted));
  if (sort) found.sort((a, b) => (sort === "name" ? byName(a.name, b.name) : a[sort] - b[sort]));
  return descending ? found.reverse() : found;
}

function showDevices(run = table.run) {
  table.run = run;
  if (byId("devices").tHead.rows[0]?.cells.length !== deviceColumns().length) setUpDevices();
  const found = chosenDevices();
  const lastPage = Math.max(0, Math.ceil(found.length / PAGE_SIZE) - 1);
  table.page = Math.min(table.page, lastPage);
  const first = table.page * PAGE_SIZE;
  const rows = found.slice(first, first + PAGE_SIZE);
  update(byId("devices").tBodies[0], rows.map((device) =>
    tableRow(deviceColumns(), device, device.trouble ? { class: "trouble" } : {})));
  const order = table.sort ? "" : ", those in trouble first";
  const fleet = Object.values(run.device_states).reduce((sum, some) => sum + some, 0);
  const part = fleet > run.devices.length ? ` (${count(run.devices.length)} of the ${count(fleet)} are listed)` : "";
  const none = run.devices.length ? "No device matches." : "No device has joined yet.";
  byId("shown").textContent = rows.length
    ? `${count(first + 1)}–${count(first + rows.length)} of ${count(found.length)}${order}${part}`
    : none + part;
  byId("pages").hidden = !lastPage;
  byId("previous").disabled = !table.page;
  byId("next").disabled = table.page === lastPage;
}

function setUpDevices() {
  const change = (changes) => {
    Object.assign(table, { page: 0 }, changes);
    showDevices();
  };
  const headers = deviceColumns().map(({ label, key, kind }) => {
    const header = html("th", { class: kind }, html("button", {}, label));
    header.onclick = () => {
      // The state column restores the order that the page began with.
      const descending = key !== null && (table.sort === key ? !table.descending : key !== "name");
      for (const other of headers) other.removeAttribute("aria-sort");
      if (key) header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      change({ sort: key, descending });
    };
    return header;
  });
  byId("devices").tHead.replaceChildren(html("tr", {}, ...headers));
  byId("search").oninput = () => change({});
  byId("previous").onclick = () => change({ page: table.page - 1 });
  byId("next").onclick = () => change({ page: table.page + 1 });
}
