// Persists the selected theme. It runs before the first paint, so the other theme never flashes.
{
  const root = document.documentElement;
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
  new MutationObserver(() => (localStorage.theme = root.dataset.theme)).observe(root, {
    attributeFilter: ["data-theme"],
  });
}
