// Draws the cards that `cards.py` describes, cut to a view.

const MOST_ROW_LABELS = 16;
const MOST_MARKERS = 12;
const RUN_COLOURS = 7;
const DOUBLE_CLICK_MS = 400;
const FONT = getComputedStyle(document.body).fontFamily;
const tooltip = document.getElementById("tooltip");

const css = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const number = (value) => value.toLocaleString("en");
const indices = (count) => [...Array(count).keys()];
const isIn = ({ from, to }, step) => step >= from && step <= to;
const stepRange = (first, last) =>
  first === last ? `step ${number(first)}` : `steps ${number(first)} to ${number(last)}`;
const runColour = (run) => `run-${data.runs.indexOf(run) % RUN_COLOURS}`;

/** A user's text for the inside of a figure, where Plotly would obey its tags and `%{...}`. */
const plotText = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The first and last step that a card knows of these runs. */
function stepsOf(card, { isShown }) {
  const lines = card.lines?.filter(({ run }) => isShown(run)) ?? [];
  const steps = lines.flatMap(({ x }) => [x[0], x.at(-1)]);
  const { columns, run } = card;
  return columns && isShown(run) ? [columns.first[0], columns.last.at(-1)] : steps;
}

/** `view` has finite ends here. `actions` are `zoom(from, to)` and `openLayer(name)`. */
async function drawCard(figure, card, view, actions) {
  const inputs = JSON.stringify([view.hidden, view.from, view.to, figure.clientWidth, css("card")]);
  if (figure.hidden || figure.drawnFor === inputs) return;
  figure.drawnFor = inputs;
  const draw = { chart: drawChart, map: drawMap, table: drawTable }[card.type];
  const remark = await draw(figure.querySelector(".body"), card, view, actions);
  figure.querySelector(".remark").textContent = remark ?? "";
}

function cardElement(card) {
  const title = element("h3", {}, card.title);
  if (card.run && data.runs.length > 1) title.append(" ", runElement("span", card.run));
  const styles = new Map(card.lines?.map(({ label, style }) => [label, style]));
  const keys = [...styles].map(([label, className]) => element("span", { className }, label));
  return element(
    "figure",
    { className: `card ${card.type}${card.wide ? " wide" : ""}` },
    element("figcaption", {}, title, card.caption, " ", element("b", { className: "remark" })),
    element("div", { className: "keys" }, ...(styles.has("") ? [] : keys)),
    element("div", { className: "body" }),
  );
}

function runElement(tag, run, ...before) {
  const style = `--run: var(--${runColour(run)})`;
  return element(tag, { className: "run", style }, ...before, element("span", {}, run));
}

async function plot(body, traces, layout, handlers) {
  const axis = {
    gridcolor: css("grid"),
    linecolor: css("border"),
    zeroline: false,
    automargin: true,
  };
  body.style.height = `${layout.height}px`;
  // A drawing repeats the hover, which the last drawing's handler would take for other cells.
  for (const event of Object.keys(handlers)) body.removeAllListeners?.(`plotly_${event}`);
  await Plotly.react(
    body,
    traces,
    {
      font: { family: FONT, size: 12, color: css("faint") },
      paper_bgcolor: css("card"),
      plot_bgcolor: css("card"),
      margin: { l: 48, r: 12, t: 14, b: 40 },
      hoverlabel: { namelength: -1, bgcolor: css("card"), font: { color: css("ink") } },
      showlegend: false,
      ...layout,
      width: body.clientWidth,
      xaxis: { ...axis, title: { text: "step", standoff: 6 }, showline: true, ...layout.xaxis },
      yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...layout.yaxis },
    },
    {
      displayModeBar: false,
      doubleClick: false,
      doubleClickDelay: DOUBLE_CLICK_MS,
      showTips: false,
      showAxisDragHandles: false,
    },
  );
  for (const [event, handler] of Object.entries(handlers)) body.on(`plotly_${event}`, handler);
}

/** A drag chooses the steps for the whole page, and a double click all steps. */
function zooming(zoom, stepsBetween = (left, right) => [Math.round(left), Math.round(right)]) {
  return {
    relayout: ({ "xaxis.range[0]": left, "xaxis.range[1]": right }) =>
      left === undefined || zoom(...stepsBetween(left, right)),
    doubleclick: () => {
      clearTimeout(pendingClick);
      zoom(-Infinity, Infinity);
    },
  };
}

let pendingClick;

/** A click that scrolled the page at once would move the map from under a second click. */
function unlessDoubled(action, { detail }) {
  clearTimeout(pendingClick);
  if (detail < 2) pendingClick = setTimeout(action, DOUBLE_CLICK_MS);
}

function stepAxis({ from, to }) {
  const wholeSteps = to - from < 8 ? { dtick: 1 } : {};
  return { range: [from - 0.5, to + 0.5], tickformat: ",d", hoverformat: ",d", ...wholeSteps };
}

// Charts

async function drawChart(body, card, view, { zoom }) {
  const lines = card.lines.filter(({ run }) => view.isShown(run));
  const values = lines.flatMap((line) => valuesInView(line, view));
  const traces = lines.map((line) => ({
    x: line.x,
    y: line.y,
    name: plotText([line.run, line.label].filter(Boolean).join(", ")),
    mode: line.x.filter((x) => isIn(view, x)).length > MOST_MARKERS ? "lines" : "lines+markers",
    marker: { size: 4 },
    opacity: line.style === "faint" ? 0.45 : 1,
    line: {
      color: css(runColour(line.run)),
      width: { bold: 2, dashed: 1.5, dotted: 2, faint: 1 }[line.style],
      dash: { dashed: "4px,3px", dotted: "2px,3px" }[line.style] ?? "solid",
    },
    yhoverformat: ",~g",
  }));
  const yaxis = { ticksuffix: card.unit, ...valueAxis([...values, ...card.include], card) };
  const layout = { height: 250, hovermode: "x unified", xaxis: stepAxis(view), yaxis };
  await plot(body, traces, layout, zooming(zoom));
  if (!values.length) return "Nothing was logged in these steps.";
}

/** The values in view, including those at which the line enters and leaves it. */
function valuesInView({ x, y }, view) {
  const crossings = [view.from, view.to].map((edge) => {
    const after = x.findIndex((step) => step > edge);
    if (after < 1 || y[after] === null || y[after - 1] === null) return null;
    const share = (edge - x[after - 1]) / (x[after] - x[after - 1]);
    return y[after - 1] + share * (y[after] - y[after - 1]);
  });
  return [...y.filter((_, i) => isIn(view, x[i])), ...crossings].filter((value) => value !== null);
}

/** A logarithmic axis has too few numbers, or none, unless it spans a factor of ten. */
function valueAxis(values, { logarithmic }) {
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const padded = (from, to) => {
    const margin = 0.05 * (to - from || Math.abs(to) || 1);
    return [from - margin, to + margin];
  };
  if (logarithmic && low > 0 && high >= 10 * low) {
    const dtick = high > 1000 * low ? 1 : "D2";
    const range = padded(Math.log10(low), Math.log10(high));
    return { type: "log", dtick, tickformat: "~g", range };
  }
  return { type: "linear", tickformat: ",~g", range: padded(low, high) };
}

// Maps

async function drawMap(body, card, view, { zoom, openLayer }) {
  const { rows, columns, scale, codes } = card;
  const { first, last } = columns;
  const shown = indices(first.length).filter((i) => last[i] >= view.from && first[i] <= view.to);
  body.hidden = !shown.length;
  if (body.hidden) return noneInView(columns, view);
  const codeAt = (row, column) => codes.charCodeAt(row * first.length + column) - card.first_code;
  const shades = card.values.map((value) => shadeOf(value, scale.stops));
  const axis = columns.are_samples ? sampleAxis(shown.map((i) => first[i]), card, body) : null;
  const trace = {
    type: "heatmap",
    x: axis?.edges ?? [...shown.map((i) => first[i] - 0.5), last[shown.at(-1)] + 0.5],
    z: indices(rows.count).map((row) => shown.map((column) => shades[codeAt(row, column)])),
    hoverinfo: "none",
    hoverongaps: false,
    ...colouring(scale),
  };
  const layout = {
    // At least a pixel for each row, or a single dead expert would not show.
    height: 60 + Math.max(Math.min(26 * rows.count, 280), rows.count * (rows.names ? 4 : 1), 160),
    xaxis: { showgrid: false, ...(axis?.layout ?? stepAxis(view)) },
    yaxis: rowAxis(rows),
    annotations: axis?.marks,
    shapes: card.outlines?.map(outline),
  };
  const describe = ([row, index]) => {
    const column = shown[index];
    const value = card.values[codeAt(row, column)];
    const name = rows.names?.[row] ?? `${rows.title} ${row}`;
    const amount = value === 0 && scale.unit ? "idle" : `about ${value}${scale.unit}`;
    return `${name}, ${stepRange(first[column], last[column])}: ${amount}`;
  };
  await plot(body, [trace], layout, {
    ...zooming(zoom, axis?.stepsBetween),
    hover: ({ points, event }) => showTooltip(describe(points[0].pointNumber), event),
    unhover: () => (tooltip.hidden = true),
    click: ({ points: [{ pointNumber }], event }) =>
      card.opens_layers && unlessDoubled(() => openLayer(rows.names[pointNumber[0]]), event),
  });
}

function noneInView({ first, last }, { from, to }) {
  const nearest = [last.findLast((step) => step < from), first.find((step) => step > to)];
  const known = nearest.filter((step) => step !== undefined).map(number);
  return `Nothing is kept of these steps. Try step ${known.join(" or ")}.`;
}

/** The stops lie evenly along the colour bar, so that 1.1 and 7 both stand out. */
function shadeOf(value, stops) {
  if (value === null) return null;
  const above = stops.findIndex((stop) => stop >= value);
  if (above < 1) return above ? stops.length - 1 : 0;
  return above - (stops[above] - value) / (stops[above] - stops[above - 1]);
}

function colouring({ colours, stops, unit }) {
  const top = stops.length - 1;
  const label = (stop) => (stop === 0 && unit ? "idle" : `${stop}${unit}`);
  return {
    zmin: 0,
    zmax: top,
    colorscale: css(colours).split(/\s+/).map((colour, i) => [i / top, colour]),
    colorbar: {
      thickness: 10,
      outlinewidth: 0,
      ypad: 0,
      tickvals: indices(stops.length),
      ticktext: stops.map(label),
      tickfont: { size: 11 },
    },
  };
}

/** Columns of equal width, so that a spike of one step shows in a run of any length. */
function sampleAxis(steps, { marks = [] }, body) {
  const every = Math.ceil(steps.length / Math.max(Math.floor(body.clientWidth / 90), 2));
  const labelled = indices(steps.length).filter((i) => i % every === 0);
  const stepAt = (x) => steps[Math.min(Math.max(Math.round(x), 0), steps.length - 1)];
  const mark = { yref: "paper", y: 1, yanchor: "bottom", yshift: -3, text: "▼", showarrow: false };
  return {
    edges: indices(steps.length + 1).map((i) => i - 0.5),
    layout: {
      title: { text: "step, not evenly spaced", standoff: 6 },
      range: [-0.5, steps.length - 0.5],
      tickvals: labelled,
      ticktext: labelled.map((i) => number(steps[i])),
      tickangle: 0,
      ticks: "outside",
    },
    marks: steps.flatMap((step, x) => (marks.includes(step) ? [{ ...mark, x }] : [])),
    stepsBetween: (left, right) => [stepAt(left), stepAt(right)],
  };
}

function rowAxis({ title, count, labels }) {
  const every = 2 ** Math.max(Math.ceil(Math.log2(count / MOST_ROW_LABELS)), 0);
  const labelled = indices(count).filter((row) => row % every === 0);
  return {
    title: { text: title, standoff: 6 },
    range: [count - 0.5, -0.5],
    showgrid: false,
    tickvals: labelled,
    ticktext: labelled.map((row) => plotText(labels?.[row] ?? `${row}`)),
  };
}

function outline({ steps, rows, is_at_fault }) {
  const line = { color: css("ink"), width: 1, dash: is_at_fault ? "solid" : "dot" };
  const [x0, x1, y0, y1] = [steps[0] - 0.5, steps[1] + 0.5, rows[0] - 0.5, rows[1] + 0.5];
  return { type: "rect", x0, x1, y0, y1, line };
}

function showTooltip(text, { clientX, clientY }) {
  tooltip.textContent = text;
  tooltip.hidden = false;
  const left = Math.min(clientX + 14, document.body.clientWidth - tooltip.offsetWidth - 8);
  tooltip.style.translate = `${left}px ${clientY + 16}px`;
}

// Tables

function drawTable(body, { header, steps, tables }, view) {
  const index = steps ? steps.findLastIndex((step) => isIn(view, step)) : 0;
  body.hidden = index < 0;
  if (body.hidden) return noneInView({ first: steps, last: steps }, view);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = tables[index].map((cells) => row("td", cells));
  body.replaceChildren(element("table", {}, row("th", header), ...rows));
  if (steps) return `Step ${number(steps[index])}.`;
}

