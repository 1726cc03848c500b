// Tables that sort by any column, and the searchable table of rows under a figure.

const FIRST_ROWS = 8;
const byName = new Intl.Collator("en", { numeric: true }).compare;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // strings become text, never markup
  return made;
}

// Numbers by size, and after them all other text, in which "layer 2" comes before "layer 10".
function compareCells(a, b, direction) {
  const size = (cell) => parseFloat(cell.replaceAll(",", "")) / (cell.endsWith("%") ? 100 : 1);
  const [x, y] = [size(a), size(b)];
  return isNaN(x) - isNaN(y) || direction * (x - y || byName(a, b));
}

// `sort` is called with a column and a direction: numbers start from the highest, and words from A.
function sortOnClick(table, sort) {
  const headers = [...table.tHead.rows[0].cells];
  for (const [column, header] of headers.entries()) {
    const onclick = () => {
      const before = header.getAttribute("aria-sort");
      const descending = before ? before === "ascending" : header.classList.contains("n");
      for (const other of headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      sort(column, descending ? -1 : 1);
    };
    header.replaceChildren(element("button", { type: "button", onclick }, header.textContent));
  }
}

function makeSortable(table) {
  const [body] = table.tBodies;
  sortOnClick(table, (column, direction) => {
    const text = (row) => row.cells[column].textContent;
    body.append(...[...body.rows].sort((a, b) => compareCells(text(a), text(b), direction)));
  });
}

// A tensor's name may wrap after a dot, and so need not wrap inside a word.
function wrapAtDots(node) {
  const parts = node.textContent.split(/(?<=\w\.)(?=[a-z])/i);
  if (parts.length > 1 && !node.childElementCount) node.replaceChildren(...parts.flatMap((part) => [element("wbr", {}), part]).slice(1));
}

// A search that ends in a digit means that whole number: "head 1" does not find head 12.
function searchPattern(words) {
  return new RegExp(words.replace(/[^\w\s]/g, "\\$&") + (/\d$/.test(words) && /^\D/.test(words) ? "(?!\\d)" : ""), "i");
}

function rowsTable({ header, rows, words, note }) {
  const style = (column, text) => (column < words ? "" : text.length > 24 ? "n prose" : "n");
  const cell = (text, column) => {
    const made = element("td", { className: style(column, text) }, text);
    made.dataset.label = header[column];
    return made;
  };
  const headers = header.map((title, column) => element("th", { className: style(column, title) }, title));
  const body = element("tbody", {});
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headers)), body);
  const search = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search the rows" });
  const [count, more] = [element("span", { className: "caption" }), element("button", { type: "button" }, "Show all")];
  const sorted = [...rows];
  let limit = FIRST_ROWS;

  function fill() {
    const patterns = search.value.split(",").map((part) => searchPattern(part.trim()));
    const found = sorted.filter((row) => patterns.every((pattern) => row.some((text) => pattern.test(text))));
    body.replaceChildren(...found.slice(0, limit).map((row) => element("tr", {}, ...row.map(cell))));
    count.textContent = `${body.rows.length} of ${found.length}. ${note}`;
    more.hidden = found.length <= limit;
  }

  search.oninput = fill;
  more.onclick = () => { limit = Infinity; fill(); };
  sortOnClick(table, (column, direction) => {
    sorted.sort((a, b) => compareCells(a[column], b[column], direction));
    fill();
  });
  fill();
  return [element("div", { className: "choice" }, search, count, more), element("div", { className: "scroll" }, table)];
}
