const $ = (id) => document.getElementById(id);
const NONE = "none", SKIPPED = "", ALONE = "alone", IN_A_GRID = "grid";
const idOf = (item) => `${item.picture}/${item.image}`;
const addressOf = (item) => item.url ?? (item.jpeg && `data:image/jpeg;base64,${item.jpeg}`);
const counted = (count) => count.toLocaleString("en");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const examplesOf = (label) =>
  (source.examples.get(label) ?? []).map((src) => element("img", { src, alt: "", loading: "lazy" }));

// A double click, or a key that bounces, must not judge pictures that nobody has seen.
const SECOND_CLICK = 350, SECOND_KEY = 150, NEW_VIEW = 1000; // milliseconds
let changedAt = -Infinity; // when the pictures last changed by the reviewer's hand
const isHasty = (milliseconds) => performance.now() - changedAt < milliseconds;
const unhurried = (act) => (event) => {
  const byPointer = event.detail > 0;
  if (byPointer) event.currentTarget.blur(); // or Enter would press it again
  if (!byPointer || (event.detail === 1 && !isHasty(SECOND_CLICK))) act();
};

// What this tab keeps over a reload. In a notebook's frame there is no storage.
const ofThisTab = {
  get(name) {
    try {
      return JSON.parse(sessionStorage.getItem(`shaken-${name}/${location.pathname}`)) ?? [];
    } catch {
      return [];
    }
  },
  set(name, list) {
    try {
      sessionStorage.setItem(`shaken-${name}/${location.pathname}`, JSON.stringify(list));
    } catch {
      // It then lasts until the reload.
    }
  },
};
