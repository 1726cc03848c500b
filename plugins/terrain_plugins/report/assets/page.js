// The page: one section at a time, links that hold its choices, and the theme.
// A link reads #RESULT?FIGURE=VIEW&FIGURE.layer=…, by name alone, so it outlives the report that it came from.
// `data-ready` is set on the root element while nothing is being drawn.

const root = document.documentElement;
const embedded = "embedded" in root.dataset;
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const sections = [...document.querySelectorAll("section")];
const themeButton = document.querySelector("button[name=theme]");
const THEME_KEY = "terrain-theme";
let current = sections[0];

let work = unpack(document.querySelector("script[data-plotly]")).then((textContent) =>
  document.head.append(element("script", { textContent })));

function schedule(job) {
  delete root.dataset.ready;
  const mine = (work = work.then(job).catch(console.error).then(() => {
    if (work === mine) root.dataset.ready = "";
  }));
}

// Draws those figures of the current section that would now look different.
function refresh() {
  schedule(async () => {
    const section = current;
    for (const figure of section.querySelectorAll("figure")) {
      const state = () => JSON.stringify([root.dataset.theme, narrowScreen.matches, choices(figure), [...(figure.switchedOff ?? [])]]);
      if (section.hidden || figure.drawnAs === state()) continue;
      figure.drawnAs = state();
      await drawFigure(figure, root.dataset.theme === "dark", refresh).catch(console.error);
    }
  });
}

const parameter = (figure, menu) => figure.dataset.name + (menu === "view" ? "" : `.${menu}`);
const anchorOf = (hash) => new URLSearchParams(`a=${hash.slice(1).split("?")[0].replaceAll("+", "%2B")}`).get("a");
const tabOf = (section) => [...document.querySelectorAll("nav a")].find((tab) => anchorOf(tab.hash) === section.id);

// The figure that was changed last comes first, and the link opens there.
function writeLink(changed) {
  const parameters = new URLSearchParams();
  for (const figure of new Set([changed, ...current.querySelectorAll("figure")])) {
    for (const [menu, choice] of Object.entries(choices(figure))) {
      if (choice) parameters.set(parameter(figure, menu), choice);
    }
  }
  const hash = `#${current.id}?${parameters}`;
  tabOf(current)?.setAttribute("href", hash);
  if (!embedded) history.replaceState(null, "", hash);
}

function followLink() {
  const anchor = anchorOf(location.hash);
  const parameters = new URLSearchParams(location.hash.split("?")[1]);
  const named = sections.find((section) => section.id === anchor);
  const lost = anchor && !named ? [anchor] : [];
  current = named ?? sections[0];
  for (const section of sections) {
    section.hidden = section !== current;
    if (section.hidden) tabOf(section)?.removeAttribute("aria-current");
    else tabOf(section)?.setAttribute("aria-current", "page");
  }
  const figures = named ? [...named.querySelectorAll("figure")] : [];
  for (const figure of figures) {
    for (const menu of Object.keys(choices(figure))) choices(figure)[menu] = parameters.get(parameter(figure, menu)) ?? "";
    const { view } = choices(figure);
    if (view && ![...figure.querySelector("select").options].some((option) => option.value === view)) lost.push(view);
  }
  if (named) tabOf(named)?.setAttribute("href", location.hash);
  const notice = document.querySelector(".lost");
  notice.hidden = !lost.length;
  notice.textContent = `The link names ${lost.join(" and ")}, which this report does not have.`;
  refresh();
  const [first] = parameters.keys();
  const target = !lost.length && figures.find((figure) => figure.dataset.name === first);
  if (target) schedule(() => target.scrollIntoView());
  else if (!embedded) scrollTo(0, 0);
}

// Browsers refuse storage in some private windows and frames. The theme then lasts until a reload.
function storedTheme(choice) {
  try {
    if (choice) localStorage.setItem(THEME_KEY, choice);
    return localStorage.getItem(THEME_KEY);
  } catch {
    return choice;
  }
}

function setTheme(choice) {
  const dark = (storedTheme(choice) ?? (darkSystem.matches ? "dark" : "light")) === "dark";
  root.dataset.theme = dark ? "dark" : "light";
  themeButton.textContent = dark ? "Light" : "Dark";
  refresh();
}

for (const table of document.querySelectorAll("table")) makeSortable(table);
document.querySelectorAll("td:not(.n), .lead > *").forEach(wrapAtDots);
for (const figure of document.querySelectorAll("figure")) {
  for (const menu of figure.querySelectorAll("select")) {
    menu.addEventListener("change", () => {
      choices(figure).view = figure.querySelector("select").value;
      choices(figure)[menu.name] = menu.value;
      writeLink(figure);
      refresh();
    });
  }
}
themeButton.addEventListener("click", () => setTheme(root.dataset.theme === "dark" ? "light" : "dark"));
darkSystem.addEventListener("change", () => setTheme());
narrowScreen.addEventListener("change", refresh);
if (embedded && frameElement) new ResizeObserver(() => { frameElement.style.height = `${root.offsetHeight}px`; }).observe(root);
addEventListener("hashchange", followLink);
setTheme();
followLink();
