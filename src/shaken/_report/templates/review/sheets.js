// Many pictures at once: a sheet with one answer to confirm, and the earlier verdicts.
const ON_A_SHEET = 24, EARLIER_AT_ONCE = 120;
const odd = new Set(ofThisTab.get("odd")); // picked out of a sheet, and so to be judged alone
let sheet = [], earlierShown = EARLIER_AT_ONCE;

function cell(item, onclick) {
  const picture = element("img", { src: addressOf(item) || "data:,", alt: item.image });
  return element("button", { type: "button", className: "cell", title: item.image, onclick }, picture);
}

const isPicked = (at) => $("sheet").children[at].ariaPressed === "true";

function countPicked() {
  const confirmed = sheet.filter((_, at) => !isPicked(at)).length;
  $("confirm").lastChild.textContent = `Confirm ${confirmed} of ${sheet.length}`;
}

function showSheet(open) {
  const waiting = new Map(open.map((item) => [idOf(item), item.choices[0]]));
  if (sheet.length && sheet.every((item) => waiting.get(idOf(item)) === item.choices[0])) return;
  const label = open[0].choices[0];
  sheet = open.filter((item) => item.choices[0] === label).slice(0, ON_A_SHEET);
  const toggle = ({ currentTarget, detail }) => {
    if (detail > 1) return;
    currentTarget.ariaPressed = String(currentTarget.ariaPressed !== "true");
    countPicked();
  };
  $("sheet").replaceChildren(...sheet.map((item) => cell(item, toggle)));
  $("question").replaceChildren("Pick the pictures that are not ", element("b", {}, element("bdi", {}, label)), ". You label those afterwards.");
  $("samples").replaceChildren(...examplesOf(label));
  countPicked();
}

function confirmSheet() {
  if (![...$("sheet").querySelectorAll("img")].every((picture) => picture.complete)) return;
  const hasFailed = (at) => !$("sheet").children[at].firstChild.naturalWidth;
  const others = sheet.filter((_, at) => isPicked(at) || hasFailed(at));
  for (const item of others) odd.add(idOf(item));
  ofThisTab.set("odd", [...odd]);
  decide(sheet.filter((item) => !others.includes(item)), { label: sheet[0].choices[0], judged: IN_A_GRID });
}

function gridAction({ key }) {
  if (key === "Enter") return confirmSheet;
  const cells = [...$("sheet").children], at = cells.indexOf(document.activeElement);
  const across = getComputedStyle($("sheet")).gridTemplateColumns.split(" ").length;
  const step = new Map([["ArrowLeft", -1], ["ArrowRight", 1], ["ArrowUp", -across], ["ArrowDown", across]]).get(key);
  return step && (() => cells[at < 0 ? 0 : at + step]?.focus());
}

async function showEarlier() {
  const wanted = $("given").value, { counts, images } = await source.reviewed(wanted, earlierShown);
  counts.sort(([a], [b]) => inOrder(a, b));
  $("given").replaceChildren(...counts.map(([label, count]) => new Option(`${label || "Skipped"} (${counted(count)})`, label)));
  const total = new Map(counts).get(wanted);
  if (counts.length && total === undefined) return showEarlier();
  $("given").value = wanted;
  $("earlier").replaceChildren(...images.slice(0, earlierShown).map((item) => cell(item, () => revisit(item))));
  $("more").hidden = !(total > earlierShown);
}

$("confirm").onclick = unhurried(confirmSheet);
$("given").onchange = () => {
  earlierShown = EARLIER_AT_ONCE;
  showEarlier();
};
$("more").onclick = () => {
  earlierShown += EARLIER_AT_ONCE;
  showEarlier();
};
