//! A budget is passed by one request at most, and no charge is lost.

use futures_util::future::join_all;

use super::*;

const BUDGET: &str = "[budget]\ntokens = 1000\n[providers.anthropic]\n";

/// Events that report 11 tokens of input and 1 of output, and then have 500 more that no count covers.
fn unfinished_reply() -> Vec<Value> {
    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 11, "output_tokens": 1 } } });
    let word = json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": "word" } });
    [vec![start], vec![word; 500]].concat()
}

#[test]
fn parallel_requests_pass_a_budget_by_one_request_at_most() {
    isolated(|world| {
        let gate = gated_model(world, 600);
        let _gateway = serve(world, BUDGET);
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let client = session.client(HOST, H2).await;
            let start = |mut client: Client| tokio::spawn(async move { ask(&mut client, 600).await.verdict() });
            let asked: Vec<_> = (0..100).map(|_| start(client.share())).collect();
            wait_for_requests(world, 2);
            gate.open();
            let verdicts = join_all(asked).await;
            let count = |verdict| verdicts.iter().filter(|own| own.as_ref().unwrap() == verdict).count();
            assert_eq!((count("200"), count("403 budget_spent")), (2, 98));
        });
        assert_eq!(session.spent(), json!({ "tokens": 1200, "requests": 2, "money": 0.0 }));
    });
}

#[test]
fn a_request_that_only_reservations_hold_back_goes_when_they_are_released() {
    isolated(|world| {
        let gate = gated_model(world, 10);
        let _gateway = serve(world, BUDGET);
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let first = start_asking(&session, 5000).await;
            wait_for_requests(world, 1);
            // Nothing gives way, so this one waits its time and is told to come back.
            let held = ask(&mut session.client(HOST, H1).await, 5000).await;
            assert_eq!(held.verdict(), "429 rate_limited");
            assert!(held.text().contains("reserved") && held.headers.contains_key("retry-after"));
            let second = start_asking(&session, 5000).await;
            gate.open();
            assert_eq!([first.await.unwrap().status, second.await.unwrap().status], [200, 200]);
        });
        assert_eq!(session.spent()["tokens"], 20);
    });
}

#[test]
fn output_that_a_client_got_before_it_hung_up_is_charged() {
    isolated(|world| {
        let events = sse(&unfinished_reply());
        let length = events.len();
        world.origin.route("/v1/messages", move |_| {
            let ((mut feed, reply), events) = (stream(&SSE), events.clone());
            tokio::spawn(async move {
                feed.send_data(events.into()).await.unwrap();
                std::future::pending::<()>().await;
            });
            std::future::ready(reply)
        });
        let _gateway = serve(world, BUDGET);
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let mut client = session.client(HOST, H2).await;
            let mut reply = client.start("POST /v1/messages", &[], whole(r#"{"model":"m","max_tokens":900}"#)).await;
            next_bytes(reply.body_mut(), length).await;
        });
        world.record(json!({ "event": "response", "outcome": "client_closed" }));
        assert_eq!(session.spent()["tokens"], 11 + 1 + 500);
    });
}

#[test]
fn output_before_an_error_in_mid_stream_is_charged() {
    isolated(|world| {
        let error = json!({ "type": "error", "error": { "type": "overloaded_error" } });
        let events = sse(&[unfinished_reply(), vec![error]].concat());
        world.origin.route("/v1/messages", move |_| std::future::ready(reply(200, &SSE, events.clone())));
        let _gateway = serve(world, BUDGET);
        let session = Served::create(world, "task", &[]);
        finish(world, async { assert_eq!(ask(&mut session.client(HOST, H2).await, 900).await.status, 200) });
        assert_eq!(session.spent()["tokens"], 11 + 1 + 500);
    });
}

#[test]
fn a_request_that_has_left_is_charged_though_the_gateway_answers_with_its_own_error() {
    isolated(|world| {
        world.origin.route("/v1/messages", |seen| async move {
            match seen.json()["max_tokens"].as_u64().unwrap() {
                1 => json_reply(529, &json!({ "type": "error", "error": {} })),
                2 => reply(200, &[("content-encoding", "unknown")], "unreadable"),
                3 => reply(529, &[("content-encoding", "unknown")], "unreadable"),
                _ => std::future::pending().await,
            }
        });
        for (case, status, is_charged) in [(1, 529, false), (2, 502, true), (3, 502, false), (4, 504, true)] {
            let patience = if status == 504 { "3s" } else { "5m" };
            let _gateway = serve(world, &format!("[limits]\nfirst_byte = '{patience}'\n{BUDGET}"));
            let session = Served::create(world, &format!("task-{case}"), &[]);
            finish(world, async { assert_eq!(ask(&mut session.client(HOST, H2).await, case).await.status, status) });
            world.record(json!({ "event": "response", "session": format!("task-{case}") }));
            let estimate = world.origin.seen()[0].body.len() / 4;
            assert_eq!(session.spent()["tokens"], if is_charged { estimate } else { 0 }, "{status}");
        }
    });
}

#[test]
fn a_request_that_got_401_is_not_charged_if_its_client_leaves_during_the_renewal() {
    isolated(|world| {
        world.origin.route("/v1/messages", |_| async { json_reply(401, &json!({})) });
        world.write("key.sh", "if [ -e asked ]; then touch renewing; sleep 20; fi; touch asked; echo made-up-key");
        let _gateway = serve(world, &format!("{BUDGET}secret = 'exec:sh key.sh'"));
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let mut client = session.client(HOST, H1).await;
            let key = session.details["env"]["ANTHROPIC_API_KEY"].as_str().unwrap().to_owned();
            let asking = tokio::spawn(async move {
                client.send("POST /v1/messages", &[("x-api-key", &key)], r#"{"model":"m","max_tokens":1}"#).await
            });
            until("the renewal", || world.path("renewing").exists().then_some(()));
            asking.abort();
        });
        world.record(json!({ "event": "response", "outcome": "client_closed" }));
        assert_eq!(session.spent()["tokens"], 0);
    });
}

#[test]
fn a_request_under_way_at_a_kill_is_charged_what_it_reserved() {
    isolated(|world| {
        let _gate = gated_model(world, 10);
        let gateway = serve(world, BUDGET);
        let session = Served::create(world, "task", &[]);
        finish(world, async { drop(start_asking(&session, 700).await) });
        wait_for_requests(world, 1);
        drop(gateway);
        let _gateway = world.serve();
        assert_eq!(session.spent()["tokens"], 700 + world.origin.seen()[0].body.len());
    });
}

#[test]
fn a_full_disk_loses_no_charge_and_has_a_reason_of_its_own() {
    isolated(|world| {
        let shell = |script: &str| world.command("sh").args(["-c", script]).finish();
        let mount = |path| format!("mkdir {path} && mount -t tmpfs -o size=2m,mode=700 none {path}");
        shell(&format!("{} && {}", mount("../state"), mount("../state/audit"))).ok();
        let gate = gated_model(world, 5000);
        let _gateway = serve(world, BUDGET);
        let (session, other) = (Served::create(world, "task", &[]), Served::create(world, "other", &[]));
        finish(world, async {
            let under_way = start_asking(&session, 5000).await;
            wait_for_requests(world, 1);
            shell("cat /dev/zero >../state/filler");
            gate.open();
            assert_eq!(under_way.await.unwrap().status, 200);
            assert_eq!(ask(&mut other.client(HOST, H1).await, 1).await.verdict(), "503 store_unavailable");
            let (status, why) = admin(world, "/readyz");
            assert!(status == 503 && why.contains("state database"), "{why}");

            shell("rm ../state/filler").ok();
            until("readiness", || (admin(world, "/readyz").0 == 200).then_some(()));
            assert_eq!(ask(&mut session.client(HOST, H1).await, 1).await.verdict(), "403 budget_spent");
        });
        assert_eq!(session.spent()["tokens"], 5000);
        shell("umount --lazy ../state").ok();
    });
}

#[test]
fn a_locked_database_stalls_no_other_session_and_loses_no_charge() {
    isolated(|world| {
        if !have("sqlite3") {
            return;
        }
        let gate = gated_model(world, 10);
        let profiles = "[profiles.counted]\nproviders = ['anthropic']\nbudget = { tokens = 100000 }\n\
                        [profiles.free]\nproviders = ['anthropic']\n";
        let _gateway = serve(world, profiles);
        let counted = Served::create(world, "counted", &["--profile", "counted"]);
        let free = Served::create(world, "free", &["--profile", "free"]);
        finish(world, async {
            let under_way = join_all((0..8).map(|_| start_asking(&counted, 10))).await;
            wait_for_requests(world, 8);
            let hold = ["../state/state.db", ".timeout 60000", "BEGIN IMMEDIATE", ".shell touch locked; read line"];
            let mut holder = world.command("sqlite3").args(hold).background();
            until("the lock", || world.path("home/locked").exists().then_some(()));
            gate.open();
            assert!(join_all(under_way).await.into_iter().all(|answer| answer.unwrap().status == 200));
            assert_eq!(ask(&mut free.client(HOST, H1).await, 10).await.status, 200);
            assert_eq!(admin(world, "/healthz").0, 200);
            holder.wait();
        });
        assert_eq!([counted.spent()["tokens"].clone(), free.spent()["tokens"].clone()], [80, 10]);
    });
}

#[test]
fn a_dearer_service_is_priced_or_refused_and_so_is_the_model_that_answered() {
    isolated(|world| {
        world.origin.route("/v1/messages", |seen| async move {
            let model = if seen.json()["fallbacks"] == "default" { "large" } else { "m" };
            let usage = json!({ "input_tokens": 0, "output_tokens": 1000, "cache_creation_input_tokens": 1000 });
            json_reply(200, &json!({ "model": model, "usage": usage }))
        });
        let prices = "[budget]\nmoney = 1000\n[prices]\nlarge = { input = 100, output = 500 }\n\
                      m = { input = 10, output = 50, cache_write = 12.5, surcharges = { fast = 6 } }\n";
        let _gateway = serve(world, &format!("{prices}{ANTHROPIC}[providers.openai]\nsecret = 'env:OTHER_KEY'"));
        let long_cache =
            json!([{ "type": "text", "text": "a", "cache_control": { "type": "ephemeral", "ttl": "1h" } }]);
        let cases = [
            (json!({ "model": "m", "service_tier": "standard_only" }), 0.0625),
            (json!({ "model": "m", "speed": "fast" }), 0.375),
            (json!({ "model": "m", "system": long_cache }), 0.07),
            (json!({ "model": "m", "messages": [{ "role": "user", "content": long_cache }] }), 0.07),
            (json!({ "model": "m", "fallbacks": "default" }), 0.6),
        ];
        finish(world, async {
            for (index, (body, cost)) in cases.iter().enumerate() {
                let session = Served::create(world, &format!("task-{index}"), &[]);
                let answer = session.client(HOST, H1).await.send("POST /v1/messages", &[], body.to_string()).await;
                assert_eq!((answer.status, session.spent()["money"].as_f64()), (200, Some(*cost)), "{body}");
            }
            let mut client = Served::find(world, "task-0").client("api.openai.com", H1).await;
            let answer = client.send("POST /v1/responses", &[], r#"{"model":"m","service_tier":"priority"}"#).await;
            assert_eq!(answer.verdict(), "403 budget_spent");
            assert!(answer.text().contains("surcharges = { priority = FACTOR }"), "{}", answer.text());
        });
    });
}

#[test]
fn reasoning_that_only_the_total_holds_is_counted_also_with_no_budget() {
    isolated(|world| {
        let usage = json!({ "prompt_tokens": 32, "completion_tokens": 9, "total_tokens": 135 });
        world
            .origin
            .route("/v1/chat/completions", move |_| std::future::ready(json_reply(200, &json!({ "usage": usage }))));
        let gateway = serve(world, "[providers.openai]\nsecret = 'env:OTHER_KEY'");
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let mut client = session.client("api.openai.com", H1).await;
            assert_eq!(client.send("POST /v1/chat/completions", &[], r#"{"model":"m"}"#).await.status, 200);
        });
        assert_eq!(world.record(json!({ "event": "response" }))["usage"], models::usage(32, 103, 0, 0));
        stop(gateway);
        let _gateway = world.serve();
        assert_eq!(session.spent(), json!({ "tokens": 135, "requests": 1, "money": 0.0 }));
    });
}
