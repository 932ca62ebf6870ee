// Which view is open, what this tab has decided, and what the keys do.
const MOST_STEPS_KEPT = 100;
let view = "single"; // or "grid", "done" or "model"
let revisited = null; // a picture of the last two, which is shown alone to change its label
let onScreen = [], isSaving = false, refusal = "";

// What this tab keeps over a reload. In a notebook's frame there is no storage.
function kept(name, value) {
  const key = `shaken-${name}/${source.gate}${location.pathname}`;
  try {
    if (value) sessionStorage.setItem(key, JSON.stringify(value));
    return JSON.parse(sessionStorage.getItem(key));
  } catch {
    return null;
  }
}

// A step has its view, its label, its pictures with what they had before, and perhaps its sheet.
const steps = kept("undo") ?? [];
const odd = new Set(kept("odd")); // picked out of a sheet, and so to be judged alone
const isList = () => view === "done" || view === "model";
const isSingle = () => !$("single").hidden;

function waitingByView() {
  const open = source.open(), inGrid = (item) => item.grid && !odd.has(idOf(item));
  return { single: open.filter((item) => !inGrid(item)), grid: open.filter(inGrid) };
}

function render(byHand = false) {
  const waiting = waitingByView(), status = source.status(), viewBefore = view;
  if (view === "model" && !status.byModel) [view, revisited] = ["single", null];
  if (!isList() && !waiting[view].length) view = waiting.grid.length ? "grid" : "single";
  const stays = waiting.single.find((item) => shown && idOf(item) === idOf(shown));
  const alone = revisited ?? (view === "single" && (stays ?? waiting.single[0]));
  const section = alone ? "single" : isList() ? "done" : view === "grid" ? "grid" : "empty";
  for (const each of $("review").querySelectorAll("section")) each.hidden = each.id !== section;
  const row = $(section).querySelector(".row");
  if (row && $("finder").parentNode !== row) {
    row.prepend($("finder"));
    [$("search").value, $("found").textContent, listedFor] = ["", "", null];
  }
  showStatus(status, waiting);
  showFooter(section);

  const before = onScreen, gridIds = new Set(waiting.grid.map(idOf));
  if (alone) showSingle(alone);
  if (section === "grid") {
    if (!sheet?.items.some((item) => gridIds.has(idOf(item)))) newSheet(waiting.grid);
    showSheet(gridIds);
  }
  onScreen = section === "grid" ? sheet.items : alone && !revisited ? [alone] : [];
  const isNew = onScreen.length && before.length && idOf(onScreen[0]) !== idOf(before[0]);
  if (byHand ? view === "grid" && viewBefore !== view : isNew) changedAt = performance.now() + UNEXPECTED;
}

function showStatus(status, waiting) {
  const counts = { single: waiting.single.length, grid: waiting.grid.length, model: status.byModel ?? 0 };
  for (const tab of $("tabs").children) {
    const name = tab.dataset.view;
    tab.ariaCurrent = name === view ? "page" : null;
    if (name in counts) tab.firstElementChild.textContent = counted(counts[name]);
    tab.hidden = name === "model" ? !counts.model : name === "grid" && counts.model > 0;
    tab.disabled = name === "grid" ? !counts.grid : name === "single" && !counts.single && counts.grid > 0;
  }
  Object.assign($("review").querySelector("progress"), { max: status.done + status.left || 1, value: status.done });
  $("progress").textContent = status.progress;
  $("notice").textContent = [refusal, status.notice].filter(Boolean).join(" ");
  $("message").textContent = status.whenEmpty;
  $("see-model").hidden = !status.byModel;
  $("see-report").hidden = !status.hasReport;
}

function showFooter(section) {
  $("none").hidden = section !== "single" || Boolean(noneClass());
  $("skip").hidden = section !== "single";
  $("skip").lastChild.textContent = revisited ? "Back" : "Skip";
  $("confirm").hidden = section !== "grid";
  if (section !== "done") $("more").hidden = true;
  // The file may have been written anew, with other pictures.
  while (steps.length && !steps.at(-1).items.every(source.whole)) steps.pop();
  const step = steps.at(-1);
  $("undo").disabled = !step;
  if (!step) return $("last").replaceChildren();
  const item = source.whole(step.items[0]), what = step.items.length > 1 ? `${step.items.length} pictures` : item.image;
  const picture = addressOf(item) ? element("img", { src: addressOf(item), alt: "" }) : "";
  $("last").replaceChildren(picture, named(step.label), " for ", what);
}

// Each change names the label that it replaces. `then` gets what was there, or null if it was refused.
async function save(changes, then) {
  if (isSaving) return;
  $("review").ariaBusy = isSaving = true;
  const replaced = await source.record(changes);
  $("review").ariaBusy = isSaving = false;
  if (!replaced) return render(); // the source says what went wrong, and the pictures stay
  const refused = replaced.filter((each) => !each).length, which = changes.length > 1 ? `${refused} of these` : "that picture";
  refusal = refused ? `Somebody else has labelled ${which} meanwhile, and their label stands.` : "";
  then(replaced);
  kept("undo", steps.slice(-MOST_STEPS_KEPT));
  kept("odd", [...odd]);
  moveOn();
}

function moveOn() {
  [revisited, listedFor, changedAt] = [null, null, performance.now()];
  render(true);
  if (isList()) showLabelled();
  source.refresh();
}

const withoutPicture = ({ jpeg, ...item }) => item;

function decide(items, label, judged) {
  // To agree is no correction, and takes no picture from those that the certificate covers.
  if (revisited && [SKIPPED, revisited.current].includes(label)) return moveOn();
  if (view === "model") judged = IN_A_GRID; // its answer was in view, so this is never a check
  const replaces = view === "done" ? revisited.current : null, from = view;
  save(items.map((item) => ({ item, label, judged, replaces })), (replaced) => {
    const saved = items.filter((_, at) => replaced[at]);
    const step = { view: from, label, items: saved.map(withoutPicture), before: replaced.filter(Boolean) };
    if (from === "grid") {
      step.sheet = { label, items: sheet.items.map(withoutPicture), picked: [...sheet.picked] };
      for (const id of sheet.picked) odd.add(id);
    }
    if (saved.length) steps.push(step);
  });
}

function undo() {
  const step = steps.at(-1), items = step.items.map(source.whole);
  save(items.map((item, at) => ({ item, ...step.before[at], replaces: step.label })), (replaced) => {
    steps.pop();
    if (!replaced.some(Boolean)) return;
    view = step.view;
    if (!isList()) source.reopen(items.filter((_, at) => replaced[at]));
    if (view === "single") shown = items[0];
    if (view !== "grid") return;
    for (const id of step.sheet.picked) odd.delete(id);
    setSheet({ ...step.sheet, items: step.sheet.items.map(source.whole).filter(Boolean) });
  });
}

function revisit(item) {
  [revisited, changedAt] = [item, performance.now()];
  render(true);
}

function openView(name) {
  if (isSaving) return;
  [view, revisited, refusal] = [name, null, ""];
  document.activeElement.blur();
  $("earlier").replaceChildren(); // or people's labels could pass for the model's
  render(true);
  if (isList()) listClass(null);
  source.refresh();
}

for (const tab of $("tabs").children) tab.onclick = () => openView(tab.dataset.view);
$("see-model").onclick = () => openView("model");
$("undo").onclick = unhurried(undo);
addEventListener("resize", () => render());

// In every view, typing searches the classes: to give one, or else to see its pictures.
function classFound() {
  const inView = isList() ? [...$("given").options].map((each) => each.value) : waitingByView().grid.map((item) => item.choices[0]);
  return $("search").value.trim() ? matching(inView)[0] : undefined;
}

function leaveSearch() {
  $("search").value = $("found").textContent = "";
  $("search").blur();
  if (isSingle()) listChoices();
}

function takeFound() {
  if (isSingle()) return $("choices").querySelector(".matches > :first-child")?.click();
  const label = classFound();
  if (label === undefined) return;
  leaveSearch();
  if (isList()) return listClass(label);
  if (label !== sheet.label) newSheet(waitingByView().grid, label);
  changedAt = performance.now();
  render(true);
}

$("search").oninput = () => {
  const typed = $("search").value, longer = source.classes.filter((name) => name.startsWith(typed));
  if (!isSingle()) $("found").textContent = classFound() ? `Enter shows ${classFound()}.` : "No such class here. Esc ends the search.";
  else if (/^\d$/.test(typed) && longer.length === 1 && longer[0] === typed && !isHasty(SECOND_KEY)) judge(typed);
  else listChoices();
};

function moveFocus(key) {
  const buttons = isSingle() ? [...$("choices").children] : view === "grid" ? [...$("sheet").children] : [];
  const across = isSingle() ? 1 : Number($("sheet").style.getPropertyValue("--columns"));
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[key];
  const at = buttons.indexOf(document.activeElement);
  return buttons.length && (() => buttons[at < 0 ? 0 : at + step]?.focus());
}

// What a key does now, if anything but what the browser does with it.
function actionOf({ key, target, ctrlKey, metaKey, altKey }) {
  const isTyping = target === $("search") || Boolean($("search").value);
  const presses = (name) => {
    const button = [...$("review").querySelectorAll("[data-key]")].find((each) => each.dataset.key === name && each.offsetParent);
    return button && (() => button.click());
  };
  if (ctrlKey || metaKey || altKey) return key === "z" && !altKey && !isTyping && presses("Backspace");
  if (key === "Escape") return leaveSearch;
  if (key === "ArrowUp" || key === "ArrowDown") return moveFocus(key);
  // Enter belongs to the button or link that has the focus, but for a sheet's pictures.
  if (key === "Enter" && target.matches("a, button:not(#sheet *)")) return null;
  if (key === "Enter" && isTyping) return takeFound;
  const action = isTyping ? null : presses(key) ?? (key.startsWith("Arrow") && moveFocus(key));
  if (action) return action;
  if (key === "/" && !isTyping) return () => $("search").focus();
  if (/^\S$/u.test(key) || (isTyping && key === "Backspace")) $("search").focus(); // and is typed there
}

addEventListener("keydown", (event) => {
  const { top, bottom } = $("review").getBoundingClientRect(), { target } = event;
  const isOurs = target === document.body || (target.closest("#review") && !target.matches("select"));
  const isInView = top < innerHeight / 2 && bottom > innerHeight / 2;
  if (!isOurs || !isInView || document.querySelector("dialog[open]") || event.isComposing) return;
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key === "ArrowUp" || event.key === "ArrowDown") action();
});
render();
source.refresh();
