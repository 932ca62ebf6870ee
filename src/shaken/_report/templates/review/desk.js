// Which view is open, and what this tab has decided.
const MOST_STEPS_KEPT = 200;
let view = "single", revisited = null, returnsTo = null, isSaving = false, isTypingUntil = 0;
let steps = ofThisTab.get("steps"); // each has the pictures' ids, their verdicts before, and the new one

const keepSteps = () => ofThisTab.set("steps", steps.slice(-MOST_STEPS_KEPT));

function forgetSteps() {
  steps = [];
  keepSteps();
}

// Only while it stands, since another tab may have changed it.
function lastStep() {
  const step = steps.at(-1), stands = (id) => source.itemOf(id) && source.verdictOf(source.itemOf(id))?.label === step.label;
  if (!step || step.ids.every(stands)) return step;
  steps.pop();
  return lastStep();
}

function render() {
  const open = source.items().filter((item) => !source.verdictOf(item)), state = source.state(open.length);
  const inGrid = (item) => item.grid && !odd.has(idOf(item));
  const waiting = { single: open.filter((item) => !inGrid(item)), grid: open.filter(inGrid) };
  if (view !== "done" && !revisited && !waiting[view].length) {
    if (view === "single" && waiting.grid.length) changedAt += NEW_VIEW;
    view = waiting.grid.length ? "grid" : "single";
  }
  for (const tab of $("tabs").children) {
    const name = tab.dataset.view, count = waiting[name]?.length;
    $(name).hidden = name !== view;
    tab.ariaCurrent = name === view ? "page" : null;
    tab.disabled = count === 0 && name !== view;
    if (tab.firstElementChild) tab.firstElementChild.textContent = counted(count);
  }
  if (view === "grid") showSheet(waiting.grid);
  if (view === "single") {
    const stays = shown && waiting.single.find((item) => idOf(item) === idOf(shown));
    showSingle(revisited ?? stays ?? waiting.single[0] ?? null, state.atTheEnd);
  }
  Object.assign(document.querySelector("#review progress"), { max: state.done + state.left || 1, value: state.done });
  $("progress").textContent = state.progress;
  $("notice").textContent = state.notice;
  showLastStep(lastStep());
}

function showLastStep(step) {
  $("undo").disabled = !step;
  if (!step) return $("last").replaceChildren();
  const item = source.itemOf(step.ids[0]), what = step.ids.length > 1 ? `${step.ids.length} pictures` : item.image;
  const picture = addressOf(item) ? element("img", { src: addressOf(item), alt: "" }) : "";
  $("last").replaceChildren(picture, element("b", {}, element("bdi", {}, step.label || "Skipped")), " for ", what);
}

async function save(changes, then) {
  if (isSaving) return;
  isSaving = true;
  try {
    await source.record(changes);
    then();
    keepSteps();
  } catch {
    // The source says what went wrong, and the same pictures stay in view.
  }
  isSaving = false;
  render();
  if (view === "done") showEarlier();
}

function decide(chosen, verdict) {
  if (revisited && verdict.label === SKIPPED) verdict = source.verdictOf(revisited) ?? verdict;
  const step = { ids: chosen.map(idOf), before: chosen.map(source.verdictOf), label: verdict.label };
  save(chosen.map((item) => ({ item, verdict })), () => {
    if (chosen.length) steps.push(step);
    changedAt = performance.now();
    [view, revisited, returnsTo, listedFor] = [returnsTo ?? view, null, null, null];
  });
}

function undo() {
  const step = lastStep();
  if (!step) return;
  const changes = step.ids.map((id, at) => ({ item: source.itemOf(id), verdict: step.before[at] }));
  save(changes, () => {
    steps.pop();
    sheet = [];
    [view, revisited, returnsTo] = changes.length > 1 ? ["grid", null, null] : ["single", changes[0].item, null];
  });
}

function revisit(item) {
  [view, revisited, returnsTo] = ["single", item, "done"];
  render();
}

for (const tab of $("tabs").children) {
  tab.onclick = () => {
    [view, revisited, returnsTo] = [tab.dataset.view, null, null];
    tab.blur();
    render();
    if (view === "done") showEarlier();
  };
}
$("undo").onclick = ({ currentTarget }) => {
  currentTarget.blur();
  undo();
};

addEventListener("keydown", (event) => {
  const { key, target } = event, isSearching = target === $("search");
  const { top, bottom } = $("review").getBoundingClientRect();
  const isInView = top < innerHeight / 2 && bottom > innerHeight / 2;
  if (!isInView || document.querySelector("dialog[open]") || event.isComposing) return;
  // Enter belongs to a button that the Tab key has reached.
  if (target.matches("select") || (key === "Enter" && target.matches("a, button:not(#sheet *)"))) return;
  // A name that is typed over the grid must neither confirm it nor undo the one before.
  if (view === "grid" && !event.ctrlKey && !event.metaKey) {
    const isTyping = /^\S$/u.test(key) || performance.now() < isTypingUntil;
    if (isTyping) isTypingUntil = performance.now() + NEW_VIEW;
    if (isTyping) return event.preventDefault();
  }
  let action;
  if (event.ctrlKey || event.metaKey) action = key === "z" && !isSearching && undo;
  else if (key === "Backspace") action = !isSearching && undo;
  else if (!event.altKey && view !== "done") action = (view === "grid" ? gridAction : singleAction)(event);
  if (!action) return;
  event.preventDefault();
  const judges = key === "Enter" ? !isSearching : /^\d$|^ArrowRight$/.test(key) && view === "single";
  if (judges && isHasty(key === "Enter" ? SECOND_CLICK : SECOND_KEY)) return;
  if (!event.repeat || key === "ArrowUp" || key === "ArrowDown") action();
});
render();
