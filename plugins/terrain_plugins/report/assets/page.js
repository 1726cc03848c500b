// The page's behaviour: one section at a time, a menu for each figure, and the theme.
// `data-ready` is set on the root element while nothing is being drawn.

const root = document.documentElement;
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // strings become text, never markup
  return made;
}

function unpack(holder) {
  const text = atob(holder.textContent);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function loadPlotly() {
  document.head.append(element("script", { textContent: await unpack(document.getElementById("plotly")) }));
}

function legend(panels, names, colourOf) {
  const key = (text, properties) => element("span", {}, element("i", properties), text);
  const keys = names.map((name) => key(name, { style: `background: ${colourOf(name)}` }));
  if (panels.some((panel) => panel.series?.some((series) => series.chance))) {
    keys.push(key("chance", { className: "dashed" }));
  }
  if (panels[0].type === "spectra") {
    const ramp = element("i", { className: "ramp", style: `background: linear-gradient(90deg, ${DEPTH_COLOURS})` });
    if (panels.some((panel) => panel.curves.some((curve) => curve.depth))) {
      keys.push(element("span", {}, "first layer", ramp, "last"));
    }
    keys.push(key("random matrix", { className: "dashed" }));
  }
  return keys;
}

// The least width of a panel: four make two rows, and long labels or many layers need room.
function leastWidth(panels) {
  const wide = panels.some((panel) => panel.zones || panel.rows || panel.bars?.some((bar) => bar.name.length > 24));
  return panels[0].square ? 340 : wide || panels.length === 4 ? 480 : 340;
}

async function drawFigure(figure) {
  figure.views ??= JSON.parse(await unpack(figure.querySelector("script")));
  const { caption, panels } = figure.views[figure.querySelector("select").selectedIndex];
  const colours = palette();
  const names = [...new Set(panels.flatMap((panel) => panel.series?.map((series) => series.name) ?? []))];
  const colourOf = (name) => colours.series[names.indexOf(name) % colours.series.length];
  const holder = figure.querySelector(".panels");
  const plots = panels.map(() => element("div", {}));
  holder.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  holder.style.minHeight = `${holder.offsetHeight}px`; // so that the page does not jump meanwhile
  holder.style.setProperty("--least", `${leastWidth(panels)}px`);
  holder.replaceChildren(...panels.map((panel, i) => element("div", {}, element("h3", {}, panel.title), plots[i])));
  figure.querySelector(".caption").textContent = caption;
  figure.querySelector(".legend").replaceChildren(...legend(panels, names, colourOf));
  for (const [i, panel] of panels.entries()) {
    const [traces, layout] = DRAW[panel.type](panel, colours, colourOf);
    plots[i].style.height = `${layout.height}px`;
    await Plotly.newPlot(plots[i], traces, layout, CONFIG);
  }
  holder.style.minHeight = "";
  figure.drawnIn = root.dataset.theme;
}

let work = loadPlotly();

function schedule(job) {
  delete root.dataset.ready;
  const mine = (work = work.then(job).catch(console.error).then(() => {
    if (work === mine) root.dataset.ready = "";
  }));
}

function show() {
  const sections = [...document.querySelectorAll("section")];
  const current = sections.find((section) => `#${section.id}` === location.hash) ?? sections[0];
  for (const section of sections) section.hidden = section !== current;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current.id}` ? "page" : null;
  schedule(async () => {
    for (const figure of current.querySelectorAll("figure")) {
      if (!current.hidden && figure.drawnIn !== root.dataset.theme) await drawFigure(figure);
    }
  });
}

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").textContent = dark ? "Light" : "Dark";
  show();
}

for (const figure of document.querySelectorAll("figure")) {
  figure.querySelector("select").addEventListener("change", () => schedule(() => drawFigure(figure)));
}
document.getElementById("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));
darkSystem.addEventListener("change", () => setTheme(darkSystem.matches));
addEventListener("hashchange", () => { show(); scrollTo(0, 0); });
setTheme(darkSystem.matches);
