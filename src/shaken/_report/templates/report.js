const sources = new Map();
for (const image of document.querySelectorAll("img[data-picture]")) {
  if (image.src) sources.set(image.dataset.picture, image.src);
  else image.src = sources.get(image.dataset.picture);
}

function makeSwitch(section) {
  const panels = [...section.querySelectorAll(".panel")];
  const noise = section.querySelector(".noise");
  const sigma = section.querySelector(".sigma");
  const fill = (select, values, wanted) => {
    select.replaceChildren(...[...new Set(values)].map((value) => new Option(value, value)));
    if (values.includes(wanted)) select.value = wanted;
  };
  const chosen = () => ({ noise: noise.value, sigma: sigma.value });
  const show = (wanted = (section.querySelector(".first") ?? panels[0]).dataset) => {
    fill(noise, panels.map((panel) => panel.dataset.noise), wanted.noise);
    const own = panels.filter((panel) => panel.dataset.noise === noise.value);
    fill(sigma, own.map((panel) => panel.dataset.sigma), wanted.sigma);
    for (const panel of panels) {
      panel.hidden = !own.includes(panel) || panel.dataset.sigma !== sigma.value;
    }
  };
  noise.onchange = sigma.onchange = () => {
    show(chosen());
    history.pushState({ chosen: switches.map((each) => each.chosen()) }, "");
  };
  section.querySelector(".switch").hidden = false;
  return { show, chosen };
}

// The browser's history holds the choice, and both the switch and the page follow it.
const switches = [...document.querySelectorAll("section:has(.panel)")].map(makeSwitch);
const follow = () => switches.forEach((each, at) => each.show(history.state?.chosen?.[at]));
addEventListener("popstate", follow);
addEventListener("pageshow", follow);
follow();

// In a notebook's frame, a plain link would load the notebook.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  };
}

const dialog = document.getElementById("larger");
dialog.onclick = () => dialog.close();
for (const button of document.querySelectorAll(".enlarge")) {
  button.onclick = () => {
    const parts = [button.firstElementChild, button.parentNode.querySelector("figcaption")];
    const { naturalWidth, naturalHeight } = button.querySelector("img");
    dialog.style.setProperty("--shape", naturalWidth / naturalHeight);
    dialog.querySelector("figure").replaceChildren(...parts.map((part) => part.cloneNode(true)));
    enlarge(dialog);
  };
}

const meaning = document.getElementById("meaning");
for (const term of document.querySelectorAll("abbr")) {
  term.onpointerenter = term.onfocus = () => {
    const { left, bottom } = term.getBoundingClientRect();
    meaning.textContent = term.dataset.meaning;
    meaning.hidden = false;
    const room = document.documentElement.clientWidth - meaning.offsetWidth - 8;
    meaning.style.translate = `${scrollX + Math.max(Math.min(left, room), 0)}px ${scrollY + bottom + 4}px`;
  };
  term.onmouseleave = term.onblur = () => (meaning.hidden = true);
}

// Paper has no way to unfold.
addEventListener("beforeprint", () => {
  const folded = [...document.querySelectorAll("details:not([open])")];
  for (const each of folded) each.open = true;
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});

const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
for (const header of document.querySelectorAll("th")) {
  header.onclick = () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0];
    const keyed = [...body.rows].map((row) => {
      const text = row.cells[header.cellIndex].textContent;
      return { row, text, value: parseFloat(text.replaceAll(",", "")) };
    });
    keyed.sort((a, b) =>
      isNaN(a.value) - isNaN(b.value) || sign * (a.value - b.value || inOrder(a.text, b.text)));
    body.append(...keyed.map(({ row }) => row));
  };
}
