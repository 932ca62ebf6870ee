// The views: one picture with its classes, a sheet to confirm, and the labels that were given.
const $ = (id) => document.getElementById(id);
const NONE = "none", SKIPPED = "", ALONE = "alone", IN_A_GRID = "grid";
const MOST_KEYS = 9, ON_A_SHEET = 24, ON_A_SMALL_SHEET = 12, LISTED_AT_ONCE = 120;
const idOf = (item) => `${item.picture}/${item.image}`;
const addressOf = (item) => item.url ?? (item.jpeg && `data:image/jpeg;base64,${item.jpeg}`);
const counted = (count) => count.toLocaleString("en");
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[_\s]+/g, " ").toLowerCase();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const named = (label) => element("b", {}, element("bdi", {}, label || "Skipped"));
const examplesOf = (label) =>
  (source.examples.get(label) ?? []).map((src) => element("img", { src, alt: "", loading: "lazy" }));

function cell(item, onclick) {
  const picture = element("img", { src: addressOf(item) || "data:,", alt: item.image });
  return element("button", { type: "button", className: "cell", title: item.image, onclick }, picture);
}

// A double click, or a key that bounces, must not act on pictures that nobody has seen.
const SECOND_CLICK = 350, SECOND_KEY = 150, UNEXPECTED = 1000; // milliseconds
let changedAt = -Infinity; // when the pictures last changed; later, if that came as a surprise
const isHasty = (milliseconds) => performance.now() - changedAt < milliseconds;
const unhurried = (act, afterAKey = SECOND_KEY) => (event) => {
  const byPointer = event.detail > 0;
  event.currentTarget.blur(); // or Enter would press it again
  if (event.detail < 2 && !isHasty(byPointer ? SECOND_CLICK : afterAKey)) act();
};

function matching(names) {
  const query = $("search").value.trim(), wanted = fold(query), words = wanted.split(" ");
  const rank = (name) => (name === wanted ? 0 : name.startsWith(wanted) ? 1 : 2);
  return names
    .filter((name) => words.every((word) => fold(name).includes(word)))
    .sort((a, b) => (b === query) - (a === query) || rank(fold(a)) - rank(fold(b)) || inOrder(a, b));
}

// One by one. Checks are judged here, so nothing shows which class the model prefers.
let shown = null, isBrowsing = false, listedFor = null;

const noneClass = () => source.classes.find((name) => name.toLowerCase() === NONE);
// Where a class is called "7", that key must not pick the seventh choice.
const digitsAreKeys = () => !source.classes.some((name) => /^\d/.test(name));

// A few classes keep their places. Of many, the likeliest are listed by name.
function candidates() {
  if (shown.isSuspect) return shown.choices; // no check: its label, and the class that the model sees
  if (source.classes.length <= MOST_KEYS) return source.classes;
  const likeliest = shown.choices.filter((name) => source.classes.includes(name));
  return likeliest.length > 1 ? likeliest.sort(inOrder) : null;
}

function choiceButton(label, key) {
  const examples = element("span", { className: "examples" }, ...examplesOf(label));
  const mark = label === shown.current ? element("small", {}, "current label") : "";
  const parts = [key ? element("kbd", {}, key) : "", element("bdi", {}, label), mark, examples];
  const button = element("button", { type: "button", onclick: unhurried(() => judge(label)) }, ...parts);
  if (key) button.dataset.key = key;
  return button;
}

function listChoices() {
  const query = $("search").value.trim(), offered = candidates(), hasKeys = digitsAreKeys();
  const isLong = !query && (isBrowsing || !offered);
  const all = [...source.classes, ...(query && !noneClass() ? [NONE] : [])];
  const labels = query || isLong ? matching(all) : offered;
  const keyOf = (at) => (hasKeys && labels === offered ? String(at + 1) : "");
  $("choices").className = query ? "matches" : isLong ? "browsing" : "";
  $("choices").replaceChildren(...labels.map((label, at) => choiceButton(label, keyOf(at))));
  $("choices").scrollTop = 0;
  $("found").textContent = query || isLong ? `${counted(labels.length)} of ${counted(source.classes.length)} classes` : "";
  if (!all.length) $("found").textContent = "Add the first class under Classes.";
  $("browse").textContent = isBrowsing ? "Likeliest" : "All classes";
  $("browse").hidden = !offered || offered === source.classes;
  $("none").dataset.key = hasKeys ? "0" : "";
  $("none").firstChild.hidden = !hasKeys;
}

function showSingle(item) {
  const content = JSON.stringify([idOf(item), item.current, source.classes]);
  if (content === listedFor) return; // nothing moves under the reviewer's hand
  [shown, listedFor, isBrowsing] = [item, content, false];
  $("picture").alt = "The image to review";
  $("picture").src = addressOf(item) || "data:,";
  $("name").textContent = item.image;
  $("current").replaceChildren(...(item.current ? ["Current label: ", named(item.current)] : []));
  leaveSearch();
}

function judge(label) {
  if ($("picture").complete) decide([shown], label, ALONE);
}

$("browse").onclick = ({ currentTarget }) => {
  isBrowsing = !isBrowsing;
  currentTarget.blur();
  leaveSearch();
};
$("none").onclick = unhurried(() => judge(noneClass() ?? NONE));
$("skip").onclick = unhurried(() => judge(SKIPPED));
$("picture").onerror = () => ($("picture").alt = "This file could not be read.");
$("picture").onclick = () => {
  $("enlarged").querySelector("img").src = $("picture").src;
  enlarge($("enlarged"));
};
$("enlarged").onclick = () => $("enlarged").close();

// The grid. A sheet stays as it is until it is confirmed, whatever happens in other tabs.
let sheet = null; // its label, its items, and the ids that are picked
const cellsLeft = () => [...$("sheet").querySelectorAll(":enabled")];

function newSheet(open, label = open[0].choices[0]) {
  const size = Math.min(innerWidth, innerHeight) < 500 ? ON_A_SMALL_SHEET : ON_A_SHEET;
  setSheet({ label, items: open.filter((item) => item.choices[0] === label).slice(0, size), picked: [] });
}

function setSheet({ label, items, picked }) {
  sheet = { label, items, picked: new Set(picked) };
  const toggle = (item) => ({ detail }) => {
    if (detail > 1) return;
    if (!sheet.picked.delete(idOf(item))) sheet.picked.add(idOf(item));
    render();
  };
  $("sheet").replaceChildren(...items.map((item) => cell(item, toggle(item))));
  $("question").replaceChildren("Pick the pictures that are not ", named(label), ". You label those afterwards.");
  $("samples").replaceChildren(...examplesOf(label));
}

function showSheet(openIds) {
  sheet.items.forEach((item, at) => {
    $("sheet").children[at].disabled = !openIds.has(idOf(item));
    $("sheet").children[at].ariaPressed = String(sheet.picked.has(idOf(item)));
  });
  const confirmed = cellsLeft().filter((each) => each.ariaPressed === "false").length;
  $("confirm").lastChild.textContent = `Confirm ${confirmed} of ${cellsLeft().length}`;
  // As many columns as make the pictures largest.
  const { clientWidth, clientHeight } = $("sheet"), count = sheet.items.length;
  const sides = sheet.items.map((_, at) => Math.min(clientWidth / (at + 1), clientHeight / Math.ceil(count / (at + 1))));
  $("sheet").style.setProperty("--columns", sides.indexOf(Math.max(...sides)) + 1);
}

function confirmSheet() {
  const cells = $("sheet").children;
  if (!cellsLeft().every((each) => each.firstChild.complete)) return;
  const left = sheet.items.filter((_, at) => !cells[at].disabled);
  sheet.items.forEach((item, at) => cells[at].firstChild.naturalWidth || sheet.picked.add(idOf(item)));
  decide(left.filter((item) => !sheet.picked.has(idOf(item))), sheet.label, IN_A_GRID);
}

$("confirm").onclick = unhurried(confirmSheet, SECOND_CLICK);

// The labels that people or the model gave, one class at a time.
let listedCount = LISTED_AT_ONCE;

async function showLabelled(label = $("given").value) {
  const asked = view, found = await source.labelled(label, listedCount, asked === "model");
  if (!found || view !== asked) return;
  const counts = found.counts.sort(([a], [b]) => inOrder(a, b)), total = new Map(counts).get(label);
  if (counts.length && total === undefined) return showLabelled(counts[0][0]);
  $("given").replaceChildren(...counts.map(([name, count]) => new Option(`${name || "Skipped"} (${counted(count)})`, name)));
  $("given").value = label;
  const order = asked === "model" ? "The model's least sure come first. " : "";
  $("hint").textContent = counts.length ? `${order}Pick a picture to change its label.` : "Nothing is labelled yet.";
  const opens = (item) => () => revisit({ ...item, current: label });
  $("earlier").replaceChildren(...found.images.slice(0, listedCount).map((item) => cell(item, opens(item))));
  $("more").hidden = !(total > listedCount);
}

function listClass(label) {
  listedCount = LISTED_AT_ONCE;
  $("earlier").scrollTop = 0;
  showLabelled(label);
}

$("given").onchange = () => listClass($("given").value);
$("more").onclick = () => {
  listedCount += LISTED_AT_ONCE;
  showLabelled();
};
