// Builds the page's sections and controls, and keeps them in step with the view.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const menu = byId("layer-menu");
const ofRuns = document.querySelectorAll("[data-run]"); // the verdicts

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

/** Puts cards into a section, in place of those that it had. */
function fill(section, cards) {
  const grid = section.querySelector(".grid");
  grid.querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
  section.cards = cards;
  grid.replaceChildren(...cards.map(cardElement));
}

const sections = (await unpack(data.sections)).map(({ title, cards, note }) => {
  const grid = element("div", { className: "grid" });
  const section = element("section", {}, element("h2", {}, title), grid);
  if (note) section.append(element("p", {}, note));
  fill(section, cards);
  return section;
});
const layerSection = byId("layer");
layerSection.before(...sections.slice(0, data.sections_above_the_layer));
layerSection.after(...sections.slice(data.sections_above_the_layer));

// The view

const layersOf = ({ isShown }) =>
  data.layers.filter(({ max_vio }) => Object.keys(max_vio).some(isShown));

/** The chosen layer if a shown run has it, or else those runs' worst layer. */
const layerOf = (view) =>
  [view.layer, ...data.worst_layers]
    .map((name) => layersOf(view).find((layer) => layer.name === name))
    .find(Boolean) ?? layersOf(view)[0];

const stepsOfRuns = (view) =>
  sections.flatMap(({ cards }) => cards.flatMap((card) => stepsOf(card, view)));

/** The view, with the first and last step of its runs for the ends that it leaves open. */
function bounded(view) {
  const steps = stepsOfRuns(view);
  const [first, last] = steps.length ? [Math.min(...steps), Math.max(...steps)] : [0, 0];
  const from = Number.isFinite(view.from) ? view.from : Math.min(first, view.to);
  return { ...view, from, to: Number.isFinite(view.to) ? view.to : Math.max(last, from) };
}

/** Why the page shows less than the view asks for; empty if it does not. */
function noticeOf(view) {
  const { from, to, isShown, ignored } = view;
  const runs = data.runs.filter(isShown);
  const steps = stepsOfRuns(view);
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const isReplaced = view.layer !== null && view.layer !== layerOf(view)?.name;
  const sentences = [
    ignored.length && `Ignored in the URL: ${ignored.join(", ")}.`,
    !runs.length && "No run is chosen.",
    steps.length && (from > last || to < first) && `The log has only ${stepRange(first, last)}.`,
    runs.length && isReplaced && `The chosen runs have no layer ${view.layer}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

function showControls(view) {
  const { from, to, isShown } = bounded(view);
  byId("notice").textContent = noticeOf(view);
  for (const each of ofRuns) each.hidden = !isShown(each.dataset.run);
  for (const box of byId("runs").querySelectorAll("input")) box.checked = isShown(box.value);
  for (const [id, end] of Object.entries({ from, to })) {
    byId(id).placeholder = end;
    byId(id).value = Number.isFinite(view[id]) ? end : "";
  }
  data.layers.forEach(({ name, max_vio }, i) => {
    const figures = data.runs.filter((run) => isShown(run) && Object.hasOwn(max_vio, run));
    const label = figures.map((run) => max_vio[run]).join(", ");
    const text = label ? `${name} (MaxVio ${label})` : name;
    Object.assign(menu.options[i], { text, hidden: !label, disabled: !label });
  });
  menu.selectedIndex = data.layers.indexOf(layerOf(view));
}

async function drawAll() {
  const view = bounded(readView());
  const layer = layerOf(view);
  if (layer && layerSection.dataset.shown !== layer.name) {
    fill(layerSection, await unpack(layer.cards));
    layerSection.dataset.shown = layer.name;
  }
  for (const section of [...sections, layerSection]) {
    const { cards = [] } = section;
    const figures = [...section.querySelectorAll("figure")];
    // Show or hide all cards first, since a card's width depends on which others are shown.
    cards.forEach((card, i) => {
      figures[i].hidden = !(card.lines ?? [card]).some(({ run }) => view.isShown(run));
    });
    const hasMenu = section === layerSection && layer;
    section.hidden = !hasMenu && figures.every((figure) => figure.hidden);
    await Promise.all(cards.map((card, i) => drawCard(figures[i], card, view, actions)));
  }
}

// Only one drawing runs at a time. If several are waiting, only the last one runs.
let drawing = Promise.resolve();
let requests = 0;

function redraw() {
  const request = ++requests;
  delete document.body.dataset.drawn;
  showControls(readView());
  drawing = drawing.then(async () => {
    if (request === requests) await drawAll().catch(reportError);
    if (request === requests) document.body.dataset.drawn = "";
  });
  return drawing;
}

function change(changes) {
  writeView({ ...readView(), ...changes });
  return redraw();
}

const actions = {
  zoom: (from, to) => change({ from, to }),
  async openLayer(layer) {
    await change({ layer });
    layerSection.scrollIntoView();
    menu.focus({ preventScroll: true });
  },
};

// The controls

for (const each of ofRuns) {
  each.style.setProperty("--run", `var(--${runColour(each.dataset.run)})`);
}

const checkbox = (run) => element("input", { type: "checkbox", value: run });
byId("runs").append(...data.runs.map((run) => runElement("label", run, checkbox(run))));
byId("runs").hidden = data.runs.length === 1;
byId("runs").onchange = () => {
  const unchecked = byId("runs").querySelectorAll("input:not(:checked)");
  change({ hidden: [...unchecked].map((box) => box.value) });
};

const typed = (id, open) => (byId(id).value ? Math.round(byId(id).value) : open);
byId("steps").onchange = () => {
  const [from, to] = [typed("from", -Infinity), typed("to", Infinity)];
  if (from <= to) change({ from, to });
  // The fields stay as they are, since the other end may still be typed.
  else byId("notice").textContent = "The first step is after the last.";
};
byId("reset").onclick = () => change({ hidden: [], from: -Infinity, to: Infinity });

function stepThroughLayers(by) {
  const view = readView();
  const layers = layersOf(view);
  change({ layer: layers.at((layers.indexOf(layerOf(view)) + by) % layers.length).name });
}
menu.append(...data.layers.map(() => new Option()));
menu.onchange = () => change({ layer: data.layers[menu.selectedIndex].name });
byId("previous-layer").onclick = () => stepThroughLayers(-1);
byId("next-layer").onclick = () => stepThroughLayers(1);

for (const link of document.querySelectorAll(".verdict a")) {
  link.onclick = (event) => {
    event.preventDefault(); // which would drop the runs and steps from the URL
    actions.openLayer(new URLSearchParams(link.hash.slice(1)).get("layer"));
  };
}

addEventListener("popstate", redraw);
addEventListener("scroll", () => (tooltip.hidden = true));
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
// Also fires once at the start, which draws the page. A notice changes only the height, and a
// redraw for that would wipe the steps that are being typed.
let drawnWidth;
new ResizeObserver(([{ target }]) => {
  document.body.style.setProperty("--controls", `${target.offsetHeight}px`);
  if (target.offsetWidth !== drawnWidth) redraw();
  drawnWidth = target.offsetWidth;
}).observe(byId("controls"));
