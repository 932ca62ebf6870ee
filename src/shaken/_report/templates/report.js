for (const section of document.querySelectorAll("section:has(.panel)")) {
  const panels = [...section.querySelectorAll(".panel")];
  const noise = section.querySelector(".noise");
  const sigma = section.querySelector(".sigma");
  const fill = (select, values, wanted) => {
    select.replaceChildren(...[...new Set(values)].map((value) => new Option(value, value)));
    if (values.includes(wanted)) select.value = wanted;
  };
  const show = (wanted) => {
    const own = panels.filter((panel) => panel.dataset.noise === noise.value);
    fill(sigma, own.map((panel) => panel.dataset.sigma), wanted);
    for (const panel of panels) {
      panel.hidden = !own.includes(panel) || panel.dataset.sigma !== sigma.value;
    }
  };
  const first = section.querySelector(".first") ?? panels[0];
  fill(noise, panels.map((panel) => panel.dataset.noise), first.dataset.noise);
  show(first.dataset.sigma);
  noise.onchange = sigma.onchange = () => show(sigma.value);
  section.querySelector(".switch").hidden = false;
}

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
