// The heads' counts, the beliefs and the answer, after as many rows as the slider chooses.

function drawRows(at) {
  const size = data.sizes[at];
  byId("rows-value").textContent = `${size.toLocaleString("en")} of ${data.sizes.at(-1).toLocaleString("en")}`;
  byId("rows").setAttribute("aria-valuetext", plural(size, "row"));

  byId("beliefs").replaceChildren(html("tbody", {}, data.beliefs.map(([parents, belief]) => html("tr", {},
    html("th", { scope: "row" }, parents),
    html("td", { class: "number" }, fixed(belief[at])),
    html("td", { class: "bars transformer" }, bar(belief[at]))))));

  byId("heads").replaceChildren(
    html("thead", {}, html("tr", {}, html("th", {}, "head"), html("th", {}, "counts the rows with"),
      html("th", { class: "number" }, "count"))),
    html("tbody", {}, data.heads.map(({ head, matches, counts }) => html("tr", {},
      html("td", {}, String(head)),
      html("th", { scope: "row" }, matches),
      html("td", { class: "number" }, fixed(counts[at]))))));

  drawAnswers(byId("answer"), "state", data.states, [
    [data.subject, "transformer", data.answers[at]],
    ["plain average", "counting", data.plain[at]],
    ["truth", "truth", data.truth],
  ]);
}

for (const [id, text] of Object.entries(data.texts)) byId(id).textContent = text;
followSlider("rows", data.sizes, data.sizes.length - 1, drawRows);
