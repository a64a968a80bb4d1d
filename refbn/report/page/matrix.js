// A matrix as coloured cells, in named slices. An axis is a list of [slice, its entries' names].

const SHADES = 8;
const SLICE_GAP = 8;
const LETTER = 7.5; // the width of one, in pixels

// Where each entry starts. A slice is given at least the room that its name needs.
function placeAxis(axis, cell, start, roomFor) {
  const entries = [];
  const slices = axis.map(([name, labels]) => {
    const at = start;
    labels.forEach((label, i) => entries.push({ at: at + i * cell, label, name: [name, label].filter(Boolean).join(": ") }));
    start += Math.max(labels.length * cell, roomFor(name)) + SLICE_GAP;
    return { name, at, size: labels.length * cell };
  });
  return { entries, slices, end: start };
}

function drawMatrix(holder, number, down, across, what) {
  const rows = data.pool[number].map((row) => data.pool[row]); // each is [columns, values]
  const size = (axis) => axis.reduce((n, [, labels]) => n + labels.length, 0);
  const widest = (names) => LETTER * names.reduce((most, name) => Math.max(most, cut(name, 18).length), 0);
  holder.classList.toggle("long", size(across) > 40);
  const spare = holder.clientWidth - 170 - 30 * across.length;
  const cell = Math.max(size(across) > 60 ? 4 : 11, Math.min(16, Math.floor(spare / size(across))));
  const isTokens = down[0][0] === "";
  const tall = isTokens ? 14 : cell;
  const [namesDown, namesAcross] = [tall >= 11, cell >= 11];
  const left = widest(down.map(([name]) => name)) + (namesDown ? 0.85 * widest(down.flatMap(([, l]) => l)) : 0) + 12;
  const top = 22 + (namesAcross ? 0.85 * widest(across.flatMap(([, labels]) => labels)) : 0);
  const x = placeAxis(across, cell, left, (name) => LETTER * name.length);
  const y = placeAxis(down, tall, top, () => 10);

  // One path for each colour keeps a matrix of many thousand cells quick to draw.
  const largest = rows.reduce((most, [, values]) => Math.max(most, ...values.map(Math.abs)), 0);
  // A construction is mostly 0s and 1s, which its sharpness must not outshine.
  const fullColour = data.sliderIsFactor ? largest : 1;
  const inset = cell > 6 ? 1 : 0;
  const paths = new Map();
  rows.forEach(([columns, values], row) => columns.forEach((column, i) => {
    const shade = Math.sign(values[i]) * Math.ceil(SHADES * Math.min(Math.abs(values[i]) / fullColour, 1));
    const square = `M${x.entries[column].at},${y.entries[row].at}h${cell - inset}v${tall - inset}h${inset - cell}z`;
    paths.set(shade, (paths.get(shade) ?? "") + square);
  }));

  const cursor = svg("rect", { class: "cursor", width: cell, height: tall, visibility: "hidden" });
  const picture = svg("svg", { width: x.end, height: y.end, "aria-hidden": true },
    y.slices.map((a) => x.slices.map((b) => svg("rect", { class: "empty", x: b.at, y: a.at, width: b.size, height: a.size }))),
    [...paths].map(([shade, d]) => svg("path", {
      d, class: shade > 0 ? "positive" : "negative", opacity: Math.abs(shade) / SHADES,
    })),
    x.slices.map(({ name, at }) => svg("text", { class: "slice", x: at, y: 13 }, name)),
    y.slices.map(({ name, at }) => svg("text", { class: "slice", x: 0, y: at + 9 }, name)),
    x.entries.map(({ label, at }) => namesAcross ? svg("text", {
      class: "quiet", "font-size": 11, transform: `translate(${at + cell / 2 + 3},${top - 4}) rotate(-90)`,
    }, cut(label, 18)) : null),
    y.entries.map(({ label, at }) => namesDown ? svg("text", {
      class: "quiet", "font-size": 11, x: left - 4, y: at + tall / 2 + 3, "text-anchor": "end",
    }, cut(label, 18)) : null),
    cursor);

  // The frame is made once, so that it keeps its focus and its scroll when the picture changes.
  if (!holder.firstChild) {
    holder.append(html("p", { class: "reading", "aria-live": "polite" }), html("div", { class: "scroll", tabindex: 0, role: "application" }));
  }
  const [reading, frame] = holder.children;
  frame.setAttribute("aria-label", `${what}. The arrow keys read its cells.`);
  frame.replaceChildren(picture);
  reading.textContent = `${rows.length} × ${x.entries.length}; the largest magnitude is ${brief(largest, 4)}.`;

  let at = null;
  function read(row, column) {
    const within = (i, axis) => Math.min(Math.max(i, 0), axis.entries.length - 1);
    [row, column] = at = [within(row, y), within(column, x)];
    const [columns, values] = rows[row];
    const value = values[columns.indexOf(column)] ?? 0;
    fill(cursor, { x: x.entries[column].at, y: y.entries[row].at, visibility: "visible" }, []);
    reading.textContent = `${y.entries[row].name} → ${x.entries[column].name} is ${value}`;
  }
  picture.onpointermove = picture.onpointerdown = (event) => {
    const corner = picture.getBoundingClientRect();
    const under = (axis, place) => axis.entries.findLastIndex((entry) => entry.at <= place);
    read(under(y, event.clientY - corner.top), under(x, event.clientX - corner.left));
  };
  frame.onkeydown = (event) => {
    const move = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [-10, 0], PageDown: [10, 0], Home: [0, -Infinity], End: [0, Infinity],
    }[event.key];
    if (!move || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    read(...(at ? [at[0] + move[0], at[1] + move[1]] : [0, 0]));
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
}

function drawMatrices({ variable, query, stop, position }) {
  const tokens = [["", [...query.rows.map((row) => `row ${row}`), "query"]]];
  const after = data.blocks > 1 ? `After block ${data.blocks - 1}` : "After the read-in";
  byId("stream-title").textContent = after;
  const stream = data.axes.stream.map(([name, labels]) =>
    [name, ["label", "answer"].includes(name) ? labels.map((_, k) => variable.states[k] ?? "") : labels]);
  drawMatrix(byId("stream"), stop.stream, tokens, stream, after);
  drawMatrix(byId("prompt"), query.prompt, tokens, data.axes.prompt, "The prompt");

  const matrix = data.matrices[byId("matrix").selectedIndex];
  const reads = [...data.axes[matrix.reads], ...(matrix.biased ? [["bias", [""]]] : [])];
  byId("matrix-note").textContent = matrix.note;
  drawMatrix(byId("weights"), matrix.stops[position], reads, data.axes[matrix.writes], matrix.title);
}
