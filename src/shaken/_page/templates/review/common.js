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

// The second click of a double click must not judge pictures that nobody has seen.
const HASTY_MILLISECONDS = 350;
let lastClick = -Infinity;
const unhurried = (act) => (event) => {
  const byPointer = event.detail > 0, isHasty = event.timeStamp - lastClick < HASTY_MILLISECONDS;
  if (byPointer) event.currentTarget.blur(); // or Enter would press it again
  if (byPointer && (event.detail > 1 || isHasty)) return;
  if (byPointer) lastClick = event.timeStamp;
  act();
};
