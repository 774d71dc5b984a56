// Light or dark: as the page around the frame has it, or else as the system does.

function hostBody() {
  try {
    return window.frameElement?.ownerDocument.body;
  } catch {
    return null; // a host of another origin cannot be asked
  }
}

function hostTheme(body) {
  if (body.matches(".dark-mode, .vscode-dark, [data-jp-theme-light=false], [theme=dark] body")) return "dark";
  const isLight = body.matches(".vscode-light, [data-jp-theme-light=true], [theme=light] body");
  return isLight || body.querySelector("tb-webapp") ? "light" : null;
}

function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const body = hostBody();
  const apply = () => {
    document.documentElement.dataset.theme = (body && hostTheme(body)) || (system.matches ? "dark" : "light");
  };
  system.addEventListener("change", apply);
  const observer = new MutationObserver(apply);
  for (const element of body ? [body, body.parentElement] : [])
    observer.observe(element, { attributes: true });
  apply();
}

followTheme();
