// The one view of the page: which runs, which steps and which layer. It lives in the URL, as in
// `#hide=baseline&steps=100-150&layer=layers.3`. The page's scripts are joined into one module.

function readView() {
  const query = new URLSearchParams(location.hash.slice(1));
  const [, from, to] = /^(\d*)-(\d*)$/.exec(query.get("steps")) ?? [];
  const ends = [from ? Number(from) : -Infinity, to ? Number(to) : Infinity];
  return {
    hidden: query.getAll("hide"),
    isShown: (run) => !query.getAll("hide").includes(run),
    from: Math.min(...ends),
    to: Math.max(...ends),
    layer: query.get("layer"),
  };
}

function writeView({ hidden, from, to, layer }) {
  const query = new URLSearchParams(hidden.map((run) => ["hide", run]));
  const steps = [from, to].map((end) => (Number.isFinite(end) ? Math.max(end, 0) : "")).join("-");
  if (steps !== "-") query.set("steps", steps);
  if (layer !== null) query.set("layer", layer);
  if (`${query}` !== location.hash.slice(1)) history.pushState(null, "", `#${query}`);
}

