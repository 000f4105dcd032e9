//! What tasks cost: budgets of their own, named budgets, and sessions that have ended.

use std::time::{SystemTime, UNIX_EPOCH};

use super::*;

const SPENT: &str = "403 budget_spent";

/// Two profiles that spend from the budget `team`, and one that does not.
fn profiles(budget: &str) -> String {
    let profile = |name, budgets| format!("[profiles.{name}]\nproviders = ['anthropic']\nbudgets = {budgets}\n");
    let profiles = [profile("a", "['team', 'team']"), profile("b", "['team']"), profile("c", "[]")].concat();
    format!("{ANTHROPIC}{PRICES}{profiles}[budgets.team]\n{budget}\n")
}

fn metric_lines(api: &Api<'_>) -> Vec<String> {
    api.get("/metrics").as_str().unwrap().lines().map(Into::into).collect()
}

#[test]
fn a_sessions_own_budget_lowers_the_profiles_and_never_raises_it() {
    isolated(|world| {
        model_using(world, 1000);
        let _gateway = serve(world, &format!("{ANTHROPIC}{PRICES}[budget]\nrequests = 2\n"));
        let api = Api::local(world);
        let lower = api.create(json!({ "name": "lower", "budget": { "money": 1 } }));
        let higher = api.create(json!({ "name": "higher", "budget": { "requests": 100 } }));
        assert_eq!([(); 2].map(|()| lower.ask("m")), ["200", SPENT]);
        assert_eq!([(); 3].map(|()| higher.ask("m")), ["200", "200", SPENT]);
        assert_eq!(api.get("/v1/sessions/higher")["spent"], json!({ "tokens": 2000, "requests": 2, "money": 2.0 }));
    });
}

#[test]
fn cost_is_in_the_record_the_api_and_the_metrics_and_outlives_the_task() {
    isolated(|world| {
        model_using(world, 1500);
        let gateway = serve(world, &profiles("money = 100"));
        let api = Api::local(world);
        let run_task = |name: &str, ticket: &str| {
            let task = api.create(json!({ "name": name, "profile": "c", "labels": { "ticket": ticket } }));
            assert_eq!(task.ask("m"), "200");
            world.record(json!({ "event": "response", "labels": { "ticket": ticket }, "cost": 1.5 }));
            assert_eq!(api.status(&format!("DELETE /v1/sessions/{name}")), 204);
        };
        run_task("one", "1");
        let series = metric_lines(&api).len();
        run_task("two", "2");
        run_task("one", "3");
        let metrics = metric_lines(&api);
        assert!(metrics.contains(&r#"keyweir_cost_total{provider="anthropic",profile="c"} 4.5"#.into()), "{metrics:?}");
        assert_eq!(metrics.len(), series);

        gateway.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!({ gateway }.wait(), 0);
        let _gateway = world.serve();
        assert_eq!(api.status("GET /v1/sessions/one"), 404);
        let ended = api.get("/v1/sessions/one?ended=true");
        assert_eq!((&ended["labels"]["ticket"], &ended["spent"]["money"]), (&json!("3"), &json!(1.5)));
        assert_eq!((&ended["outcome"], ended.get("proxy_url")), (&json!("revoked"), None));
        let shown = world.keyweir(&["session", "show", "one", "--ended"]).finish().ok();
        assert!(shown.contains(" 1 request, ") && shown.contains("1.5000 in money"), "{shown}");
        assert_has(&world.keyweir(&["session", "list", "--ended", "--label", "ticket=2"]).finish().ok(), "two");

        assert!(api.names("/v1/sessions").is_empty());
        assert_eq!(api.names("/v1/sessions?ended=true&profile=c&label=ticket=2"), ["two"]);
        let page = api.get("/v1/sessions?ended=true&limit=2");
        let before = page[1]["id"].as_str().unwrap();
        assert_eq!(api.get(&format!("/v1/sessions?ended=true&before={before}"))[0]["labels"]["ticket"], "1");
        for query in ["labels=a=b", "label=a", "ended=yes", "limit=1", "ended=true&limit=0"] {
            assert_eq!(api.status(&format!("GET /v1/sessions?{query}")), 400, "{query}");
        }
    });
}

#[test]
fn a_session_with_no_budget_is_metered_also_where_the_provider_must_be_asked() {
    isolated(|world| {
        let _gateway = serve(world, "[providers.openai]\nsecret = 'env:OTHER_KEY'\n");
        let task = Api::local(world).create(json!({ "name": "task" }));
        let request = r#"--oauth2-bearer $OPENAI_API_KEY --json '{"model":"m","messages":[{}],"stream":true}'"#;
        assert_eq!(task.verdict(&format!("https://api.openai.com/v1/chat/completions {request}")), "200");
        assert_eq!(world.origin.seen()[0].json()["stream_options"]["include_usage"], true);
    });
}

#[test]
fn a_kill_charges_a_task_what_it_charges_its_teams_budget() {
    isolated(|world| {
        world.origin.route("/v1/messages", |_| std::future::pending());
        let gateway = serve(world, &profiles("money = 1000"));
        let api = Api::local(world);
        let _asking = api.create(json!({ "name": "task", "profile": "a" })).command(MESSAGE).background();
        until("the request to leave", || world.origin.seen().pop());
        drop(gateway);
        let _gateway = world.serve();
        let spent = api.get("/v1/sessions/task")["spent"].clone();
        assert!(spent["tokens"].as_u64().unwrap() > 0);
        assert_eq!(api.get("/v1/budgets")[0]["spent"], spent);
    });
}

#[test]
fn an_ended_session_is_kept_for_the_set_time() {
    isolated(|world| {
        let _gateway = serve(world, &format!("{ANTHROPIC}[admin]\nkeep_ended = '4s'\n"));
        let api = Api::local(world);
        api.create(json!({ "name": "task", "ttl": "1s" }));
        let show = || api.call("GET /v1/sessions/task?ended=true", Value::Null);
        until("the session to expire", || (show().1["outcome"] == "expired").then_some(()));
        until("the session to go", || (show().0 == 404).then_some(()));
    });
}

#[test]
fn a_named_budget_spans_profiles_and_renews_with_its_period() {
    isolated(|world| {
        let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        if !have(&library) {
            return;
        }
        model_using(world, 1000);
        configure(world, &profiles("money = 2\nper = 'hour'"));
        // The gateway's clock starts a minute into an hour that is past, so that its certificates are valid.
        let serve_hours_ago = |hours: u64| {
            let offset = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() % 3600 + hours * 3600 - 60;
            let mut serve = world.keyweir(&["serve", "-c", "../keyweir.toml"]);
            serve.env("LD_PRELOAD", &library).env("FAKETIME", format!("-{offset}")).env("DONT_FAKE_MONOTONIC", "1");
            let gateway = serve.background();
            until("the gateway", || (world.keyweir(&["ready"]).finish().code == 0).then_some(()));
            gateway
        };
        let gateway = serve_hours_ago(3);
        let api = Api::local(world);
        let [a, b, c] = ["a", "b", "c"].map(|name| api.create(json!({ "name": name, "profile": name })));
        assert_eq!([a.ask("m"), b.ask("m"), a.ask("m"), b.ask("m"), c.ask("m")], ["200", "200", SPENT, SPENT, "200"]);
        assert_has(&a.sh(MESSAGE), "`budgets.team` has no money left; it renews at 20");
        let team = &api.get("/v1/budgets")[0];
        assert_eq!((&team["spent"]["money"], &team["profiles"]), (&json!(2.0), &json!(["a", "b"])));
        assert!(metric_lines(&api).contains(&r#"keyweir_budget_spent{budget="team",unit="money"} 2.0"#.into()));
        assert_has(&world.keyweir(&["budgets"]).finish().ok(), "2 of 2");
        drop(gateway);

        let _gateway = serve_hours_ago(1);
        assert_eq!(a.ask("m"), "200");
        until("the charge", || (api.get("/v1/budgets")[0]["spent"]["money"] == 1.0).then_some(()));
        let history = api.get("/v1/budgets")[0]["history"].as_array().unwrap().clone();
        let spent: Vec<_> = history.iter().filter_map(|period| period["spent"]["money"].as_f64()).collect();
        assert_eq!(spent.into_iter().filter(|money| *money > 0.0).collect::<Vec<_>>(), [2.0, 1.0]);
    });
}
