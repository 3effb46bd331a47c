"use strict";
// Names come from files that strangers built: they reach the page only through textContent.

const ROWS_A_PAGE = 50, LINE = 18, TREEMAP_HEIGHT = 460, SMALLEST_BOX = 3;
const byId = (id) => document.getElementById(id);

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function scaled(value, step, units) {
  let power = 0;
  for (; value >= step && power < units.length - 1; power++) value /= step;
  return `${power ? value.toFixed(1) : value} ${units[power]}`;
}

async function load() {
  const { textContent, dataset } = byId("data");
  if (dataset.encoding === "json") return JSON.parse(textContent);
  const text = atob(textContent), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Squarified layout: fill a strip along the shorter side while that improves the worst aspect.
function* squarify(parts, total, [x, y, width, height]) {
  const scale = (width * height) / total;
  for (let first = 0; first < parts.length && Math.min(width, height) >= 1; ) {
    const side = Math.min(width, height);
    let end = first, area = 0, worst = Infinity;
    for (; end < parts.length; end++) {
      const grown = area + parts[end].value * scale, depth = (grown / side) ** 2;
      const aspect = Math.max((parts[first].value * scale) / depth, depth / (parts[end].value * scale));
      if (aspect > worst) break;
      [area, worst] = [grown, aspect];
    }
    const depth = area / side, upright = width >= height;
    for (let along = 0; first < end; first++) {
      const length = (parts[first].value * scale) / depth;
      yield [parts[first], upright ? [x, y + along, depth, length] : [x + along, y, length, depth]];
      along += length;
    }
    if (upright) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
}

function showPicture(data, format) {
  const picture = byId("picture"), hint = "Click a box to zoom in, and the path above to zoom out.";
  const nameOf = (node) => data.strings[node[0]];
  let path = [data.tree], measure = 0;

  const partsOf = (node) => (node[1 + data.measures.length] ?? [])
    .map((child) => ({ node: child, value: child[1 + measure] }))
    .filter((part) => part.value > 0)
    .sort((a, b) => b.value - a.value);

  function colour(name, depth) {
    const hash = [...name.slice(0, 80)].reduce((sum, char) => (sum * 31 + char.charCodeAt(0)) % 9973, 7);
    if (data.layout === "flame") return `hsl(${8 + (hash % 44)} 90% 70%)`;
    return `hsl(${(hash * 47) % 360} ${name.startsWith("[") ? 0 : 52}% ${70 + 6 * depth}%)`;
  }

  function box(trail, [x, y, width, height], background) {
    const node = trail.at(-1), value = node[1 + measure];
    const tail = nameOf(node).replace(/^void |^[^ <(]*\/|\(anonymous namespace\)::|\w+::/g, "");
    const label = `${7 * nameOf(node).length > width ? tail : nameOf(node)}  ${format(value, data.measures[measure][1])}`;
    const share = ((100 * value) / (data.tree[1 + measure] || 1)).toFixed(1);
    const figures = data.measures.map(([title, unit], at) => `${format(node[1 + at], unit)} ${title}`);
    const { style } = element(picture, "div", {
      textContent: width > 30 && height >= LINE - 2 ? label : "",
      onclick: () => draw(trail),
      onmouseenter: () => (byId("detail").textContent = `${share}% · ${figures.join(", ")} · ${nameOf(node)}`),
    });
    Object.assign(style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px`, background });
  }

  function treemap(trail, area, depth, family) {
    const node = trail.at(-1);
    for (const [part, [x, y, width, height]] of squarify(partsOf(node), node[1 + measure], area)) {
      if (width * height < SMALLEST_BOX ** 2) break;
      const inner = [...trail, part.node], name = nameOf(part.node);
      const hue = depth < 2 || name.startsWith("[") ? name : family;
      box(inner, [x, y, width, height], colour(hue, depth));
      if (depth < 2 && width > 40 && height > 2 * LINE)
        treemap(inner, [x + 2, y + LINE, width - 4, height - LINE - 2], depth + 1, hue);
    }
  }

  // Returns the depth that was drawn.
  function flame(trail, x, width, depth) {
    const node = trail.at(-1);
    let deepest = depth + 1;
    box(trail, [x, depth * LINE, width, LINE], colour(nameOf(node), depth));
    for (const part of partsOf(node)) {
      const partWidth = (width * part.value) / node[1 + measure];
      if (partWidth < 1) break;
      deepest = Math.max(deepest, flame([...trail, part.node], x, partWidth, depth + 1));
      x += partWidth;
    }
    return deepest;
  }

  function draw(trail = path) {
    path = trail;
    picture.replaceChildren();
    byId("path").replaceChildren();
    byId("measures").replaceChildren();
    byId("detail").textContent = hint;
    path.forEach((node, at) => {
      if (at) byId("path").append("›");
      const onclick = () => draw(path.slice(0, at + 1));
      element(byId("path"), "button", { textContent: nameOf(node).slice(0, 60), onclick });
    });
    data.measures.forEach(([textContent], at) => {
      const onclick = () => { measure = at; draw(); };
      element(byId("measures"), "button", { textContent, onclick, ariaPressed: `${at === measure}` });
    });
    const area = [0, 0, picture.clientWidth, TREEMAP_HEIGHT];
    if (data.layout === "flame") area[3] = LINE * flame(path, 0, area[2], 0);
    else if (partsOf(path.at(-1)).length) treemap(path, area, 0);
    else box(path, area, colour(nameOf(path.at(-1)), 0));
    picture.style.height = `${area[3]}px`;
  }

  addEventListener("resize", () => draw());
  draw();
}

function showTable({ title, columns, rows, sortBy }, strings, format) {
  const section = element(document.body, "section"), isText = (at) => ["text", "name"].includes(columns[at][1]);
  element(section, "h2", { textContent: title });
  const search = element(section, "input", { type: "search", placeholder: `Search ${title.toLowerCase()}` });
  const count = element(section, "span", { className: "count" });
  const table = element(section, "table"), head = element(element(table, "thead"), "tr");
  const body = element(table, "tbody"), more = element(section, "button", { textContent: "Show more" });
  const textColumns = [...columns.keys()].filter(isText);
  let descending = true, matching = rows, lowerCase;

  function showMore() {
    for (const row of matching.slice(body.rows.length, body.rows.length + ROWS_A_PAGE)) {
      const line = element(body, "tr");
      columns.forEach(([, unit], at) => {
        const cell = element(line, "td", { className: isText(at) ? unit : "", textContent: format(row[at], unit) });
        if (unit === "name") cell.tabIndex = 0; // focus unfolds a long name
      });
    }
    more.hidden = body.rows.length === matching.length;
  }

  function filter() {
    matching = rows;
    for (const word of search.value.toLowerCase().split(/\s+/).filter(Boolean)) {
      lowerCase ??= strings.map((text) => text.toLowerCase());
      const hits = lowerCase.map((text) => text.includes(word));
      matching = matching.filter((row) => textColumns.some((at) => hits[row[at]]));
    }
    count.textContent = `${format(matching.length)} of ${format(rows.length)}`;
    body.replaceChildren();
    showMore();
  }

  function sort() {
    const sign = descending ? -1 : 1;
    let key = (row) => row[sortBy] ?? -1;
    if (isText(sortBy)) {
      const collator = new Intl.Collator("en", { numeric: true });
      const used = [...new Set(rows.map(key))].sort((a, b) => collator.compare(strings[a], strings[b]));
      const ranks = new Map(used.map((text, rank) => [text, rank]));
      key = (row) => ranks.get(row[sortBy]);
    }
    rows.sort((a, b) => sign * (key(a) - key(b)));
    [...head.cells].forEach((cell, at) => (cell.ariaSort = at !== sortBy ? null : descending ? "descending" : "ascending"));
    filter();
  }

  columns.forEach(([textContent, unit], at) => {
    const onclick = () => { descending = at === sortBy ? !descending : !isText(at); sortBy = at; sort(); };
    element(head, "th", { textContent, className: isText(at) ? unit : "", onclick });
  });
  search.oninput = filter;
  more.onclick = showMore;
  sort();
}

load().then((data) => {
  function format(value, unit) {
    if (value === null) return "–";
    if (unit === "bytes") return scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
    if (unit === "nanoseconds") return scaled(value, 1000, ["ns", "µs", "ms", "s"]);
    return unit === "text" || unit === "name" ? data.strings[value] : value.toLocaleString("en");
  }
  showPicture(data, format);
  for (const table of data.tables) showTable(table, data.strings, format);
  document.body.dataset.readyAfter = Math.round(performance.now());
});
