// An enlarged picture is a step in the browser's history, so that Back closes it.
function enlarge(dialog) {
  history.pushState({ ...history.state, enlarged: true }, "");
  dialog.showModal();
  addEventListener("popstate", () => dialog.close(), { once: true });
  dialog.onclose = () => history.state?.enlarged && history.back();
}
