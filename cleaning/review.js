const table = JSON.parse(document.getElementById("table").textContent);
const choices = [...document.querySelectorAll("input[value=reject]")];
let unsaved = false;

function rejected() {
  return new Set(choices.filter((choice) => choice.checked).map((choice) => Number(choice.name)));
}

function count() {
  const refused = rejected().size;
  document.getElementById("count").textContent = `${table.findings.length - refused} accepted, ${refused} rejected`;
}

function save() {
  const refused = rejected();
  const lines = table.findings.flatMap(([action, rows], number) =>
    rows.map((row) => `${row}\t${refused.has(number) ? table.keep : action}\n`),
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
