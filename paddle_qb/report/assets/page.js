// Draws the figures that the page holds. `layer.js` follows in the same script.

const AXIS = {
  gridcolor: "#edf0f4",
  linecolor: "#c5ccd6",
  zeroline: false,
  automargin: true,
  title: { standoff: 6 },
};
const LOOK = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5d6878" },
    margin: { l: 44, r: 12, t: 16, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { namelength: -1 },
    xaxis: { ...AXIS, hoverformat: ",", showline: true },
    yaxis: AXIS,
  },
  data: { heatmap: [{ colorbar: { thickness: 10, outlinewidth: 0, ypad: 0 } }] },
};
const BUTTONS = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];

function draw(plot, data, layout) {
  const config = { responsive: true, displaylogo: false, modeBarButtons: BUTTONS };
  return Plotly.newPlot(plot, data, { ...layout, template: LOOK }, config);
}

async function drawFigure(source) {
  const { data, layout } = JSON.parse(source.textContent);
  const plot = await draw(source.previousElementSibling, data, layout);
  const layers = data[0]?.meta?.layers;
  if (layers) plot.on("plotly_click", ({ points }) => openLayer(layers[points[0].y]));
}

await Promise.all([...document.querySelectorAll("script.figure")].map(drawFigure));
