const byId = (id) => document.getElementById(id);

// Also called by the script of each class, in a report that loads them on demand.
function showClass(label, page) {
  if (location.hash !== `#class-${label}`) return;
  byId("class").innerHTML = page;
  byId("class").hidden = false;
  byId("overview").hidden = true;
  scrollTo(0, 0);
}

function navigate() {
  const label = location.hash.match(/^#class-(\d+)$/)?.[1];
  const page = byId(`page-${label}`);
  if (page) {
    showClass(label, page.innerHTML);
  } else if (label && document.body.dataset.folder) {
    const script = document.createElement("script");
    script.src = `${document.body.dataset.folder}/${label}.js`;
    script.onerror = () => showClass(label, "<p>Keep the report's folder of classes beside it.</p>");
    document.head.append(script);
  } else {
    byId("class").hidden = true;
    byId("overview").hidden = false;
    byId(location.hash.slice(1) || "overview")?.scrollIntoView();
  }
}

function search() {
  const words = byId("search").value.trim().toLowerCase();
  const rows = [...byId("class-list").tBodies[0].rows];
  for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(words);
  byId("no-match").hidden = rows.some((row) => !row.hidden);
}

addEventListener("hashchange", navigate);
byId("search").addEventListener("input", search);
navigate();
