// The controls hold the reader's choices. Each change looks up the numbers for them, and draws.

const LONGEST_OPTION = 28;
const options = (names, shorts = names) => names.map((name, i) =>
  html("option", { value: name, title: name }, name.length > LONGEST_OPTION ? shorts[i] : name));

// The state that the reader gave each variable, here or with --given. It outlasts a change of target.
const chosen = new Map();

function currentView() {
  const target = byId("target").selectedIndex;
  const variable = data.variables[target];
  const states = [...byId("parents").querySelectorAll("select")].map((select) => select.selectedIndex);
  const configuration = variable.parents.reduce((index, p, i) => index * data.variables[p].states.length + states[i], 0);
  const [query, position] = [data.targets[target].cases[configuration], byId("sharpness").valueAsNumber];
  return { ...data.targets[target], target, variable, states, query, position, stop: query.stops[position], head: byId("head").selectedIndex };
}

function draw() {
  const view = currentView();
  const label = `${data.sliderIsFactor ? "× " : ""}${data.sharpnesses[view.position]}`;
  byId("sharpness-value").textContent = label;
  byId("sharpness").setAttribute("aria-valuetext", label);
  drawAttention(view);
  drawInfluences(view);
  drawAnswer(view);
  drawMatrices(view);
  for (const frame of document.querySelectorAll(".scroll")) {
    frame.classList.toggle("more", frame.scrollWidth > frame.clientWidth + 1 && !frame.querySelector(".matrix"));
  }
}

// The parents' states: as chosen, and otherwise those that the most rows have.
function likeliestParents(target) {
  const { shown, cases } = data.targets[target];
  const { parents } = data.variables[target];
  const statesOf = (each) => parents.map((parent) => data.pool[each.cells].at(-1)[shown.indexOf(parent)]);
  const agreeing = cases.filter((each) => statesOf(each).every((state, i) => state === (chosen.get(parents[i]) ?? state)));
  return statesOf(agreeing.reduce((best, each) => (each.matches > best.matches ? each : best)));
}

function showTarget(target, states) {
  byId("target").selectedIndex = target;
  byId("parents").replaceChildren(...data.variables[target].parents.map((parent, i) => {
    const { name, short, states: names, shortStates } = data.variables[parent];
    const select = html("select", {}, options(names, shortStates));
    select.selectedIndex = states[i];
    select.addEventListener("input", () => {
      chosen.set(parent, select.selectedIndex);
      draw();
    });
    return html("label", {}, html("span", { title: name }, `${i ? "and" : "given"} ${short}`), select);
  }));
  drawGraph(currentView(), clickTarget);
  draw();
}

function clickTarget(target) {
  if (target === byId("target").selectedIndex) return;
  showTarget(target, likeliestParents(target));
  remember();
}

function describeView() {
  const { variable, states, position, head } = currentView();
  const given = new Map([...chosen, ...variable.parents.map((p, i) => [p, states[i]])]);
  return [
    ["target", variable.name],
    ...[...given].map(([column, state]) => [`given.${data.variables[column].name}`, data.variables[column].states[state]]),
    ["sharpness", data.sharpnesses[position]],
    ["matrix", byId("matrix").value],
    ["head", head + 1],
  ];
}

function restoreView(choose) {
  const offered = data.variables.map(({ name }, column) => (data.targets[column] ? name : null));
  const target = choose("target", offered, data.start.target);
  chosen.clear();
  data.variables.forEach(({ name, states }, column) => {
    const state = choose(`given.${name}`, states, data.given.includes(column) ? data.start.query[column] : null);
    if (state !== null) chosen.set(column, state);
  });
  const states = target === data.start.target
    ? data.variables[target].parents.map((p) => chosen.get(p) ?? data.start.query[p])
    : likeliestParents(target);
  byId("sharpness").value = choose("sharpness", data.sharpnesses, data.start.position);
  const titles = data.matrices.map(({ title }) => title);
  byId("matrix").selectedIndex = choose("matrix", titles, data.edited.length ? titles.indexOf(data.edited[0]) : 1);
  byId("head").selectedIndex = choose("head", [...byId("head").options].map(({ value }) => value), 0);
  showTarget(target, states);
}

function start() {
  const heads = data.targets[data.start.target].cases[0].stops[0].scores.map((_, head) => String(head + 1));
  fill(byId("glossary"), {}, data.glossary.map(([name, meaning]) => html("div", {}, html("dt", {}, name), " ", html("dd", {}, meaning))));
  byId("answer-note").textContent = data.words.answer;
  document.querySelector("main").classList.toggle("big-graph", data.graph.width > 600 || data.graph.height > 260);
  fill(byId("target"), {}, options(data.variables.map(({ name }) => name), data.variables.map(({ short }) => short)));
  data.targets.forEach((each, column) => (byId("target").options[column].disabled = each === null));
  fill(byId("head"), {}, options(heads));
  byId("head-choice").hidden = heads.length === 1;
  fill(byId("matrix"), {}, data.matrices.map(({ title }) =>
    html("option", { value: title }, data.edited.includes(title) ? `${title} (edited)` : title)));
  byId("sharpness").max = data.sharpnesses.length - 1;
  if (data.sliderIsFactor) {
    byId("slider-name").textContent = `The factor on block ${data.blocks}'s scores:`;
    byId("slider-end").textContent = "favours the top score, even the query's own";
  }
  byId("weights-note").textContent = data.words.weights;

  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("target").addEventListener("input", ({ target: { selectedIndex } }) => showTarget(selectedIndex, likeliestParents(selectedIndex)));
  for (const id of ["sharpness", "head", "matrix"]) byId(id).addEventListener("input", draw);
  // A notebook loads the page before it gives the frame a size, and may then send no resize event.
  new ResizeObserver(() => {
    if (pageWidth === document.body.clientWidth) return;
    pageWidth = document.body.clientWidth;
    drawGraph(currentView(), clickTarget);
    draw();
  }).observe(document.querySelector("h1"));
  return followAddress(describeView, restoreView);
}

const remember = start();
