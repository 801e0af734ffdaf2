const table = JSON.parse(document.getElementById("table").textContent);
const choices = [...document.querySelectorAll("input[value=reject]")];
let unsaved = false;

// For each finding, also those that the page does not show.
function rejected() {
  const flags = table.findings.map(([, earlier]) => earlier);
  for (const choice of choices) flags[Number(choice.name)] = choice.checked;
  return flags;
}

function count() {
  const refused = rejected().filter(Boolean).length;
  document.getElementById("count").textContent = `${table.findings.length - refused} accepted, ${refused} rejected`;
}

function save() {
  const refused = rejected();
  const lines = table.findings.flatMap(([action, , rows], number) =>
    rows.map((row) => `${row}\t${refused[number] ? table.keep : action}\n`),
  );
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([`${table.titles}\n`, lines.join("")], { type: "text/tab-separated-values" }));
  link.download = "findings.tsv";
  link.click();
  unsaved = false;
}

document.addEventListener("change", () => {
  unsaved = true;
  count();
});
document.getElementById("save").addEventListener("click", save);
window.addEventListener("pageshow", count); // a browser restores the choices on a reload
window.addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
