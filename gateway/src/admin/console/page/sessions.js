// Sessions: the active ones beside the traffic, the list that can be searched, and the page of one.

import { activity, call, get, may } from "./api.js";
import { gauges } from "./budgets.js";
import { brief, counted, joined, labelsIn, moment, money, shifted } from "./format.js";
import { showHistory } from "./history.js";
import { button, byId, draw, drawList, link, make, notify, onTyping, pairs, say, setHidden } from "./page.js";
import { labelButtons, sessionUrl } from "./rows.js";

const PAGE_LENGTH = 100;
// A session's times are whole seconds, and its last records come just after its end.
const END_SECONDS = 2;

// The present search of the list, and the session whose page is open. An answer for an earlier one is dropped.
let listing = newListing("");
let opened = null;

const asItem = (session) => ({ key: session.id, ...session, mayRevoke: !session.ended && may("revoke", session.profile) });
const nameOf = ({ name, id }) => link(name, sessionUrl(name, { id }));
const stateOf = ({ ended, outcome }) => make("span", ended ? "pill" : "pill allow", ended ? outcome : "active");

function timeOf({ created, expires, ended }) {
  return ended ? `ended ${moment(ended)}` : expires ? `until ${moment(expires)}` : `since ${moment(created)}`;
}

function revokeButton({ name, mayRevoke }) {
  const revoke = async () => {
    if (!confirm(`Revoke ${name}? Its connections are cut.`)) return;
    await call("DELETE", `/v1/sessions/${name}`);
    notify(`You revoked ${name}.`);
  };
  return mayRevoke && Object.assign(button("Revoke", "denies", revoke), { ariaLabel: `Revoke ${name}` });
}

export function drawActiveSessions() {
  drawList("sessions", activity.sessions.map(asItem), (session) => [
    make("div", "", nameOf(session), make("small", "", joined([session.profile, session.warn && "warns", timeOf(session)]))),
    revokeButton(session),
  ]);
}

// ---- The list ----

function newListing(text) {
  const filter = text.includes("=") ? { label: labelsIn(text) } : { name: text };
  // `before` is the last ended session that was listed, or null once there are no more.
  return { filter, text, active: [], ended: new Map(), before: undefined };
}

function searchList(text) {
  listing = newListing(text.trim());
  return refreshSessionList().catch((error) => notify(error.message, "deny"));
}

function showLabel(label) {
  byId("session-search").value = label;
  location.hash = "#/sessions";
  return searchList(label);
}

async function fetchSessions(filter) {
  const sessions = await get("/v1/sessions", { ...filter, ended: true });
  // The session of a `run` has no account in the store, so its spending is added up from the log.
  const run = activity.run && sessions.find(({ ended }) => !ended);
  if (run) {
    const { slices } = await get("/v1/activity/totals", { hourly: true });
    const sum = (unit) => slices.reduce((total, slice) => total + slice[unit], 0);
    run.spent = { money: sum("money"), tokens: sum("tokens") };
  }
  return sessions;
}

export async function refreshSessionList(before) {
  const own = listing;
  const page = await fetchSessions({ ...own.filter, limit: PAGE_LENGTH, before }).catch((error) => {
    if (error.status !== 400) throw error;
    own.error = error.message;
    return [];
  });
  if (own !== listing) return;

  const ended = page.filter((session) => session.ended);
  if (!before) own.active = page.filter((session) => !session.ended);
  // Paging goes on from here, unless this is the first page again and it joins up with what is known.
  if (before || !ended.some(({ id }) => own.ended.has(id))) own.before = ended.length === PAGE_LENGTH ? ended.at(-1).id : null;
  ended.forEach((session) => own.ended.set(session.id, session));

  const newestFirst = [...own.ended.values()].sort((one, other) => other.ended.localeCompare(one.ended));
  const all = [...own.active, ...newestFirst];
  draw("all-sessions", all.map(asItem), listEntry);
  const none = own.error ?? (own.text ? `No session has the ${own.filter.label ? "label" : "name"} ${own.text}.` : "No sessions yet.");
  say("sessions-note", all.length ? `${own.active.length} active, ${own.before ? "over " : ""}${own.ended.size} ended.` : none);
  setHidden(byId("more-sessions"), !own.before, byId("sessions-note"));
}

function listEntry(session) {
  const { profile, warn, labels, created_by, spent } = session;
  return make("li", "",
    make("div", "what",
      nameOf(session),
      make("small", "", joined([profile, warn && "warns", created_by && `made by ${created_by}`, timeOf(session)])),
      labelButtons(labels, showLabel)),
    spent && make("div", "result", money(spent.money), make("small", "", `${brief(spent.tokens)} tokens`)),
    stateOf(session),
    revokeButton(session));
}

// ---- One session's page ----

export function openSession(name, which) {
  opened = { name, id: which.get("id"), at: Date.parse(which.get("at")), state: null };
  draw("session", []);
  showHistory(null);
}

export async function refreshSession() {
  const own = opened;
  const namesakes = await fetchSessions({ name: own.name });
  if (own !== opened) return;
  const ranThen = ({ created, ended }) => Date.parse(created) <= own.at && (!ended || own.at < Date.parse(shifted(ended, END_SECONDS)));
  const session = namesakes.find((one) => (own.id ? one.id === own.id : !own.at || ranThen(one)));
  own.id = session?.id ?? own.id;

  // The trail is set once more when the session ends, so that it takes in no later session of the same name.
  const state = `${session?.id} ${session?.ended}`;
  if (own.state !== state) {
    const lifetime = session && await lifetimeOf(session, namesakes);
    if (own !== opened) return;
    own.state = state;
    showHistory({ kind: ["traffic", "approvals", "acts"], session: own.name, ...lifetime, none: "The log has no record of it." });
  }
  const others = namesakes.filter((one) => one !== session).map(({ name, id, created }) => ({ name, id, created }));
  const parts = session ? ["about", "spending", "narrowing"] : ["unknown"];
  const item = session && asItem(session);
  draw("session", parts.map((key) => ({ ...item, key, others })), (part) => CARDS[part.key](part));
}

// Records have only a session's name, and a retried task can take that again within the second. So where there are
// namesakes, the records of their starts say exactly where one ends and the next begins.
async function lifetimeOf(session, namesakes) {
  const { name, created, ended } = session;
  const rough = { since: created, before: ended && shifted(ended, END_SECONDS) };
  if (namesakes.length === 1) return rough;
  const startsNear = async (time, since = time) => {
    const near = { kind: "acts", session: name, since, before: shifted(time, END_SECONDS) };
    const { rows } = await get("/v1/activity/history", near);
    return rows.filter(({ outcome }) => outcome === "started").map((row) => row.time).reverse();
  };
  // The list is newest first. A start may be recorded in the second after its session was made, so the starts are
  // counted from the first of the namesakes that followed each other so closely.
  const own = namesakes.indexOf(session);
  const followsClosely = (index) => Date.parse(namesakes[index].created) - Date.parse(namesakes[index + 1].created) <= 1000;
  let first = own;
  while (first + 1 < namesakes.length && followsClosely(first)) first += 1;
  const since = (await startsNear(created, namesakes[first].created))[first - own];
  if (!since) return rough;
  const nextStart = ended && (await startsNear(ended)).find((time) => time > since);
  return { since, before: nextStart ?? rough.before };
}

const CARDS = {
  unknown: ({ others }) => make("section", "",
    make("p", "none", "The gateway holds no such session. Below is what the log has under this name."),
    pairs([["Same name", namesakeLinks(others)]])),

  about: (session) => make("section", "",
    make("div", "heading", make("h3", "", session.name), stateOf(session), revokeButton(session)),
    pairs([
      ["Profile", joined([session.profile, session.warn && "warns of what it would refuse"])],
      ["Labels", labelButtons(session.labels, showLabel)],
      ["Made", joined([moment(session.created), session.created_by && `by ${session.created_by}`, session.standing && "from the configuration"])],
      ["Expires", !session.ended && session.expires && moment(session.expires)],
      ["Ended", session.ended && joined([moment(session.ended), session.ended_by && `by ${session.ended_by}`])],
      ["Same name", namesakeLinks(session.others)],
    ])),

  spending: ({ spent, budget }) => make("section", "", make("h3", "", "Spending on models"), ...gauges(spent, budget)),

  narrowing: ({ narrow }) => {
    const providers = Object.entries(narrow ?? {});
    const text = (value) => (Array.isArray(value) ? value.join(", ") || "none" : typeof value === "string" ? value : JSON.stringify(value));
    const rules = (keys) => make("div", "", ...Object.entries(keys).map(([key, value]) => make("code", "", make("b", "", key), ` ${text(value)}`)));
    return make("section", "narrowing",
      make("h3", "", "Narrowing"),
      make("small", "", providers.length ? `Its profile's rules are narrowed for ${counted(providers.length, "provider")}.` : "It has all that its profile allows."),
      pairs(providers.map(([provider, keys]) => [provider, rules(keys)])));
  },
};

function namesakeLinks(others) {
  const links = others.slice(0, 10).map(({ name, id, created }) => link(moment(created), sessionUrl(name, { id })));
  return links.length ? make("div", "labels", ...links) : null;
}

onTyping("session-search", () => searchList(byId("session-search").value));
byId("more-sessions").onclick = () => refreshSessionList(listing.before).catch((error) => notify(error.message, "deny"));
