// The one view of the page: which runs, which steps and which layer. It lives in the URL, as in
// `#hide=baseline&steps=100-150&layer=layers.3`. The page's scripts are joined into one module.

function readView() {
  const query = new URLSearchParams(location.hash.slice(1));
  // Steps may be copied from the verdict, which writes 9,860.
  const steps = /^(\d*)(?:-(\d*))?$/.exec((query.get("steps") || "-").replace(/[, ]/g, ""));
  const [, from, to = from] = steps ?? [];
  const ends = [from ? Number(from) : -Infinity, to ? Number(to) : Infinity];
  // A URL outlives its page, which may have been written again with other runs. A lone run has no
  // checkbox that could bring it back.
  const hideable = data.runs.length > 1 ? data.runs : [];
  const hidden = query.getAll("hide").filter((run) => hideable.includes(run));
  const layer = data.layers.find(({ name }) => name === query.get("layer"))?.name ?? null;
  const used = { hide: hidden, layer: [layer], steps: [steps && query.get("steps")] };
  const isUsed = ([key, value]) => Object.hasOwn(used, key) && used[key].includes(value);
  return {
    hidden,
    isShown: (run) => !hidden.includes(run),
    from: Math.min(...ends),
    to: Math.max(...ends),
    layer,
    ignored: [...query].filter((entry) => !isUsed(entry)).map((entry) => entry.join("=")),
  };
}

function writeView({ hidden, from, to, layer }) {
  const query = new URLSearchParams(hidden.map((run) => ["hide", run]));
  const steps = [from, to].map((end) => (Number.isFinite(end) ? Math.max(end, 0) : "")).join("-");
  if (steps !== "-") query.set("steps", steps);
  if (layer !== null) query.set("layer", layer);
  if (`${query}` !== location.hash.slice(1)) history.pushState(null, "", `#${query}`);
}

