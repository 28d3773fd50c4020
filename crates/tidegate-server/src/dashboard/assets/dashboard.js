// Every page works without this script. It refreshes the charts, switches the theme and adds a search shortcut.
"use strict";

const THEME_KEY = "tidegate-theme";
// Behind a load balancer, a page accepts statistics only from one node until this many polls have missed it.
const MAX_MISSES = 15;

// The theme is set before the first paint, so that the page does not flash in the other one.
document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "";

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  localStorage.setItem(THEME_KEY, root.dataset.theme);
}

/**
 * Replaces the content of `region` with `html`, and restores the focus.
 * @param {HTMLElement} region
 * @param {string} html
 */
function replaceContent(region, html) {
  const links = () => [...region.querySelectorAll("a")];
  const focused = links().find((link) => link === document.activeElement);
  const matchingLinks = () => links().filter((link) => link.href === focused?.href);
  const index = focused ? matchingLinks().indexOf(focused) : 0;
  region.innerHTML = html;
  (matchingLinks()[index] ?? matchingLinks()[0])?.focus({ preventScroll: true });
}

/**
 * @param {HTMLElement} region
 * @param {HTMLElement} button The button that shows the polling state and pauses it.
 */
async function pollStats(region, button) {
  let isPaused = false;
  let misses = 0;
  /** @param {"Live" | "Paused" | "Offline"} state */
  const showState = (state) => {
    button.textContent = button.dataset.state = isPaused ? "Paused" : state;
  };
  button.addEventListener("click", () => {
    isPaused = !isPaused;
    showState("Live");
  });
  const hasSelection = () => region.contains(getSelection()?.anchorNode ?? null) && String(getSelection());
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, Number(region.dataset.intervalMs)));
    if (isPaused || document.hidden || hasSelection()) continue;
    const node = misses < MAX_MISSES ? region.querySelector("[data-node]")?.getAttribute("data-node") : "";
    try {
      const response = await fetch(`${region.dataset.source}&node=${node}`, { signal: AbortSignal.timeout(10_000) });
      if (response.status === 401) return location.reload();
      misses = response.status === 200 ? 0 : misses + 1;
      if (response.status === 200) replaceContent(region, await response.text());
      showState(response.ok ? "Live" : "Offline");
    } catch {
      misses = MAX_MISSES;
      showState("Offline");
    }
  }
}

/**
 * Selects the line in which the server reported an error.
 * @param {HTMLTextAreaElement} editor
 */
function selectErrorLine(editor) {
  const lines = editor.value.split("\n");
  const before = lines.slice(0, Number(editor.dataset.errorLine) - 1);
  const start = before.reduce((length, line) => length + line.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[before.length]?.length ?? 0));
}

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  const region = document.getElementById("live");
  const pause = document.getElementById("pause");
  if (region && pause) void pollStats(region, pause);
  const editor = document.querySelector("textarea[data-error-line]");
  if (editor instanceof HTMLTextAreaElement) selectErrorLine(editor);
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.matches("input, select, textarea");
  if (event.key === "/" && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    document.getElementById("find")?.focus();
  }
});
