
// The charts of the chosen layer, from the numbers that `layer_data.py` packs.

const { runs, choices, loadCode } = JSON.parse(document.getElementById("layer-data").textContent);
const section = document.getElementById("layer");
const menu = document.getElementById("layer-menu");
const charts = document.getElementById("layer-charts");

const BLUE_TO_RED = ["#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"];
const PURPLE_TO_GREEN = ["#762a83", "#c2a5cf", "#f7f7f7", "#a6dba0", "#1b7837"];
const WIDEST_SHARE = 4;
const SHARE_TICKS = { "¼×": 0.25, "⅔×": 2 / 3, "0.9×": 0.9, "1.1×": 1.1, "1.5×": 1.5, "4×": 4 };

const shareOfCode = (code) => 2 ** (loadCode.knee * Math.sinh((code - 128) / loadCode.steps));
// Colours run straight with the logarithm only near the mean, so that small differences show too.
const shadeOfShare = (share) => Math.asinh(Math.log2(share) / 0.3);

async function unpack(text, Type) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Type(await new Response(stream).arrayBuffer());
}

/** Values stored step by step, as the rows of a heat map: one for each expert. */
function byExpert(values, steps, convert) {
  const experts = values.length / steps.length;
  return Array.from({ length: experts }, (_, expert) =>
    steps.map((_, column) => convert(values[column * experts + expert])),
  );
}

function heatMap({ steps, spikeColumns }, trace) {
  const x = steps.map((step) => step.toLocaleString("en"));
  const mark = { yref: "paper", y: 1, yanchor: "bottom", text: "▼", showarrow: false };
  return {
    data: [{ type: "heatmap", x, ...trace }],
    layout: {
      xaxis: { type: "category", title: { text: "step" }, nticks: 8, tickangle: 0 },
      yaxis: { title: { text: "expert" }, tickformat: "d" },
      margin: { t: 22 },
      annotations: spikeColumns.map((column) => ({ ...mark, x: column })),
    },
    // A pixel for each expert, or a single dead one would not show.
    height: Math.min(Math.max(trace.z.length + 80, 340), 1200),
  };
}

async function loadMap({ run, layer }) {
  const codes = await unpack(layer.maps.load, Uint8Array);
  const shares = byExpert(codes, layer.maps.steps, (code) => (code ? shareOfCode(code) : 0));
  const widest = shadeOfShare(WIDEST_SHARE);
  const idle = -1.2 * widest;
  const place = (shade) => (shade - idle) / (widest - idle);
  const edge = place(-1.02 * widest);
  const shade = (share) => (share ? Math.max(shadeOfShare(share), -widest) : idle);
  const spikes = layer.spikes.length ? ` Worst spikes (▼): ${layer.spikes.join(", ")}.` : "";
  return {
    title: `Load on each expert: ${run.name}`,
    caption: `As a multiple of the mean load; columns are not evenly spaced in steps.${spikes}`,
    ...heatMap(layer.maps, {
      z: shares.map((row) => row.map(shade)),
      customdata: shares,
      zmin: idle,
      zmax: widest,
      colorscale: [
        [0, "#111"],
        [edge, "#111"],
        ...BLUE_TO_RED.map((colour, i) => [i ? place(widest * (i / 2 - 1)) : edge, colour]),
      ],
      colorbar: {
        tickvals: [-1.15 * widest, ...Object.values(SHARE_TICKS).map(shadeOfShare)],
        ticktext: ["idle", ...Object.keys(SHARE_TICKS)],
      },
      hovertemplate: "expert %{y}, step %{x}: about %{customdata:.3~g}×<extra></extra>",
    }),
  };
}

async function biasMap({ run, layer }) {
  const { steps, biasChanges, largestBias } = layer.maps;
  const codes = await unpack(biasChanges, Uint8Array);
  const experts = codes.length / steps.length;
  for (let i = experts; i < codes.length; i++) codes[i] += codes[i - experts];
  return {
    title: `Bias: ${run.name}`,
    caption: largestBias
      ? "Less its mean. Green experts are helped, purple ones held back."
      : "The same for every expert throughout.",
    ...heatMap(layer.maps, {
      z: byExpert(codes, steps, (code) => ((code - 128) / 127) * largestBias),
      zmid: 0,
      colorscale: PURPLE_TO_GREEN.map((colour, i) => [i / 4, colour]),
      hovertemplate: "expert %{y}, step %{x}: about %{z:.2~g}<extra></extra>",
    }),
  };
}

async function line({ run, layer }, field, style = {}) {
  const x = await unpack(layer.steps, Float64Array);
  return {
    x,
    y: await unpack(layer[field], Float32Array),
    name: run.label,
    legendgroup: run.name,
    mode: x.length > 2 ? "lines" : "lines+markers",
    line: { color: run.colour, width: style.opacity ? 1 : 2 },
    yhoverformat: ".3~g",
    ...style,
  };
}

async function timeChart(title, caption, lines, yaxis) {
  const xaxis = { title: { text: "step" } };
  const layout = { xaxis, yaxis, hovermode: "x unified", showlegend: true };
  return { title, caption, data: await Promise.all(lines), layout, height: 260 };
}

function maxVioChart(shown) {
  const faint = ({ run }) => ({ name: `${run.label}, peak`, opacity: 0.4, showlegend: false });
  const lines = shown.flatMap((each) => [line(each, "peak", faint(each)), line(each, "maxVio")]);
  const caption = "Bold: at log steps. Faint: the peak between them.";
  return timeChart("MaxVio", caption, lines, { type: "log", dtick: "D2", tickformat: "~g" });
}

function rankChart(shown) {
  const known = shown.filter(({ layer }) => layer.rankShares);
  const imagined = known.some(({ run }) => run.ranksAreImagined);
  const mean = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1 };
  return {
    title: "Load on each expert-parallel rank",
    caption:
      "As a multiple of the mean, in the run's last tenth." +
      (imagined ? " For a run without expert parallelism, the ranks are imagined." : ""),
    data: known.map(({ run, layer }) => ({
      type: "bar",
      x: layer.rankShares.map((_, rank) => String(rank)),
      y: layer.rankShares,
      name: run.label,
      marker: { color: run.colour },
      hovertemplate: "rank %{x}: %{y:.3f}×",
    })),
    layout: {
      xaxis: { title: { text: "rank" }, type: "category", tickangle: 0, nticks: 17 },
      yaxis: { ticksuffix: "×" },
      shapes: [{ ...mean, line: { color: "#1c2430", width: 1, dash: "dot" } }],
      showlegend: true,
    },
    height: 260,
  };
}

function chartsOf(name) {
  const shown = runs.flatMap((run) =>
    run.layers.filter((layer) => layer.name === name).map((layer) => ({ run, layer })),
  );
  const mapped = shown.filter(({ layer }) => layer.maps);
  const lines = (field) => shown.map((each) => line(each, field));
  const fromZero = () => ({ rangemode: "tozero", tickformat: "~g" });
  return Promise.all([
    ...mapped.map(loadMap),
    ...mapped.map(biasMap),
    maxVioChart(shown),
    rankChart(shown),
    timeChart("Bias change", "The most that a step moved a bias.", lines("biasChange"), fromZero()),
    timeChart("Gain", "The share of the balancing change applied.", lines("gain"), fromZero()),
  ]);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function showLayer() {
  const { name } = choices[menu.selectedIndex];
  const made = (await chartsOf(name)).filter((chart) => chart.data.length);
  if (name !== choices[menu.selectedIndex].name) return; // Another was chosen meanwhile.
  const plots = made.map(({ height }) => element("div", { className: "plot", style: `height:${height}px` }));
  const cards = made.map(({ title, caption }, i) => {
    const heading = element("figcaption", {}, element("h3", {}, title), caption);
    return element("figure", { className: "card" }, heading, plots[i]);
  });
  charts.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  charts.replaceChildren(...cards);
  await Promise.all(made.map(({ data, layout }, i) => draw(plots[i], data, layout)));
  section.dataset.shown = name;
}

function chooseLayer(index) {
  menu.selectedIndex = (index + choices.length) % choices.length;
  return showLayer();
}

async function openLayer(name) {
  await chooseLayer(choices.findIndex((choice) => choice.name === name));
  section.scrollIntoView({ behavior: "smooth" });
}

if (choices.length) {
  section.hidden = false;
  menu.append(...choices.map(({ label }) => new Option(label)));
  menu.onchange = showLayer;
  document.getElementById("previous-layer").onclick = () => chooseLayer(menu.selectedIndex - 1);
  document.getElementById("next-layer").onclick = () => chooseLayer(menu.selectedIndex + 1);
  await chooseLayer(Math.max(choices.findIndex((choice) => choice.isFirst), 0));
}
document.body.dataset.drawn = "";
