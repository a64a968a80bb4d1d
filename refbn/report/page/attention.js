// The rows, with what block 1 erased struck out, and the query's score and weight for each.

function drawAttention({ target, variable, shown, query, stop, head }) {
  const cells = data.pool[query.cells];
  const kept = stop.kept === null ? cells : data.pool[stop.kept];
  const filled = data.pool[query.filled];
  const scores = data.pool[stop.scores[head]];
  const weights = data.pool[stop.weights[head]]; // the rows, the query, then the two unlisted groups
  const last = query.rows.length;
  const isFamily = (column) => column === target || variable.parents.includes(column);
  // One scale for all positions of the slider, so that a bar grows when its weight does.
  const longest = Math.max(1e-300, ...query.stops.flatMap((each) => data.pool[each.weights[head]].slice(0, last + 1)));

  const values = (token) => shown.map((column, i) => {
    const state = cells[token][i];
    const text = state >= 0 ? data.variables[column].states[state] : token === last && column === target ? "?" : "·";
    const erased = column !== target && kept[token][i] !== state;
    return html("td", { class: `${isFamily(column) ? "" : "other"} ${erased ? "erased" : ""}`, title: text }, text, filled[token]?.[i] ? "*" : null);
  });
  const line = (label, kind, middle, score, weight, share) => html("tr", { class: kind },
    html("th", { scope: "row" }, label),
    middle,
    html("td", { class: "number score" }, score),
    html("td", { class: "number weight" }, fixed(weight), share === null ? null : bar(share)),
    html("td", { class: "bars transformer" }, share === null ? null : bar(share)));
  const token = (label, kind, i) => line(label, kind, values(i), brief(scores[i], 4), weights[i], weights[i] / longest);
  const blanks = () => shown.map((column) => html("td", { class: isFamily(column) ? "" : "other" }));
  const group = (n, i) => n === 0 ? null
    : line(`${n.toLocaleString("en")} more${i ? "" : " ✓"}`, i ? "" : "match", blanks(), "", weights[last + 1 + i], null);

  byId("attention").replaceChildren(
    html("thead", {}, html("tr", {},
      html("th", { scope: "col" }, "row"),
      shown.map((column) => html("th", { scope: "col", class: isFamily(column) ? "" : "other" }, data.variables[column].name)),
      ["score", "weight"].map((name) => html("th", { scope: "col", class: `number ${name}` }, name)),
      html("td", { class: "bars" }))),
    html("tbody", {},
      query.rows.map((row, i) => token(`${row}${query.matching[i] ? " ✓" : ""}`, query.matching[i] ? "match" : "", i)),
      query.unlisted.map(group),
      token("query", "query", last)));

  // Variables outside the family give way until the table fits. If it still does not, the bars go
  // under the weights, which stay in view while the rest scrolls.
  const table = byId("attention");
  const fits = () => table.offsetWidth <= table.parentNode.clientWidth;
  table.classList.remove("tight");
  let hidden = data.variables.length - shown.length;
  shown.forEach((column, i) => {
    if (isFamily(column) || fits()) return;
    for (const row of table.rows) row.cells[i + 1].hidden = true;
    hidden += 1;
  });
  table.classList.toggle("tight", !fits());
  byId("attention-note").textContent = [
    stop.kept === null ? "" : "Block 1 erases the other variables.",
    data.pool[stop.scoring],
    "✓ marks the rows that counting uses.",
    filled.flat().includes(true) ? data.words.filled : "",
    hidden ? `The model also reads the ${plural(hidden, "variable")} left out here.` : "",
  ].filter(Boolean).join(" ");
}
