// The queue lies in this file. The browser keeps each verdict under its gate and its picture, so
// it outlasts a new queue, and two tabs never overwrite each other's.
const queue = JSON.parse($("queue").textContent);
const COLUMNS = ["image", "label", "picture", "gate", "batch", "asked", "chance", "judged"];
const PREFIX = `shaken/${queue.gate}/`;
const items = new Map(queue.images.map((item) => [idOf(item), item]));
const rows = new Map(); // all verdicts of this gate, also those of other queues
let isKept = true, remark = "";

function restore(key) {
  const row = JSON.parse(localStorage.getItem(key));
  if (row) rows.set(key.slice(PREFIX.length), row);
  else rows.delete(key.slice(PREFIX.length));
}

function keep(id, row) {
  const write = () => localStorage.setItem(PREFIX + id, JSON.stringify(row));
  rows.set(id, row);
  try {
    write();
  } catch {
    try {
      forgetExported();
      write();
    } catch {
      isKept = false;
    }
  }
}

// Makes room. Only verdicts of other queues go, and only those that a file holds.
function forgetExported() {
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith("shaken/"))) {
    const isHere = key.startsWith(PREFIX) && items.has(key.slice(PREFIX.length));
    const row = JSON.parse(localStorage.getItem(key));
    if (!isHere && row.exported === row.label) localStorage.removeItem(key);
  }
}

// A verdict that was taken back has the label null.
const unexported = () => [...rows].filter(([, row]) => row.label !== (row.exported ?? null));
// Those of this gate's other queues, whose pages may be gone by now.
const leftBehind = () => unexported().filter(([id, row]) => !items.has(id) && row.label !== null);

const source = {
  classes: queue.classes,
  examples: new Map(Object.entries(queue.examples)),
  items: () => queue.images,
  itemOf: (id) => items.get(id),

  verdictOf(item) {
    const row = rows.get(idOf(item));
    const needsItsOwnLook = item.asked === "random" && row?.judged === IN_A_GRID;
    return !row || row.label === null || needsItsOwnLook ? null : { label: row.label, judged: row.judged };
  },

  async record(changes) {
    remark = "";
    for (const { item, verdict } of changes) {
      const { asked = "", chance = 1 } = item, exported = rows.get(idOf(item))?.exported;
      keep(idOf(item), { label: null, ...verdict, batch: queue.batch, asked, chance, exported });
    }
  },

  async reviewed(label) {
    const counts = new Map(), labelOf = (item) => source.verdictOf(item)?.label;
    for (const given of queue.images.map(labelOf)) {
      if (given !== undefined) counts.set(given, (counts.get(given) ?? 0) + 1);
    }
    return { counts: [...counts], images: queue.images.filter((item) => labelOf(item) === label) };
  },

  state(open) {
    const done = queue.images.length - open, count = unexported().filter(([id]) => items.has(id)).length;
    const skipped = queue.images.filter((item) => source.verdictOf(item)?.label === SKIPPED).length;
    const changes = count === 1 ? "1 verdict is" : `${counted(count)} verdicts are`;
    const risk = isKept ? "" : ", and this browser won't keep them";
    const rest = queue.left_out ? `${counted(queue.left_out)} more images wait in other files, which --report writes.` : "";
    $("export").disabled = !done && !count;
    $("export-earlier").hidden = !leftBehind().length;
    $("export-earlier").textContent = `Export ${counted(leftBehind().length)} of other queues`;
    return {
      done,
      left: open,
      progress: `${counted(done)} of ${counted(queue.images.length)} reviewed`,
      notice: [remark, count ? `${changes} not yet exported${risk}.` : "", rest].filter(Boolean).join(" "),
      atTheEnd: skipped
        ? `All images are seen, and ${counted(skipped)} were skipped. You find those under Reviewed.`
        : "All images are reviewed.",
    };
  },
};

// As in every table of shaken's, text that a spreadsheet would run gets an apostrophe.
const BEFORE_FORMULA = /^(?='*[=+\-@\t\r])|(?<=[;\t\r\n])(?=['" ]*[=+\-@])/g;
const GUARD = /^'(?='*[=+\-@\t\r])|(?<=[;\t\r\n])'(?=['" ]*[=+\-@])/g;

function download(chosen, title) {
  const cell = (value) => `"${String(value).replace(BEFORE_FORMULA, "'").replaceAll('"', '""')}"`;
  const lines = chosen.filter(([, row]) => row.label !== null).map(([id, row]) => {
    const [, picture, image] = id.match(/^([^/]*)\/(.*)$/s);
    const { asked = "", chance = 1 } = items.get(id) ?? row, batch = items.has(id) ? queue.batch : row.batch;
    const cells = { ...row, image, picture, gate: queue.gate, batch, asked, chance };
    return COLUMNS.map((name) => cell(cells[name])).join(",") + "\n";
  });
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
    const own = item && source.verdictOf(item)?.label;
    if (!item || label === undefined || own) {
      elsewhere += !item || label === undefined;
      differing += Boolean(own) && own !== label;
      continue;
    }
    await source.record([{ item, verdict: { label, judged: row.judged.toLowerCase() } }]);
    added += 1;
  }
  remark = given.length
    ? `Imported ${counted(added)} of ${counted(given.length)} verdicts.`
    : `${file.name} holds no verdicts that a review page exported.`;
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
  const inView = view === "grid" ? sheet : [shown];
  if (inView.some((item) => item && key === PREFIX + idOf(item))) changedAt = performance.now() + SECOND_CLICK;
  render();
});
addEventListener("beforeunload", (event) => {
  if (!isKept && unexported().length) event.preventDefault();
});
$("export").onclick = () => download([...rows].filter(([id]) => items.has(id)), queue.title);
$("export-earlier").onclick = () => download(leftBehind(), `${leftBehind()[0][1].batch} and others`);
$("import").onclick = () => $("file").click();
$("file").onchange = ({ target }) => upload(target.files[0]).then(() => (target.value = ""));
