// A server has the queue, and stores each verdict before the page moves on.
const SECONDS_BETWEEN_LOOKS = 2;
const SILENCE = "The server doesn't answer. Run the same command again to go on.";
const reviewer = Math.random().toString(36).slice(2); // two tabs get different questions
const verdicts = new Map(), items = new Map();
let served = { images: [], done: 0, left: 0, situation: "", finished: false }, trouble = "";
let requests = 0;

async function ask(path, body) {
  const headers = { "Content-Type": "application/json" }; // no other page can send this type
  const response = await fetch(path, body && { method: "POST", headers, body: JSON.stringify(body) });
  if ([502, 504].includes(response.status)) throw new Error(SILENCE); // a proxy's own page
  if (!response.ok) throw Object.assign(new Error(await response.text()), { isRefusal: response.status < 500 });
  return response.json();
}

async function refresh() {
  const number = ++requests;
  try {
    const fresh = await ask(`queue?reviewer=${reviewer}`);
    if (number !== requests) return; // it may ask for what has been answered since
    // What is in view stays until it is judged, whatever a new model would ask.
    const inView = fresh.finished || view === "done" ? [] : view === "grid" ? sheet : [shown];
    const staying = served.images.filter((item) => inView.some((each) => each && idOf(each) === idOf(item)) && !source.verdictOf(item));
    fresh.images = [...staying, ...fresh.images.filter((item) => !staying.some((each) => idOf(each) === idOf(item)))];
    [served, trouble] = [fresh, trouble.startsWith("Not saved") ? trouble : ""];
  } catch (error) {
    if (!served.finished) trouble = error.isRefusal ? error.message : SILENCE;
    return render();
  }
  source.classes = served.classes;
  source.examples = new Map(Object.entries(served.examples));
  for (const item of served.images) {
    items.set(idOf(item), item);
    verdicts.delete(idOf(item));
  }
  document.title = `shaken: ${served.title}`;
  $("situation").textContent = served.situation;
  render();
}

const source = {
  classes: [],
  examples: new Map(),
  items: () => served.images,
  itemOf: (id) => items.get(id),
  verdictOf: (item) => verdicts.get(idOf(item)) ?? null,

  async record(changes) {
    const sent = changes.map(({ item, verdict }) => ({ image: item.image, picture: item.picture, label: null, ...verdict }));
    try {
      await ask("verdicts", sent);
    } catch (error) {
      trouble = `Not saved: ${error.message}`;
      throw error;
    }
    trouble = "";
    for (const { item, verdict } of changes) verdicts.set(idOf(item), verdict);
    refresh();
  },

  async reviewed(label, count) {
    const found = await ask(`reviewed?label=${encodeURIComponent(label)}&count=${count}`);
    for (const item of found.images) {
      items.set(idOf(item), item);
      verdicts.set(idOf(item), { label, judged: ALONE });
    }
    return found;
  },

  state: () => ({
    done: served.done,
    left: served.left,
    progress: `${counted(served.done)} done` + (served.left ? `, about ${counted(served.left)} left` : ""),
    notice: trouble,
    atTheEnd: served.finished ? served.situation : "The next questions are on their way.",
  }),
};

function describeEdit() {
  const old = $("old-name").value, name = $("new-name").value.trim();
  const other = source.classes.find((each) => each !== old && each.toLowerCase() === name.toLowerCase());
  const effect = !old ? `Adds "${name}".` : other ? `Merges "${old}" into "${other}" for good.` : `Renames "${old}" to "${name}".`;
  $("class-effect").textContent = name ? effect : "";
}

$("edit-classes").onclick = () => {
  $("old-name").replaceChildren(new Option("A new class", ""), ...source.classes.map((name) => new Option(name, name)));
  $("new-name").value = $("class-effect").textContent = "";
  $("classes").showModal();
};
$("old-name").onchange = $("new-name").oninput = describeEdit;
$("close-classes").onclick = () => $("classes").close();
$("class-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await ask("classes", { old: $("old-name").value || null, name: $("new-name").value });
  } catch (error) {
    $("class-effect").textContent = error.message;
    return;
  }
  $("classes").close();
  forgetSteps();
  await refresh();
};
refresh();
setInterval(refresh, 1000 * SECONDS_BETWEEN_LOOKS);
