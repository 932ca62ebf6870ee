(() => {
  const $ = (id) => document.getElementById(id);
  const queue = JSON.parse($("queue").textContent);
  const NONE = "none", MOST_MATCHES = 8, STORE = `shaken-review-${queue.key}`;
  const places = new Map(queue.images.map((item, place) => [item.image, place]));
  const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase();
  const folded = queue.classes.map(fold);
  const hasClassNone = folded.includes(NONE);

  // Verdicts are [image, label] in the order given. `changes` counts those since the last export.
  let state = { verdicts: [], changes: 0 }, isKept = true;
  let at = 0, picked = 0;
  const steps = []; // for undo: a skipped place, or null for a verdict

  function restore() {
    try {
      state = JSON.parse(localStorage.getItem(STORE)) ?? state;
    } catch {
      isKept = false;
    }
  }

  function keep() {
    try {
      localStorage.setItem(STORE, JSON.stringify(state));
    } catch {
      isKept = false;
    }
  }

  function button(label, key) {
    const made = document.createElement("button");
    made.type = "button";
    if (key) made.appendChild(document.createElement("kbd")).textContent = key;
    made.appendChild(document.createElement("bdi")).textContent = label;
    made.onclick = () => decide(label);
    return made;
  }

  // Shows the first open image from `start` on, and comes round to the skipped ones.
  function show(start) {
    const done = new Set(state.verdicts.map(([image]) => image)), count = queue.images.length;
    const isOpen = (item) => !done.has(item.image);
    at = queue.images.findIndex((item, place) => place >= start && isOpen(item));
    if (at < 0) at = queue.images.findIndex(isOpen);
    const item = queue.images[at], finished = count - queue.images.filter(isOpen).length;
    $("picture").hidden = !item?.jpeg;
    if (item?.jpeg) $("picture").src = `data:image/jpeg;base64,${item.jpeg}`;
    $("message").hidden = Boolean(item?.jpeg);
    $("message").textContent = item ? "This file could not be read." : "All images are reviewed.";
    $("name").textContent = item?.image ?? "";
    $("choices").replaceChildren(...(item?.choices ?? []).map((c, k) => button(queue.classes[c], k + 1)));
    $("search").value = "";
    $("matches").replaceChildren();
    $("search").disabled = $("none").disabled = $("skip").disabled = !item;
    $("undo").disabled = !steps.length && !state.verdicts.length;
    $("export").disabled = !state.verdicts.length;
    Object.assign(document.querySelector("#review progress"), { max: count, value: finished });
    $("progress").textContent = `${finished.toLocaleString("en")} of ${count.toLocaleString("en")} reviewed`;
    const changes = state.changes === 1 ? "1 verdict is" : `${state.changes} verdicts are`;
    const risk = isKept ? "" : ", and this browser won't keep them";
    $("unexported").textContent = state.changes ? `${changes} not yet exported${risk}.` : "";
  }

  function decide(label) {
    if (at < 0) return;
    state.verdicts.push([queue.images[at].image, label]);
    state.changes += 1;
    steps.push(null);
    keep();
    $("search").blur();
    show(at + 1);
  }

  function skip() {
    if (at < 0) return;
    steps.push(at);
    state.skipped = [...new Set([...(state.skipped ?? []), queue.images[at].image])];
    keep();
    show(at + 1);
  }

  function undo() {
    const skipped = steps.pop() ?? null;
    if (skipped !== null) return show(skipped);
    if (!state.verdicts.length) return;
    const [image] = state.verdicts.pop();
    // Taking back a verdict that was exported is itself a change to export.
    const wasExported = state.verdicts.length < (state.exported ?? 0);
    state.changes += wasExported ? 1 : -1;
    if (wasExported) state.exported = state.verdicts.length;
    keep();
    show(places.get(image) ?? at);
  }

  function search() {
    const wanted = fold($("search").value.trim());
    const rank = (name) => (name === wanted ? 0 : name.startsWith(wanted) ? 1 : 2);
    const found = wanted ? [...folded.keys()].filter((c) => folded[c].includes(wanted)) : [];
    found.sort((a, b) => rank(folded[a]) - rank(folded[b]));
    $("matches").replaceChildren(...found.slice(0, MOST_MATCHES).map((c) => button(queue.classes[c])));
    pick(0);
  }

  function pick(place) {
    const matches = [...$("matches").children];
    picked = Math.max(0, Math.min(place, matches.length - 1));
    matches.forEach((match, k) => match.classList.toggle("picked", k === picked));
  }

  function download() {
    // As in every table of shaken's, text that a spreadsheet would run gets an apostrophe.
    const formula = /^(?='*[=+\-@\t\r])|(?<=[;\t\r\n])(?=['" ]*[=+\-@])/g;
    const cell = (text) => `"${text.replace(formula, "'").replaceAll('"', '""')}"`;
    // A skipped image gets an empty label, since calibrate must know that it was asked about.
    const done = new Set(state.verdicts.map(([image]) => image));
    const skipped = (state.skipped ?? []).filter((image) => !done.has(image)).map((image) => [image, ""]);
    const rows = [...state.verdicts, ...skipped].map((verdict) => verdict.map(cell).join(",") + "\n");
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob(["image,label\n", ...rows], { type: "text/csv" }));
    link.download = "REVIEWED.csv";
    link.click();
    Object.assign(state, { changes: 0, exported: state.verdicts.length });
    keep();
    show(at);
  }

  addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase(), searching = event.target === $("search");
    const chord = event.ctrlKey || event.metaKey;
    // A key that is held down would label images that nobody has seen.
    if (event.altKey || event.isComposing || (chord && key !== "z") || (event.repeat && !searching)) return;
    const actions = searching
      ? {
          enter: () => $("matches").children[picked]?.click(),
          arrowdown: () => pick(picked + 1),
          arrowup: () => pick(picked - 1),
          escape: () => $("search").blur(),
        }
      : {
          "/": () => $("search").focus(),
          n: () => hasClassNone || $("none").click(),
          s: () => $("skip").click(),
          u: undo,
          z: undo,
          backspace: undo,
        };
    const choice = !searching && /^[1-9]$/.test(key) && $("choices").children[key - 1];
    if (choice) choice.click();
    else if (Object.hasOwn(actions, key)) actions[key]();
    else return;
    event.preventDefault();
  });
  addEventListener("storage", (event) => {
    if (event.key !== STORE) return;
    restore(); // the same queue is open in another tab
    steps.length = 0;
    show(at);
  });
  addEventListener("beforeunload", (event) => {
    if (state.changes && !isKept) event.preventDefault();
  });
  $("none").hidden = hasClassNone;
  $("none").onclick = () => decide(NONE);
  $("skip").onclick = skip;
  $("undo").onclick = undo;
  $("export").onclick = download;
  $("search").oninput = search;
  restore();
  show(0);
})();
