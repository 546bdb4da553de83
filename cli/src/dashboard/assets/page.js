// Keeps the page current. The plugin renders and escapes everything; this only fetches the page
// again and carries the differences over.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
/** A search that has stood for this long has been looked at, and Back returns to it. */
const LOOKED_AT_MS = 1500;

/**
 * @template {Element} T
 * @param {Document} page
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
function element(page, id, type) {
  const found = page.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page lacks #${id}`);
  return found;
}

/** What the reader has folded or unfolded stays so. */
const toggled = new WeakSet();
document.addEventListener("click", ({ target }) => {
  const details = target instanceof Element && target.closest("summary")?.parentElement;
  if (details) toggled.add(details);
});

/**
 * Makes `shown` equal to `fresh`. What has not changed stays, and keeps its focus and selection.
 * @param {ChildNode} shown
 * @param {ChildNode} fresh
 */
function update(shown, fresh) {
  if (shown instanceof HTMLDetailsElement && fresh instanceof HTMLDetailsElement) {
    const isSamePod = shown.firstChild?.isEqualNode(fresh.firstChild);
    if (isSamePod && toggled.has(shown)) fresh.open = shown.open;
  }
  if (shown.isEqualNode(fresh)) return;
  if (!shown.cloneNode().isEqualNode(fresh.cloneNode())) {
    shown.replaceWith(fresh);
    return;
  }
  const before = [...shown.childNodes];
  const after = [...fresh.childNodes];
  before.slice(after.length).forEach((surplus) => surplus.remove());
  after.forEach((child, index) => {
    const old = before[index];
    if (old) update(old, child);
    else shown.appendChild(child);
  });
}

const search = element(document, "search", HTMLInputElement);
const offline = element(document, "offline", HTMLElement);
let answered = new Date();
let round = new AbortController();

/** @param {AbortSignal} superseded */
async function refresh(superseded) {
  try {
    const signal = AbortSignal.any([superseded, AbortSignal.timeout(PATIENCE_MS)]);
    const response = await fetch(location.href, { signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const id of ["link", "view"]) {
      update(element(document, id, HTMLElement), element(page, id, HTMLElement));
    }
    document.title = page.title;
    answered = new Date();
    offline.replaceChildren();
  } catch {
    if (superseded.aborted || offline.hasChildNodes()) return;
    const earlier = document.querySelector("#link time")?.textContent;
    const time = earlier ?? `${answered.toISOString().slice(0, 19).replace("T", " ")} UTC`;
    offline.textContent =
      "Connection to kubectl gpu dashboard lost. Check that it is still running. " +
      `This is the cluster as of ${time}.`;
    if (!earlier) document.title = `Not live · ${document.title}`;
  }
}

/** Refreshes now, and goes on doing so until it is called again. */
async function poll() {
  round.abort();
  const { signal } = (round = new AbortController());
  while (!signal.aborted) {
    await refresh(signal);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/**
 * The last edit of the search in this entry of the history.
 * @type {{ text: string, at: number, grew: boolean } | undefined}
 */
let edit;

// One entry for each search, not for each key: a search is kept when it is cut back or typed over.
search.addEventListener("input", () => {
  const [text, at] = [search.value, performance.now()];
  const isKept = !edit || (edit.grew && (!text.startsWith(edit.text) || at - edit.at > LOOKED_AT_MS));
  const address = text ? `/?${new URLSearchParams({ q: text })}` : "/";
  history[isKept ? "pushState" : "replaceState"](null, "", address);
  edit = { text, at, grew: !(edit?.text ?? "").startsWith(text) };
  scrollTo(0, 0);
  void poll();
});

addEventListener("popstate", () => {
  search.value = new URLSearchParams(location.search).get("q") ?? "";
  edit = undefined;
  void poll();
});
void poll();
