// Confusion matrices and figures by class, from each run's last evaluation.

function matrixCard({ name, round, confusion, rows, columns, cells, shades, note }, run) {
  const row = (...items) => html("div", { role: "row" }, ...items);
  const header = (role, text) => html("span", { role }, text);
  const cell = (value, shade) => {
    const text = value === null ? "–" : Number.isInteger(value) ? count(value) : number(value, 3);
    return html("span", { role: "cell", class: `shade${Math.ceil(4 * Math.sqrt(shade))}` }, text);
  };
  const grid = html(
    "div",
    { role: "table", "aria-label": name },
    row(header("columnheader", ""), ...columns.map((label) => header("columnheader", label))),
    ...rows.map((label, r) => row(
      header("rowheader", rows.length > 1 ? label : ""),
      ...cells[r].map((value, c) => cell(value, shades[r][c])),
    )),
  );
  const axes = confusion ? "True classes down, predicted across. " : "";
  return html(
    "div",
    { class: "card matrix" },
    html("h3", {}, `${run ? `${run}: ` : ""}${sentence(name)}, round ${count(round)}`),
    html("div", { class: "scrolls" }, grid),
    html("p", { class: "detail" }, axes + note),
  );
}

function showTables(runs) {
  const cards = runs.flatMap((run) =>
    run.tables.map((table) => matrixCard(table, runs.length > 1 && run.name)));
  update(byId("tables"), cards);
}
