// Nothing is changed without a question that names what it is done to.

import { byId, html, show } from "./dom.js";
import { refreshAll } from "./polling.js";
import { button, row } from "./widgets.js";

const DONE_SHOWN = 8000;
let clearing;

// The dialog stays until `perform` has succeeded, and shows why it has not.
export function confirm({ question, detail, verb, field, perform }) {
  const refusal = html("p", { class: "problem", role: "alert" });
  const go = html("button", { class: "primary" }, verb);
  const back = html(
    "button",
    { type: "button", autofocus: !field && "", onclick: () => dialog.close() },
    "Go back",
  );
  const form = html(
    "form",
    {},
    html("h2", { id: "question" }, question),
    html("p", {}, detail),
    field,
    refusal,
    row(back, go),
  );
  const dialog = html("dialog", { "aria-labelledby": "question" }, form);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await perform();
      dialog.close();
    } catch (error) {
      const text = error.status
        ? error.message
        : `${error.message}. It may have been done all the same: see the audit log.`;
      if (dialog.open) show(refusal, text);
      else announce(`${verb} failed: ${text}`);
    }
    go.disabled = false;
    refreshAll();
  });
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

function announce(text) {
  show(byId("done"), text);
  clearTimeout(clearing);
  clearing = setTimeout(() => show(byId("done")), DONE_SHOWN);
}

// A button for a `deploy` token. `args` is read when the question is answered, and may use the `field`.
export function action(view, verb, subject, { detail, operation, args, field = () => null }) {
  const onclick = () => {
    const input = field();
    const perform = async () => {
      await view.gateway.ask(operation, args(input?.control));
      announce(`Accepted: ${verb.toLowerCase()} ${subject}.`);
    };
    confirm({ question: `${verb} ${subject}?`, detail, verb, field: input, perform });
  };
  return view.canDeploy ? button(verb, subject, onclick) : null;
}
