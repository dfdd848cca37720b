// Another tab may have signed in as someone else, so the side bar asks again on each return.

import { byId } from "./dom.js";
import { request } from "./http.js";
import { update } from "./live.js";
import { morph } from "./morph.js";

addEventListener("focus", async () => {
  const account = document.getElementById("account");
  const reply = account && (await request(account.dataset.source ?? "").catch(() => null));
  if (!account || reply?.status !== 200) return; // The page's own updates report any trouble.
  const fresh = new DOMParser().parseFromString(reply.text, "text/html");
  update(() => morph(account, byId("account", fresh)));
});
