// From a panel's data to plotly's traces and layout, in the page's current colours.
"use strict";

const DEPTH_COLOURS = ["#3b7ddd", "#25b39b", "#e8a713"];

// plotly reads a subset of HTML in every label, so names from a checkpoint pass through here.
const label = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const faded = (hex, alpha) => `rgba(${channels(hex)},${alpha})`;

function palette() {
  const style = getComputedStyle(document.documentElement);
  const names = ["paper", "card", "ink", "faint", "rule", "low", "high", "level", "series"];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
  return { ...colours, series: colours.series.split(/\s+/) };
}

function depthColour(share) {
  const at = Math.min(Math.floor(share * 2), 1);
  const [from, to] = [channels(DEPTH_COLOURS[at]), channels(DEPTH_COLOURS[at + 1])];
  return `rgb(${from.map((value, i) => Math.round(value + (to[i] - value) * (share * 2 - at)))})`;
}

function axis(title, colours, more = {}) {
  return {
    title: { text: label(title ?? ""), standoff: 6 },
    gridcolor: colours.rule, linecolor: colours.rule, zeroline: false, automargin: true, ...more,
  };
}

function frame(panel, colours, more) {
  const zones = panel.zones ?? [];
  return {
    height: 290, margin: { l: 10, r: 10, t: zones.length ? 24 : 10, b: 10 }, showlegend: false,
    paper_bgcolor: colours.paper, plot_bgcolor: colours.paper, hovermode: "closest",
    font: { color: colours.faint, family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { bgcolor: colours.card, bordercolor: colours.faint, font: { color: colours.ink } },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: colours.faint, activecolor: colours.ink },
    shapes: zones.slice(1).map((zone) => ({
      type: "line", x0: zone.from, x1: zone.from, yref: "paper", y0: 0, y1: 1,
      line: { color: colours.faint, width: 1 },
    })),
    annotations: zones.map((zone) => ({
      text: zone.name, x: (zone.from + zone.to) / 2, yref: "paper", y: 1, yanchor: "bottom", showarrow: false,
    })),
    ...more,
  };
}

// Layers and heads are whole numbers, which plotly would divide further where there are few.
const whole = (count) => (count <= 8 ? { tick0: 0, dtick: 1 } : {});

// A band that is open above ends at `top`. The dashes are wide, to show behind a curve that lies on them.
function band(series, colour, top) {
  const known = series.x.map((_, i) => i).filter((i) => series.chance[i] !== null);
  const at = known.length === 1 ? [known[0], known[0]] : known;
  const x = at.map((i, place) => series.x[i] + (known.length === 1 ? place * 0.6 - 0.3 : 0));
  const edge = (ends) => at.map((i) => Math.min(ends[i] ?? top, top));
  const quiet = { mode: "lines", hoverinfo: "skip" };
  return [
    { ...quiet, x: [...x, ...[...x].reverse()], y: [...edge(series.high), ...edge(series.low).reverse()],
      fill: "toself", fillcolor: faded(colour, 0.14), line: { width: 0 } },
    { ...quiet, x, y: at.map((i) => series.chance[i]), line: { color: faded(colour, 0.6), width: 4, dash: "7px,6px" } },
  ];
}

function lines(panel, colours, colourOf) {
  // Roles of one shape share a chance level, which is then drawn once, in grey.
  const levels = new Map();
  for (const series of panel.series.filter((series) => series.chance)) {
    const key = JSON.stringify([series.x, series.chance]);
    levels.set(key, [...(levels.get(key) ?? []), series]);
  }
  const reached = panel.series.flatMap((series) => [...series.y, ...(series.chance ?? [])]);
  const [least, most] = [Math.min, Math.max].map((pick) => reached.reduce((a, b) => pick(a, b ?? a)));
  const open = panel.series.some((series) => series.high?.some((end, i) => end === null && series.low[i] !== null));
  const top = open ? most + (most - least || Math.abs(most)) / 2 : Infinity;
  const bands = [...levels.values()].flatMap((alike) =>
    band(alike[0], alike.length > 1 ? colours.faint : colourOf(alike[0].name), top));
  const shown = panel.percent ? "%{y:+.1%}" : "%{y}";
  const again = (i) => panel.series.slice(0, i).some((earlier) => earlier.name === panel.series[i].name);
  const curves = panel.series.map((series, i) => ({
    x: series.x, y: series.y, text: series.text.map(label), customdata: series.chance,
    mode: "lines+markers", marker: { size: panel.gaps ? 3 : 5 },
    line: { color: colourOf(series.name), width: 1.6, dash: again(i) ? "dot" : "solid" },
    hovertemplate: `%{text}<br>${shown}${series.chance ? ", chance %{customdata}" : ""}<extra></extra>`,
  }));
  const last = Math.max(...panel.series.flatMap((series) => series.x.slice(-1)));
  const zero = panel.gaps ? { zeroline: true, zerolinecolor: colours.faint, rangemode: "tozero" } : {};
  return [[...bands, ...curves], frame(panel, colours, {
    height: 320,
    xaxis: axis(panel.xTitle, colours, { showgrid: false, ...(panel.gaps ? {} : whole(last)) }),
    yaxis: axis(panel.yTitle, colours, { ...zero, ...(panel.percent ? { tickformat: "~%" } : {}) }),
  })];
}

function spectra(panel, colours) {
  const deepest = Math.max(1, ...panel.curves.map((curve) => curve.depth ?? 0));
  const curves = panel.curves.map((curve) => ({
    x: panel.laws[curve.law].x, y: curve.y, text: curve.y.map(() => label(curve.text)), mode: "lines",
    line: { color: depthColour((curve.depth ?? 0) / deepest), width: 1.2 },
    hovertemplate: "%{text}<br>value %{x} is %{y} times the median<extra></extra>",
  }));
  const laws = panel.laws.map((law) => ({
    x: law.x, y: law.y, mode: "lines", line: { color: colours.ink, width: 2, dash: "dash" },
    hovertemplate: `a random ${law.text} matrix: %{y}<extra></extra>`,
  }));
  const values = [...panel.curves, ...panel.laws].flatMap((curve) => curve.y.filter((y) => y));
  const range = [Math.max(Math.min(...values), 0.1) / 1.2, Math.max(...values) * 1.2].map(Math.log10);
  const ticks = range[1] > 2 ? [0.1, 1, 10, 100, 1e3, 1e4, 1e5, 1e6] : [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50];
  return [[...curves, ...laws], frame(panel, colours, {
    xaxis: axis("singular value, by rank", colours, { type: "log", dtick: 1 }),
    yaxis: axis("σ / median σ", colours, { type: "log", range, tickvals: ticks }),
  })];
}

function heat(panel, colours) {
  const [zmin, zmax] = panel.range;
  const scale = zmin < 0 ? [colours.low, colours.level, colours.high] : [colours.level, colours.high];
  const [count, width] = [panel.z.length, panel.z[0].length];
  const rows = panel.rows ?? panel.z.map((_, y) => `${panel.yTitle} ${y}`);
  const shown = `${panel.zTitle} ${panel.percent ? "%{z:.2%}" : "%{z}"}`;
  const gap = Math.max(count, width) > 40 ? 0 : 1;
  const trace = {
    type: "heatmap", z: panel.z, zmin, zmax, customdata: panel.values, hoverongaps: false, xgap: gap, ygap: gap,
    text: rows.map((row) => Array(width).fill(label(row))),
    colorscale: scale.map((colour, i) => [i / (scale.length - 1), colour]),
    colorbar: { thickness: 10, outlinewidth: 0, title: { text: panel.zTitle, side: "right" }, tickformat: panel.percent ? "~%" : "" },
    hovertemplate: `layer %{x}, %{text}<br>${panel.values ? "value %{customdata}, " : ""}${shown}<extra></extra>`,
  };
  const named = panel.rows ? { tickvals: rows.map((_, y) => y), ticktext: rows.map(label) } : whole(count);
  const square = panel.square ? { scaleanchor: "x", constrain: "domain" } : {};
  return [[trace], frame(panel, colours, {
    height: panel.square ? 340 : Math.min(Math.max(90 + count * (panel.rows ? 24 : 14), 200), panel.rows ? 1100 : 520),
    xaxis: axis(panel.xTitle, colours, { showgrid: false, constrain: "domain", ...whole(width) }),
    yaxis: axis(panel.yTitle, colours, { showgrid: false, autorange: "reversed", ...named, ...square }),
  })];
}

function bars(panel, colours) {
  const places = panel.bars.map((_, y) => y);
  const short = (name) => (name.length > 44 ? `${name.slice(0, 21)}…${name.slice(-22)}` : name);
  const trace = {
    type: "bar", orientation: "h", y: places, x: panel.bars.map((bar) => bar.gap),
    hovertext: panel.bars.map((bar) => `${label(bar.name)}<br>${bar.text}`),
    marker: { color: panel.bars.map((bar) => (!bar.beyond ? colours.faint : bar.gap > 0 ? colours.high : colours.low)) },
    hovertemplate: `%{hovertext}<br>gap %{x:${panel.percent ? "+.1%" : "+.3f"}}<extra></extra>`,
  };
  const zero = { zeroline: true, zerolinecolor: colours.ink, tickformat: panel.percent ? "~%" : "", nticks: 5 };
  return [[trace], frame(panel, colours, {
    height: 64 + 22 * places.length,
    xaxis: axis("gap to chance", colours, zero),
    yaxis: axis("", colours, {
      showgrid: false, autorange: "reversed", tickvals: places, ticklabelstandoff: 6,
      ticktext: panel.bars.map((bar) => label(short(bar.name))),
    }),
  })];
}

const DRAW = { lines, spectra, heat, bars };
