// Loads Grafana's own front-end code under Node. Its published packages expect a browser and a running Grafana,
// so the parts that compute are bundled here, and the parts that draw are left empty.
const esbuild = require("esbuild");
const { JSDOM } = require("jsdom");

const SCENES = "./node_modules/@grafana/scenes/dist/esm";
const PROMETHEUS = "./node_modules/@grafana/prometheus/dist/esm";
const PARTS = [
  `${SCENES}/core/SceneTimeRange.js`,
  `${SCENES}/variables/interpolation/sceneInterpolator.js`,
  `${SCENES}/variables/variants/CustomVariable.js`,
  `${SCENES}/variables/variants/query/utils.js`,
  `${PROMETHEUS}/annotations.mjs`,
  `${PROMETHEUS}/escaping.mjs`,
  `${PROMETHEUS}/metric_find_query.mjs`,
  `${PROMETHEUS}/result_transformer.mjs`,
];
const REAL = /^(@grafana\/(data|schema|i18n)|@lezer\/.*|@prometheus-io\/.*|lodash|moment|react|rxjs)$/;
const EMPTY = `
  const known = { config: { featureToggles: {} }, locationService: { getSearchObject: () => ({}) } };
  module.exports = Object.create(new Proxy(known, { get: (known, name) => known[name] ?? function () {} }));`;

const withoutDrawing = {
  name: "without-drawing",
  setup(build) {
    build.onResolve({ filter: /^[^.]|QueryEditor|VariableValueSelect/ }, ({ path }) =>
      REAL.test(path) ? { path, external: true } : { path: "empty", namespace: "empty" },
    );
    build.onLoad({ filter: /./, namespace: "empty" }, () => ({ contents: EMPTY }));
  },
};

module.exports = async function load() {
  const { window } = new JSDOM("", { url: "http://localhost/" });
  Object.assign(globalThis, { window, document: window.document });
  globalThis.navigator ??= window.navigator;
  const { outputFiles } = await esbuild.build({
    stdin: { contents: PARTS.map((part) => `export * from "${part}";`).join("\n"), resolveDir: __dirname },
    bundle: true,
    format: "cjs",
    write: false,
    plugins: [withoutDrawing],
  });
  await esbuild.stop();
  const bundle = { exports: {} };
  new Function("module", "require", outputFiles[0].text)(bundle, require);
  return { ...require("@grafana/data"), ...bundle.exports };
};
