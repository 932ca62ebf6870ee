// One picture, with its likeliest classes and a search among all.
let shown = null, highlighted = 0, isBrowsing = false, listedFor = null;

const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[_\s]+/g, " ").toLowerCase();
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const noneClass = () => source.classes.find((name) => name.toLowerCase() === NONE);
// Where a class is called "7", that key must not pick the seventh choice.
const digitsAreKeys = () => !source.classes.some((name) => /^\d/.test(name));

function matching(query) {
  const wanted = fold(query).trim(), words = wanted.split(" ");
  const rank = (name) => (name === wanted ? 0 : name.startsWith(wanted) ? 1 : 2);
  return [...source.classes, ...(noneClass() || !wanted ? [] : [NONE])]
    .filter((name) => words.every((word) => fold(name).includes(word)))
    .sort((a, b) => (b === query) - (a === query) || rank(fold(a)) - rank(fold(b)) || inOrder(a, b));
}

function choiceButton(label, key) {
  const parts = [element("bdi", {}, label), element("span", { className: "examples" }, ...examplesOf(label))];
  if (key) parts.unshift(element("kbd", {}, String(key)));
  return element("button", { type: "button", onclick: unhurried(() => judge(label)) }, ...parts);
}

function listChoices() {
  const query = $("search").value.trim(), hasKeys = digitsAreKeys();
  const offered = shown?.choices.filter((name) => name === NONE || source.classes.includes(name)) ?? [];
  const searches = Boolean(query) || isBrowsing || !offered.length;
  const labels = !shown ? [] : searches ? matching(query) : offered;
  const isLong = searches && !query && labels.length > 9;
  $("choices").className = isLong ? "browsing" : "";
  $("choices").replaceChildren(...labels.map((label, at) => choiceButton(label, hasKeys && !query && !isLong && at + 1)));
  $("found").textContent = shown && (query || isLong) ? `${counted(labels.length)} of ${counted(source.classes.length)} classes` : "";
  $("browse").textContent = isBrowsing ? "Likeliest" : "All classes";
  $("none").hidden = Boolean(noneClass());
  $("none").firstChild.hidden = !hasKeys;
  highlight(searches && !query ? -1 : 0);
}

function highlight(place) {
  const buttons = [...$("choices").children];
  highlighted = Math.min(place, buttons.length - 1);
  buttons.forEach((button, at) => button.classList.toggle("highlighted", at === highlighted));
  if (place > 0) buttons[highlighted]?.scrollIntoView({ block: "nearest" });
  else $("choices").scrollTop = 0;
}

function showSingle(item, otherwise) {
  const subject = item ? idOf(item) : "", address = item && addressOf(item);
  const content = JSON.stringify([subject, source.classes]);
  $("message").textContent = item ? "This file could not be read." : otherwise;
  if (content === listedFor) return; // nothing moves under the reviewer's hand
  [shown, listedFor, isBrowsing] = [item, content, false];
  if (address) $("picture").src = address;
  $("picture").hidden = !address;
  $("message").hidden = Boolean(address);
  $("name").textContent = item?.image ?? "";
  $("search").value = "";
  $("search").blur();
  for (const id of ["search", "browse", "none", "skip"]) $(id).disabled = !item;
  listChoices();
}

function judge(label) {
  const isSeen = $("picture").hidden || $("picture").complete;
  if (shown && isSeen) decide([shown], { label, judged: ALONE });
}

function leaveSearch() {
  [$("search").value, isBrowsing] = ["", false];
  $("search").blur();
  listChoices();
}

// What a key does here, if anything. A letter starts the search.
function singleAction({ key, target }) {
  const anywhere = new Map([
    ["Enter", () => $("choices").children[highlighted]?.click()],
    ["ArrowDown", () => highlight(highlighted + 1)],
    ["ArrowUp", () => highlight(Math.max(highlighted - 1, 0))],
    ["Escape", leaveSearch],
  ]);
  if (anywhere.has(key) || (target === $("search") && target.value)) return anywhere.get(key);
  if (key === "ArrowRight") return () => judge(SKIPPED);
  if (key === "/") return () => $("search").focus();
  if (digitsAreKeys() && target !== $("search")) {
    if (key === "0") return () => judge(noneClass() ?? NONE);
    if (/^[1-9]$/.test(key) && !$("choices").className) return () => $("choices").children[key - 1]?.click();
  }
  if (key.length === 1 && key !== " ") $("search").focus();
}

$("search").oninput = () => {
  const typed = $("search").value, longer = source.classes.filter((name) => name.startsWith(typed));
  if (/^\d$/.test(typed) && longer.length === 1 && longer[0] === typed && !isHasty(SECOND_KEY)) judge(typed);
  else listChoices();
};
$("browse").onclick = ({ currentTarget }) => {
  [$("search").value, isBrowsing] = ["", !isBrowsing];
  currentTarget.blur();
  listChoices();
};
$("none").onclick = unhurried(() => judge(NONE));
$("skip").onclick = unhurried(() => judge(SKIPPED));
$("picture").onerror = () => ([$("picture").hidden, $("message").hidden] = [true, false]);
$("picture").onclick = () => {
  $("enlarged").querySelector("img").src = $("picture").src;
  enlarge($("enlarged"));
};
$("enlarged").onclick = () => $("enlarged").close();
