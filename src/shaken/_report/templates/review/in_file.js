// The queue lies in this file. The browser keeps each label under its gate and its picture, so
// it outlasts a new queue, and two tabs never overwrite each other's.
const queue = JSON.parse($("queue").textContent);
const COLUMNS = ["image", "label", "picture", "gate", "batch", "asked", "chance", "judged"];
const PREFIX = `shaken/${queue.gate}/`;
const items = new Map(queue.images.map((item) => [idOf(item), item]));
// A page of suspects has the whole data set's labels, and exports them with its corrections.
const current = new Map(Object.entries(queue.labels ?? {}));
for (const item of queue.images) Object.assign(item, { current: current.get(item.image), isSuspect: current.size > 0 });
const rows = new Map(); // all labels of this gate, also those of other queues
let isKept = true, remark = "";

function restore(key) {
  const row = JSON.parse(localStorage.getItem(key));
  if (row) rows.set(key.slice(PREFIX.length), row);
  else rows.delete(key.slice(PREFIX.length));
}

function keep(id, row) {
  const store = () => localStorage.setItem(PREFIX + id, JSON.stringify(row));
  rows.set(id, row);
  try {
    store();
  } catch {
    try {
      forgetExported();
      store();
    } catch {
      isKept = false;
    }
  }
}

// Makes room. Only labels of other queues go, and only those that a file holds.
function forgetExported() {
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith("shaken/"))) {
    const isHere = key.startsWith(PREFIX) && items.has(key.slice(PREFIX.length));
    const row = JSON.parse(localStorage.getItem(key));
    if (!isHere && row.exported === row.label) localStorage.removeItem(key);
  }
}

// A label that was taken back has the label null.
const unexported = () => [...rows].filter(([, row]) => row.label !== (row.exported ?? null));
// Those of this gate's other queues, whose pages may be gone by now.
const leftBehind = () => unexported().filter(([id, row]) => !items.has(id) && row.label !== null);

function reviewOf(item) {
  const row = rows.get(idOf(item));
  const needsItsOwnLook = item.asked === "random" && row?.judged === IN_A_GRID;
  return !row || row.label === null || needsItsOwnLook ? null : row;
}

function write({ item, label, judged, replaces }) {
  if (isKept) restore(PREFIX + idOf(item)); // another tab's news may still be on its way
  if ((reviewOf(item)?.label ?? null) !== replaces) return null;
  const { asked = "", chance = 1 } = item, before = rows.get(idOf(item)) ?? { label: null, judged };
  keep(idOf(item), { label, judged, batch: queue.batch, asked, chance, exported: before.exported });
  return { label: before.label, judged: before.judged };
}

const source = {
  gate: queue.gate,
  classes: queue.classes,
  examples: new Map(Object.entries(queue.examples)),
  open: () => queue.images.filter((item) => !reviewOf(item)),
  whole: (item) => items.get(idOf(item)),
  refresh() {},
  reopen() {},

  async record(changes) {
    remark = "";
    return changes.map(write);
  },

  async labelled(label) {
    const counts = new Map(), labelOf = (item) => reviewOf(item)?.label;
    for (const given of queue.images.map(labelOf)) {
      if (given !== undefined) counts.set(given, (counts.get(given) ?? 0) + 1);
    }
    return { counts: [...counts], images: queue.images.filter((item) => labelOf(item) === label) };
  },

  status() {
    const reviews = queue.images.map(reviewOf).filter(Boolean), done = reviews.length;
    const count = unexported().filter(([id]) => items.has(id)).length;
    const skipped = reviews.filter((row) => row.label === SKIPPED).length;
    const changes = count === 1 ? "1 label is" : `${counted(count)} labels are`;
    const risk = isKept ? "" : ", and this browser won't keep them";
    const rest = queue.left_out ? `${counted(queue.left_out)} more images wait in other files, which --report writes.` : "";
    $("export").disabled = !done && !count;
    $("export-earlier").hidden = !leftBehind().length;
    $("export-earlier").textContent = `Export ${counted(leftBehind().length)} of other queues`;
    return {
      done,
      left: queue.images.length - done,
      progress: `${counted(done)} of ${counted(queue.images.length)} reviewed`,
      notice: [remark, count ? `${changes} not yet exported${risk}.` : "", rest].filter(Boolean).join(" "),
      whenEmpty: skipped
        ? `All images are seen, and ${counted(skipped)} were skipped. You find those under Reviewed.`
        : "All images are reviewed.",
    };
  },
};

// As in every table of shaken's, text that a spreadsheet would run gets an apostrophe.
const BEFORE_FORMULA = /^(?='*[=+\-@\t\r])|(?<=[;\t\r\n])(?=['" ]*[=+\-@])/g;
const GUARD = /^'(?='*[=+\-@\t\r])|(?<=[;\t\r\n])'(?=['" ]*[=+\-@])/g;

function download(chosen, title, unreviewed = new Map()) {
  const cell = (value = "") => `"${String(value).replace(BEFORE_FORMULA, "'").replaceAll('"', '""')}"`;
  const reviews = chosen.filter(([, row]) => row.label !== null).map(([id, row]) => {
    const [, picture, image] = id.match(/^([^/]*)\/(.*)$/s);
    const { asked = "", chance = 1 } = items.get(id) ?? row, batch = items.has(id) ? queue.batch : row.batch;
    return { ...row, image, picture, gate: queue.gate, batch, asked, chance };
  });
  const standing = reviews.filter((row) => row.label || !unreviewed.has(row.image)); // a skip changes nothing
  const seen = new Set(standing.map((row) => row.image));
  const others = [...unreviewed].filter(([image]) => !seen.has(image)).map(([image, label]) => ({ image, label }));
  const lines = [...standing, ...others].map((cells) => COLUMNS.map((name) => cell(cells[name])).join(",") + "\n");
  const file = new Blob(["\ufeff", COLUMNS.join(",") + "\n", ...lines], { type: "text/csv" });
  const name = `REVIEWED-${title.replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  element("a", { href: URL.createObjectURL(file), download: name }).click();
  for (const [id, row] of chosen) keep(id, { ...row, exported: row.label });
  render();
}

function parsed(text) {
  const start = text.search(/^.*\bpicture\b.*\bjudged\b/im), table = [[]];
  if (start < 0) return [];
  const separator = text.slice(start).match(/[,;\t|]/)[0];
  const cells = new RegExp(` *(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))([${separator}]|\\r\\n?|\\n|$)`, "gy");
  for (const [, quoted, plain, end] of text.slice(start).matchAll(cells)) {
    table.at(-1).push((quoted?.replaceAll('""', '"') ?? plain).trim().replace(GUARD, ""));
    if (end !== separator) table.push([]);
  }
  const header = table.shift().map((name) => name.toLowerCase());
  return table.map((cells) => Object.fromEntries(header.map((name, at) => [name, cells[at] ?? ""])));
}

async function upload(file) {
  const given = parsed(await file.text()).filter((row) => row.picture && row.label);
  const byPicture = new Map(queue.images.map((item) => [item.picture, item]));
  const labels = new Map([NONE, ...queue.classes].flatMap((name) => [[name.toLowerCase(), name], [name, name]]));
  let added = 0, differing = 0, elsewhere = 0;
  for (const row of given) {
    const item = items.get(idOf(row)) ?? byPicture.get(row.picture);
    const label = labels.get(row.label) ?? labels.get(row.label.toLowerCase());
    const own = item && reviewOf(item)?.label;
    if (!item || label === undefined || own) {
      elsewhere += !item || label === undefined;
      differing += Boolean(own) && own !== label;
      continue;
    }
    write({ item, label, judged: row.judged.toLowerCase(), replaces: own ?? null });
    added += 1;
  }
  remark = given.length
    ? `Imported ${counted(added)} of ${counted(given.length)} labels.`
    : `${file.name} holds no labels that a review page exported.`;
  if (elsewhere) remark += ` ${counted(elsewhere)} are of other queues, so keep that file.`;
  if (differing) remark += ` ${counted(differing)} differ from yours, which stay.`;
  render();
}

try {
  Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).forEach(restore);
} catch {
  isKept = false;
}
addEventListener("storage", ({ key }) => {
  if (!key?.startsWith(PREFIX)) return;
  restore(key);
  render();
});
addEventListener("beforeunload", (event) => {
  if (!isKept && unexported().length) event.preventDefault();
});
$("export").onclick = () => download([...rows].filter(([id]) => items.has(id)), queue.title, current);
$("export-earlier").onclick = () => download(leftBehind(), `${leftBehind()[0][1].batch} and others`);
$("import").onclick = () => $("file").click();
$("file").onchange = ({ target }) => upload(target.files[0]).then(() => (target.value = ""));
