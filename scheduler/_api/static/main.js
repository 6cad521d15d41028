import { showAggregates } from "./aggregates.js";
import { showDecisions, showExplanations } from "./decisions.js";
import { showHost } from "./host.js";
import { showLeases } from "./leases.js";
import { showMap } from "./map.js";

const signIn = document.getElementById("sign-in");
const signOut = document.getElementById("sign-out");

addEventListener("unauthorized", () => {
  if (sessionStorage.token) signIn.querySelector(".problem").textContent = "That token is not known.";
  document.querySelector("main").hidden = true;
  signIn.hidden = false;
});
signIn.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = signIn.elements.token.value.trim();
  location.reload();
};
signOut.hidden = !sessionStorage.token;
signOut.onclick = () => {
  delete sessionStorage.token;
  location.reload();
};

for (const show of [showAggregates, showMap, showHost, showLeases, showDecisions, showExplanations]) {
  show();
}
