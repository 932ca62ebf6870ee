// A server has the queue, and stores each label before the page moves on.
const BETWEEN_POLLS = 2000, SLOW = 3000, HUNG = 20_000, IDLE = 90_000; // milliseconds
const SILENCE = "The server doesn't answer, so nothing can be saved. If it has stopped, run the same command again.";
const reviewer = Math.random().toString(36).slice(2); // two tabs get different questions
let served = { images: [], done: 0, left: 0 };
let trouble = "", unsaved = "", requests = 0, nextPoll, activeAt = Date.now();
const isIdle = () => Date.now() - activeAt > IDLE;

// Throws an error whose message is for the reviewer.
async function ask(path, body) {
  const headers = { "Content-Type": "application/json" }; // no other page can send this type
  const sent = body && { method: "POST", headers, body: JSON.stringify(body) };
  const slow = setTimeout(() => {
    trouble = "Waiting for the server…";
    render();
  }, SLOW);
  const response = await fetch(path, { ...sent, signal: AbortSignal.timeout(HUNG) }).catch(() => null);
  clearTimeout(slow);
  trouble = "";
  if (!response || response.status > 500) throw new Error(SILENCE); // or a proxy's own page
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function queueAddress(idle) {
  const showing = onScreen.map((item) => item.url.split("/")[1]).join();
  return `queue?${new URLSearchParams({ reviewer, showing, grid: view === "grid", idle })}`;
}

function show(fresh) {
  [served, source.classes, source.examples] = [fresh, fresh.classes, new Map(Object.entries(fresh.examples))];
  document.title = `shaken: ${served.title}`;
  Object.assign($("stage"), { textContent: served.badge.words, className: served.badge.tone });
  $("situation").textContent = served.situation;
  $("report").hidden = !served.has_report;
  for (const item of served.images.slice(0, 3)) new Image().src = item.url; // so that it shows at once
}

function whenEmpty() {
  if (!served.left) return served.finished ? "All done." : served.badge ? "No picture is waiting." : "";
  if (isIdle()) return "Paused, so that others get the pictures. Move the pointer or press a key to go on.";
  return "The next pictures are on their way, or other reviewers have the last ones.";
}

const source = {
  gate: "",
  classes: [],
  examples: new Map(),
  open: () => served.images,
  whole: (item) => item,

  async refresh() {
    const number = ++requests, before = onScreen;
    clearTimeout(nextPoll);
    try {
      const fresh = await ask(queueAddress(isIdle()));
      if (number === requests && !isSaving) show(fresh); // or it may ask for what has been answered
    } catch (error) {
      if (!served.finished) trouble = error.message;
    }
    if (number !== requests) return;
    if (!isSaving) render();
    // Until the server knows what is on this screen, it may give that to another tab.
    nextPoll = setTimeout(source.refresh, onScreen.length && !before.length ? 0 : BETWEEN_POLLS);
  },

  async record(changes) {
    const sent = changes.map(({ item, ...change }) => ({ image: item.image, picture: item.picture, ...change }));
    try {
      const replaced = await ask("verdicts", sent), ids = new Set(sent.map(idOf));
      [unsaved, served.images] = ["", served.images.filter((item) => !ids.has(idOf(item)))];
      return replaced;
    } catch (error) {
      if (error.message === SILENCE) trouble = SILENCE;
      else unsaved = `Not saved. ${error.message}`;
    }
  },

  reopen(items) {
    served.images = [...items, ...served.images];
  },

  labelled: (label, count, by_model) =>
    ask(`labelled?${new URLSearchParams({ label: label ?? "", count, by_model })}`).catch(() => null),

  status: () => ({
    done: served.done,
    left: served.left,
    progress: served.badge ? `${counted(served.done)} done, ${served.left_in_words}` : "",
    notice: unsaved || trouble,
    whenEmpty: whenEmpty(),
    byModel: served.by_model,
    hasReport: served.has_report,
  }),
};

for (const kind of ["keydown", "pointerdown", "pointermove"]) {
  addEventListener(kind, () => {
    const wasIdle = isIdle();
    activeAt = Date.now();
    if (wasIdle) source.refresh();
  });
}
addEventListener("pagehide", () => fetch(queueAddress(true), { keepalive: true }).catch(() => {}));

// The server says what a change would cost, and makes it only once that is confirmed.
function warnOfChange(text, canGoAhead = false) {
  $("class-warning").textContent = text;
  [$("apply").hidden, $("go-ahead").hidden] = [canGoAhead, !canGoAhead];
}

async function changeClass(confirmed) {
  try {
    const { warning } = await ask("classes", { old: $("old-name").value || null, name: $("new-name").value, confirmed });
    if (warning) return warnOfChange(warning, true);
  } catch (error) {
    return warnOfChange(error.message);
  }
  $("classes").close();
  $("edit-classes").blur(); // or Enter would open it again
  sheet = null;
  source.refresh();
  if (isList()) showLabelled();
}

$("edit-classes").onclick = () => {
  $("old-name").replaceChildren(new Option("A new class", ""), ...source.classes.map((name) => new Option(name, name)));
  $("new-name").value = "";
  warnOfChange("");
  $("classes").showModal();
};
$("old-name").onchange = $("new-name").oninput = () => warnOfChange("");
$("close-classes").onclick = () => $("classes").close();
$("go-ahead").onclick = ({ detail }) => detail < 2 && changeClass(true);
$("class-form").onsubmit = (event) => {
  event.preventDefault();
  changeClass(false);
};
