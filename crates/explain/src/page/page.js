"use strict";
// Every string from the data goes in through `append` or a property, and never as markup.

const COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8833"];
const REST = "#aaaaaa";
const PARTS = {
  tensors: COLOURS[0], private_pools: COLOURS[5], partly_used: COLOURS[6], idle: COLOURS[3], reserved: COLOURS[3],
  context: COLOURS[4], process: COLOURS[1], driver: "#777777", unattributed: REST, free: COLOURS[2],
};
const ROW = 18;

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.append(text);
  element.className = className;
  return element;
}

function size(bytes) {
  const unit = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]].find(([, one]) => bytes >= one);
  return unit ? `${(bytes / unit[1]).toFixed(2)} ${unit[0]}` : `${Math.round(bytes)} bytes`;
}

// Returns the row's first cell.
function addRow(table, amount, label, colour) {
  const row = add(table, "tr");
  const first = add(row, "td", amount);
  const cell = add(row, "td");
  if (colour) add(cell, "span", "", "swatch").style.background = colour;
  cell.append(label);
  return first;
}

function addLedger(parent, ledger) {
  if (!ledger) return;
  const bar = add(parent, "div", "", "bar");
  const table = add(parent, "table", "", "ledger");
  for (const { part, label, bytes } of ledger.entries) {
    const piece = add(bar, "div");
    Object.assign(piece.style, { flexGrow: bytes / ledger.capacity_bytes, background: PARTS[part] });
    piece.title = `${label}: ${size(bytes)}`;
    addRow(table, size(bytes), label, PARTS[part]);
  }
  addRow(table, size(ledger.capacity_bytes), "in all");
}

function addTimeline(parent, { bands, samples }) {
  if (samples.length < 3) return;
  add(parent, "h3", "Live memory over time");
  add(parent, "p", "Drag to zoom in, and double-click to zoom out.", "hint");
  const canvas = add(parent, "canvas");
  const caption = add(parent, "p", "", "hint");
  const legend = add(parent, "table", "", "legend");
  const colour = (band) => (band < bands.length ? COLOURS[band] : REST);
  const amounts = [...bands, "everything else"].map((name, band) => addRow(legend, "", name, colour(band)));
  const totals = samples.map(([, levels]) => levels.reduce((sum, bytes) => sum + bytes));
  const [left, top, bottom] = [78, 8, 20];
  let [from, to] = [0, samples.length];
  let dragged = null;

  const sampleAt = (x) => {
    const share = Math.max(0, (x - left) / (canvas.clientWidth - left));
    return Math.min(to - 1, from + Math.floor(share * (to - from)));
  };
  const highest = (first, end) => {
    let best = first;
    for (let at = first; at < end; at++) if (totals[at] > totals[best]) best = at;
    return best;
  };

  function describe(at) {
    caption.textContent = `Step ${samples[at][0]}: ${size(totals[at])} live`;
    samples[at][1].forEach((bytes, band) => (amounts[band].textContent = size(bytes)));
  }

  function draw(selectedTo) {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    canvas.dataset.samples = to - from;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const most = totals[highest(from, to)] || 1;
    const scale = (height - top - bottom) / most;
    let [step, labelled] = [null, -Infinity];
    for (let x = left; x < width; x++) {
      // A column shows the highest of its samples, so that no spike is lost.
      const at = highest(sampleAt(x), sampleAt(x + 1));
      let y = height - bottom;
      samples[at][1].forEach((bytes, band) => {
        pen.fillStyle = colour(band);
        pen.fillRect(x, (y -= bytes * scale), 1, bytes * scale);
      });
      if (samples[at][0] !== step && x - labelled > 70) {
        pen.fillStyle = "#888";
        pen.fillRect(x, height - bottom, 1, 5);
        pen.fillText(`step ${samples[at][0]}`, x + 3, height - 4);
        labelled = x;
      }
      step = samples[at][0];
    }
    pen.fillStyle = "#888";
    pen.textAlign = "right";
    for (const share of [0, 0.5, 1]) pen.fillText(size(most * share), left - 6, height - bottom - most * share * scale + 4);
    pen.fillStyle = "#8886";
    if (dragged !== null) pen.fillRect(dragged, 0, selectedTo - dragged, height - bottom);
  }

  canvas.onpointerdown = (event) => {
    dragged = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    describe(sampleAt(event.offsetX));
    if (dragged !== null) draw(event.offsetX);
  };
  canvas.onpointerup = (event) => {
    const [first, last] = [dragged ?? event.offsetX, event.offsetX].map(sampleAt).sort((a, b) => a - b);
    if (last - first >= 2) [from, to] = [first, last + 1];
    dragged = null;
    draw();
  };
  canvas.ondblclick = () => {
    [from, to] = [0, samples.length];
    draw();
  };
  new ResizeObserver(() => draw()).observe(canvas);
  describe(highest(from, to));
}

function addFlame(parent, { flame }) {
  if (flame.length === 0) return;
  add(parent, "h3", "The peak, by call stack");
  const caption = add(parent, "p", "Click a frame to zoom in, and the top row to zoom out.", "hint");
  const graph = add(parent, "div", "", "flame");
  const total = flame.reduce((sum, [depth, bytes]) => sum + (depth === 0 ? bytes : 0), 0);
  // Where the next frame of each depth starts.
  const starts = [0];
  const frames = [{ depth: 0, start: 0, bytes: total, name: "all" }];
  for (const [depth, bytes, name] of flame) {
    frames.push({ depth: depth + 1, start: starts[depth], bytes, name });
    starts[depth + 1] = starts[depth];
    starts[depth] += bytes;
  }

  function draw(focus) {
    graph.replaceChildren();
    let deepest = 0;
    for (const frame of frames) {
      const from = Math.max(0, (frame.start - focus.start) / focus.bytes);
      const to = Math.min(1, (frame.start + frame.bytes - focus.start) / focus.bytes);
      if (!(to - from > 0.003)) continue;
      const box = add(graph, "div", frame.name.replace(/\(.*[/\\]/, "("));
      const isLibrary = /(site|dist)-packages/.test(frame.name);
      Object.assign(box.style, {
        left: `${100 * from}%`, width: `${100 * (to - from)}%`, top: `${frame.depth * ROW}px`,
        background: isLibrary ? "#c9d6e3" : "#f5b971",
      });
      box.onpointerenter = () => (caption.textContent = `${size(frame.bytes)}: ${frame.name}`);
      box.onclick = () => draw(frame);
      deepest = Math.max(deepest, frame.depth);
    }
    graph.style.height = `${(deepest + 1) * ROW}px`;
  }
  draw(frames[0]);
}

function fillDevice(parent, device) {
  addLedger(parent, device.ledger);
  for (const { heading, rows } of device.sections) {
    add(parent, "p", heading);
    const table = add(parent, "table");
    for (const [amount, site] of rows) addRow(table, amount, site);
  }
  addTimeline(parent, device.charts);
  addFlame(parent, device.charts);
}

const data = JSON.parse(document.getElementById("data").textContent);
const report = document.getElementById("report");
add(report, "h1", data.verdict);
for (const line of data.gaps) add(report, "p", line);
for (const failure of data.failures) {
  add(report, "h2", failure.title);
  add(report, "p", failure.summary);
  addLedger(report, failure.ledger);
  const list = add(report, "ul");
  for (const line of failure.advice) add(list, "li", line);
}
for (const { title, summary, rows, advice } of data.host) {
  add(report, "h2", title);
  add(report, "p", summary);
  const table = add(report, "table", "", "host");
  for (const [amount, holder] of rows) addRow(table, amount, holder);
  const list = add(report, "ul");
  for (const line of advice) add(list, "li", line);
}
data.devices.forEach((device, index) => {
  // With many ranks, each is drawn only when it is opened.
  const details = add(report, "details");
  add(details, "summary", device.title);
  details.addEventListener("toggle", () => fillDevice(details, device), { once: true });
  details.open = index === 0;
});
