// A classic script, so that the chosen theme applies before the first paint.
try {
  document.documentElement.dataset.theme = localStorage.getItem("bullwork-theme") ?? "";
} catch {
  // Storage is blocked: follow the system.
}
