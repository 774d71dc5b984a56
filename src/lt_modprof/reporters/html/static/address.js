// Keeps the reader's choices in the address, so that a reload, a shared link and Back all return to them.

/** `target` is the window whose address it is. In TensorBoard that has other keys too, hence `prefix`. */
function addressOf(target, prefix = "") {
  const parts = () => target.location.hash.slice(1).split("&").filter(Boolean);
  const isOurs = (part) => part.startsWith(prefix) && part.includes("=");
  const read = () => {
    const pairs = [...new URLSearchParams(parts().filter(isOurs).join("&"))];
    return Object.fromEntries(pairs.map(([key, value]) => [key.slice(prefix.length), value]));
  };
  return {
    read,
    /** Without `isStep`, Back skips this change. */
    write(choices, isStep) {
      const ours = Object.entries(choices).map(
        ([key, value]) => `${prefix}${key}=${encodeURIComponent(value.toWellFormed?.() ?? value)}`,
      );
      const hash = [...parts().filter((part) => !isOurs(part)), ...ours].join("&");
      if (hash === parts().join("&")) return;
      try {
        const { history, location } = target;
        history[isStep ? "pushState" : "replaceState"](history.state, "", `${location.href.split("#")[0]}#${hash}`);
      } catch {
        // A notebook's frame has no address, and browsers limit how often it may change.
      }
    },
    watch: (listener) => target.addEventListener("popstate", () => listener(read())),
  };
}

/** Draws a view that stands alone. */
// eslint-disable-next-line no-unused-vars -- the page's last line calls it
function mountPage(element, view) {
  const address = addressOf(window);
  const show = (choices) => mount(element, view, { choices, onChoice: address.write, isFromAddress: true });
  address.watch(show);
  show(address.read());
}
