// The controls hold the reader's choices. Each change looks up the numbers for them, and draws.

const options = (names) => names.map((name) => html("option", {}, name));

function currentView() {
  const target = byId("target").selectedIndex;
  const variable = data.variables[target];
  const states = [...byId("parents").querySelectorAll("select")].map((select) => select.selectedIndex);
  const configuration = variable.parents.reduce((index, p, i) => index * data.variables[p].states.length + states[i], 0);
  const { shown, cases } = data.targets[target];
  const [query, position] = [cases[configuration], byId("sharpness").valueAsNumber];
  return { target, variable, states, shown, query, position, stop: query.stops[position], head: byId("head").selectedIndex };
}

function draw() {
  const view = currentView();
  const label = `${data.sliderIsFactor ? "× " : ""}${data.sharpnesses[view.position]}`;
  byId("sharpness-value").textContent = label;
  byId("sharpness").setAttribute("aria-valuetext", label);
  drawAttention(view);
  drawAnswer(view);
  drawMatrices(view);
  for (const frame of document.querySelectorAll(".scroll")) frame.classList.toggle("more", frame.scrollWidth > frame.clientWidth + 1);
}

// Without a query, it starts from the parents that the most rows have.
function chooseTarget(target, query) {
  byId("target").selectedIndex = target;
  const { shown, cases } = data.targets[target];
  const commonest = cases.reduce((best, each) => (each.matches > best.matches ? each : best));
  byId("parents").replaceChildren(...data.variables[target].parents.map((parent, i) => {
    const { name, states } = data.variables[parent];
    const select = html("select", {}, options(states));
    select.selectedIndex = query ? query[parent] : data.pool[commonest.cells].at(-1)[shown.indexOf(parent)];
    select.addEventListener("input", draw);
    return html("label", {}, html("span", {}, `${i ? "and" : "given"} ${name}`), select);
  }));
  drawGraph(currentView(), chooseTarget);
  draw();
}

function start() {
  const { target, query, position } = data.start;
  const heads = data.targets[target].cases[0].stops[0].scores.map((_, head) => String(head + 1));
  fill(byId("glossary"), {}, data.glossary.map(([name, meaning]) => html("div", {}, html("dt", {}, name), html("dd", {}, meaning))));
  byId("answer-note").textContent = data.words.answer;
  byId("about").textContent = data.about;
  document.querySelector("main").classList.toggle("big-graph", data.graph.width > 600 || data.graph.height > 260);
  fill(byId("target"), {}, options(data.variables.map(({ name }) => name)));
  data.targets.forEach((each, column) => (byId("target").options[column].disabled = each === null));
  fill(byId("head"), {}, options(heads));
  byId("head-choice").hidden = heads.length === 1;
  fill(byId("matrix"), {}, options(data.matrices.map(({ title }) => title)));
  byId("matrix").selectedIndex = 1;
  Object.assign(byId("sharpness"), { max: data.sharpnesses.length - 1, value: position });
  if (data.sliderIsFactor) {
    byId("slider-name").textContent = `Sharpness: block ${data.blocks}'s scores, as trained,`;
    byId("slider-end").textContent = "takes only the best";
  }
  byId("weights-note").textContent = data.words.weights;

  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("target").addEventListener("input", (event) => chooseTarget(event.target.selectedIndex));
  for (const id of ["sharpness", "head", "matrix"]) byId(id).addEventListener("input", draw);
  addEventListener("resize", draw);
  chooseTarget(target, query);
}

start();
