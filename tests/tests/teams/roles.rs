//! Named tokens, their roles and their profiles.

use std::collections::BTreeSet;

use super::*;

/// Each token is named for its role. `tenant` is an admin of one profile, and `root` is `admin_token`.
const CALLERS: [&str; 7] = ["metrics", "viewer", "approver", "orchestrator", "tenant", "admin", "root"];
const READERS: &str = "viewer approver orchestrator tenant admin root";
const ADMINS: &str = "admin root";

/// Every route, and who may call it.
const ROUTES: &[(&str, &str)] = &[
    ("GET /healthz", "anybody"),
    ("GET /readyz", "anybody"),
    ("GET /openapi.json", "metrics viewer approver orchestrator tenant admin root"),
    ("GET /metrics", "metrics viewer admin root"),
    ("GET /v1/sessions", READERS),
    ("GET /v1/sessions/{name}", READERS),
    ("GET /v1/budgets", READERS),
    ("GET /v1/audit", READERS),
    ("GET /v1/approvals", READERS),
    ("GET /v1/credentials", READERS),
    ("GET /v1/captures/{id}", "tenant admin root"),
    ("GET /v1/captures/{id}/har", "tenant admin root"),
    ("GET /v1/sessions/{name}/har", "tenant admin root"),
    ("GET /v1/approvals/{id}", "approver tenant admin root"),
    ("POST /v1/approvals/{id}", "approver tenant admin root"),
    ("POST /v1/sessions", "orchestrator tenant admin root"),
    ("DELETE /v1/sessions/{name}", "orchestrator tenant admin root"),
    ("POST /v1/sessions/{name}/hosts", ADMINS),
    ("POST /v1/reload", ADMINS),
    ("POST /v1/state/backup", ADMINS),
    ("POST /v1/state/rekey", ADMINS),
    ("GET /v1/console", ADMINS),
    ("GET /v1/audit/verify", ADMINS),
];

/// The console's own routes, which the OpenAPI document leaves out.
const CONSOLE_ROUTES: &[(&str, &str)] = &[
    ("GET /", "anybody"),
    ("GET /v1/login/ways", "anybody"),
    ("POST /v1/login", READERS),
    ("DELETE /v1/login", "metrics viewer approver orchestrator tenant admin root"),
    ("GET /v1/activity", READERS),
    ("GET /v1/activity/history", READERS),
    ("GET /v1/activity/totals", READERS),
];

const PROFILES: &str = "[providers.site]\nhosts = ['site.test']\nallow = ['GET /**']\nask = ['DELETE /**']\n\
    [providers.anthropic]\n[profiles.a]\nproviders = ['site']\n\
    [profiles.b]\nproviders = ['site', 'anthropic']\nbudgets = ['b']\n[budgets.b]\nrequests = 1\n";

#[test]
fn every_route_is_held_to_its_roles() {
    isolated(|world| {
        let tokens =
            ["metrics", "viewer", "approver", "orchestrator", "admin"].map(|role| token(world, role, role, ""));
        let tenant = token(world, "tenant", "admin", "profiles = ['a']");
        let _gateway = serve(world, &format!("{PROFILES}{tenant}{}", tokens.concat()));

        let mut offered = BTreeSet::from(["GET /openapi.json".to_owned()]);
        for (path, methods) in Api::local(world).get("/openapi.json")["paths"].as_object().unwrap() {
            offered
                .extend(methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())));
        }
        assert_eq!(offered, ROUTES.iter().map(|(route, _)| route.to_string()).collect(), "list each route here");

        for (route, allowed) in ROUTES.iter().chain(CONSOLE_ROUTES) {
            let line = route.replace(['{', '}'], "");
            let is_public = *allowed == "anybody";
            assert_eq!(Api::with_token(world, "stranger").status(&line) != 401, is_public, "{route}");
            for caller in CALLERS {
                let status = Api::with_token(world, caller).status(&line);
                let may = is_public || allowed.split(' ').any(|name| name == caller);
                assert!(status != 401 && status < 500 && (status != 403) == may, "{caller}: {route}: {status}");
            }
        }
    });
}

#[test]
fn a_session_outside_a_tokens_profiles_does_not_exist_for_it() {
    isolated(|world| {
        let _gateway = serve(world, &format!("{PROFILES}{}", token(world, "tenant", "admin", "profiles = ['a']")));
        let (api, tenant) = (Api::local(world), Api::with_token(world, "tenant"));
        let theirs = api.create(json!({ "name": "theirs", "profile": "b", "socket": "/run/theirs.sock" }));
        let _waiting = theirs.command("curl -s -XDELETE https://site.test/").background();
        let id = until("the request to wait", || api.get("/v1/approvals")[0]["id"].as_str().map(str::to_owned));
        tenant.create(json!({ "name": "ours", "profile": "a" }));

        assert_eq!(tenant.names("/v1/sessions"), ["ours"]);
        for route in ["/v1/sessions?profile=b", "/v1/approvals", "/v1/budgets", "/v1/credentials"] {
            assert_eq!((tenant.get(route), api.get(route) == json!([])), (json!([]), false), "{route}");
        }
        for line in ["GET /v1/sessions/theirs", "GET /v1/sessions/theirs?ended=true", "DELETE /v1/sessions/theirs"] {
            assert_eq!(tenant.status(line), 404, "{line}");
        }
        assert_eq!(tenant.call(&format!("POST /v1/approvals/{id}"), json!({ "answer": "once" })).0, 404);
        for (options, expected) in [
            (json!({ "name": "x", "profile": "b" }), 403),
            (json!({ "name": "x", "profile": "bb" }), 403),
            (json!({ "name": "x" }), 400),
            (json!({ "name": "x", "profile": "a", "warn": true }), 403),
            (json!({ "name": "x", "profile": "a", "socket": "/run/theirs.sock" }), 409),
        ] {
            let (status, answer) = tenant.call("POST /v1/sessions", options);
            assert_eq!(status, expected, "{answer}");
            assert!(!answer.to_string().contains("theirs") && !answer.to_string().contains("`b`"), "{answer}");
        }
        assert_eq!(theirs.verdict("https://site.test/"), "200");
    });
}

#[test]
fn a_reader_gets_nothing_with_which_to_act_as_the_workload() {
    isolated(|world| {
        let _gateway = serve(world, &format!("{PROFILES}{}", token(world, "viewer", "viewer", "")));
        Api::local(world).create(json!({ "name": "task", "profile": "b" }));
        let seen = Api::with_token(world, "viewer").get("/v1/sessions/task");
        assert_eq!(seen["spent"]["requests"], 0);
        assert!(["proxy_url", "env", "placeholders", "login_files"].iter().all(|field| seen.get(field).is_none()));
    });
}

#[test]
fn each_act_and_each_failed_login_is_recorded_with_its_actor() {
    isolated(|world| {
        let tokens = [token(world, "ci", "orchestrator", ""), token(world, "oncall", "approver", "")].concat();
        let _gateway = serve(world, &format!("{PROFILES}{tokens}"));
        let [ci, oncall, root] = ["ci", "oncall", "root"].map(|name| Api::with_token(world, name));
        let task = ci.create(json!({ "name": "task", "profile": "a" }));
        let mut waiting = task.command("curl -fs -XDELETE https://site.test/").background();
        let id = until("the request to wait", || oncall.get("/v1/approvals")[0]["id"].as_str().map(str::to_owned));
        let answer = |api: &Api<'_>| api.call(&format!("POST /v1/approvals/{id}"), json!({ "answer": "once" })).0;
        assert_eq!(([answer(&ci), answer(&oncall)], waiting.wait()), ([403, 204], 0));
        assert_eq!([root.status("POST /v1/reload"), Api::local(world).status("DELETE /v1/sessions/task")], [204; 2]);
        assert_eq!(Api::with_token(world, "stranger").status("GET /v1/sessions?x=1"), 401);

        for fields in [
            json!({ "event": "session", "outcome": "started", "actor": "ci" }),
            json!({ "event": "access", "outcome": "forbidden", "actor": "ci", "method": "POST" }),
            json!({ "event": "approval", "outcome": "once", "actor": "oncall", "by": "api" }),
            json!({ "event": "config", "outcome": "loaded", "actor": "admin_token" }),
            json!({ "event": "session", "outcome": "revoked", "actor": "uid:0" }),
            json!({ "event": "access", "outcome": "login_failed", "path": "/v1/sessions", "source": "127.0.0.1" }),
        ] {
            world.record(fields);
        }
        assert_eq!(world.command("grep").args(["-rl", "made-up-token", "../state"]).finish().out, "");
        // A failed login has no actor, and is no damaged line for that.
        let table = world.keyweir(&["audit"]).finish();
        assert!(table.out.contains("login_failed") && table.err.is_empty(), "{}{}", table.out, table.err);
    });
}

#[test]
fn a_flood_of_failed_logins_is_counted_and_locks_nobody_out() {
    isolated(|world| {
        let gateway = serve(world, OPEN_SITE);
        world.command("curl").args(["-s", "--oauth2-bearer", "guess", "http://127.0.0.1:9900/[1-300]"]).finish().ok();
        assert_eq!(Api::with_token(world, "root").status("GET /v1/sessions"), 200);
        gateway.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!({ gateway }.wait(), 0);
        let records = world.audit(json!({ "outcome": "login_failed" }));
        assert_eq!(records.iter().map(|record| record["count"].as_u64().unwrap_or(1)).sum::<u64>(), 300);
        assert!(records.len() < 300);
    });
}

#[test]
fn weak_tokens_are_named_and_a_change_needs_no_restart() {
    isolated(|world| {
        let tokens = ["short", "twin", "lost", "ci"].map(|name| token(world, name, "viewer", ""));
        world.write("tokens/short", "secret");
        world.write("tokens/twin", token_value("root"));
        std::fs::remove_file(world.path("tokens/lost")).unwrap();
        let gateway = serve(world, &format!("{OPEN_SITE}{}", tokens.concat()));
        for warning in ["`short` is short", "`admin_token` and `twin` have the same value", "`lost` cannot be used"] {
            assert_has(&gateway.log(), warning);
        }
        let statuses = || ["root", "ci"].map(|name| Api::with_token(world, name).status("GET /v1/sessions"));
        assert_eq!(statuses(), [401, 200]);
        configure(world, OPEN_SITE);
        world.keyweir(&["reload"]).finish().ok();
        assert_eq!(statuses(), [200, 401]);
    });
}
