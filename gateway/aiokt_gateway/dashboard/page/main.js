// Signing in and out, and following the address.

import { Gateway } from "./api.js";
import { confirm } from "./confirm.js";
import { byId } from "./dom.js";
import { refreshAll } from "./polling.js";
import { Visit, currentPlace } from "./visit.js";

let visit = null;

const setAddress = (place) => history.replaceState(null, "", `#${new URLSearchParams(place)}`);

function signIn(gateway) {
  byId("token-field").value = "";
  visit?.end();
  visit = new Visit(gateway, { onRefused: signOut, onWaiting: showForm });
}

function signOut(reason) {
  visit?.end();
  visit = null;
  document.querySelector("dialog")?.close();
  document.title = "aiokt";
  showForm(reason);
  byId("token-field").focus();
}

function showForm(reason) {
  byId("sign-in").hidden = false;
  byId("refusal").textContent = reason;
}

function followAddress() {
  const { token, ...place } = currentPlace();
  const namespace = place.namespace || "default";
  byId("namespace-field").value = namespace;
  if (token) {
    setAddress(place);
    signIn(new Gateway(namespace, token));
  } else if (!visit) signOut("");
  else if (visit.gateway.namespace === namespace) visit.navigate();
  else signIn(visit.gateway.in(namespace));
}

addEventListener("hashchange", followAddress);
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
byId("skip").addEventListener("click", () => byId("view").focus());
byId("service-filter").addEventListener("input", () => visit?.drawSidebar());
byId("leave").addEventListener("click", () =>
  confirm({
    question: "Sign out?",
    detail:
      "This page forgets your token. To come back, or to open another namespace, you will need to give one again.",
    verb: "Sign out",
    perform: () => signOut(""),
  }),
);
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const namespace = byId("namespace-field").value.trim();
  setAddress({ ...currentPlace(), namespace });
  signIn(new Gateway(namespace, byId("token-field").value.trim()));
});
followAddress();
