//! What an approver is shown. None of it needs `[capture]`.

use super::*;

const ASK: &str = "[providers.site]\nhosts = ['site.test']\nask = ['* /**']\n";

fn approve(world: &World, request: &Value, options: &[&str]) {
    world.keyweir(&["approve", request["id"].as_str().unwrap()]).args(options).finish().ok();
}

#[test]
fn an_approver_sees_the_query_and_the_body_and_a_viewer_does_not() {
    isolated(|world| {
        let tokens = [
            token(world, "viewer", "viewer", ""),
            token(world, "oncall", "approver", ""),
            token(world, "stranger", "approver", "profiles = ['b']"),
        ];
        let profiles = "[profiles.a]\nproviders = ['site']\n[profiles.b]\nproviders = ['site']\n";
        let _gateway = serve(world, &[ASK, profiles, &tokens.concat()].concat());
        let task = Api::local(world).create(json!({ "name": "task", "profile": "a" }));
        let body = format!("amount=5\x1b[2J{}the end", ".".repeat(20_000));
        world.write("home/body", gzip(body.as_bytes()));
        let script = "curl -fs 'https://site.test/pay?to=acme' -H content-encoding:gzip --data-binary @body";
        let mut client = task.command(script).background();
        let request = waiting(world);
        let id = request["id"].as_str().unwrap();

        let [viewer, oncall, stranger] = ["viewer", "oncall", "stranger"].map(|name| Api::with_token(world, name));
        let listed = oncall.get("/v1/approvals")[0].take();
        assert_eq!((&listed["query"], &listed["body"]["truncated"]), (&json!("to=acme"), &json!(true)));
        let whole = oncall.get(&format!("/v1/approvals/{id}"))["body"].take();
        assert_eq!((&whole["text"], &whole["truncated"]), (&json!(body), &json!(false)));
        let seen = viewer.get("/v1/approvals")[0].take();
        assert!(seen["id"] == id && seen.get("body").is_none() && seen.get("query").is_none());
        assert_eq!([viewer, stranger].map(|api| api.status(&format!("GET /v1/approvals/{id}"))), [403, 404]);

        let list = world.keyweir(&["approvals"]).finish().ok();
        assert_all_in(&list, &["Query: to=acme", r"  | amount=5\u{1b}[2J", "TRUNCATED", "shows the whole body"]);
        assert_all_in(&world.keyweir(&["approvals", id]).finish().ok(), &["the end\n"]);
        approve(world, &request, &[]);
        assert_eq!((client.wait(), world.origin.seen()[0].body.to_vec()), (0, gzip(body.as_bytes())));
        assert_eq!(world.command("grep").args(["-rl", "to=acme", "../state"]).finish().out, "");
    });
}

#[test]
fn nobody_is_asked_before_a_chunked_upload_has_ended() {
    isolated(|world| {
        world.configure(ASK);
        let mut run = world
            .run()
            .args(["curl", "-fsv", "--expect100-timeout", "60", "--http1.1", "-T", "-", "https://site.test/"])
            .background();
        let mut input = run.child.stdin.take().unwrap();
        input.write_all(b"harmless").unwrap();
        until("the gateway to read the body", || run.log().contains("100 Continue").then_some(()));
        assert_eq!(world.keyweir(&["approvals", "--json"]).finish().ok(), "[]\n");
        input.write_all(b", and then not").unwrap();
        drop(input);

        let request = waiting(world);
        assert_eq!(request["body"]["text"], "harmless, and then not");
        approve(world, &request, &[]);
        assert_eq!((run.wait(), &world.origin.seen()[0].body[..]), (0, &b"harmless, and then not"[..]));
    });
}

#[test]
fn what_is_shown_is_the_body_after_stripping() {
    isolated(|world| {
        world.configure(&format!("{ANTHROPIC}ask = ['POST /v1/messages']"));
        let sent = json!({ "model": "m", "tools": [{ "type": "web_search_20250305", "name": "s" }] });
        world.write("home/body", sent.to_string());
        let mut run = world.run().args(["sh", "-c", &format!("BODY=@body; {MESSAGE}")]).background();
        let request = waiting(world);
        approve(world, &request, &[]);
        let shown = request["body"]["text"].as_str().unwrap();
        assert!(run.wait() == 0 && world.origin.seen()[0].body == shown && !shown.contains("web_search"));
    });
}

#[test]
fn a_body_too_large_to_show_is_refused_until_its_rule_is_approved_for_the_session() {
    isolated(|world| {
        let _gateway = serve(world, &format!("{ASK}[limits]\nbody = '64KiB'"));
        let task = Api::local(world).create(json!({ "name": "task" }));
        world.write("home/body", "x".repeat(100_000));
        let uploads = ["-T body https://site.test/", "-T - https://site.test/ <body"];
        assert_eq!(uploads.map(|upload| task.verdict(upload)), ["413 too_large"; 2]);
        assert_all_in(&task.sh("curl -s -T body https://site.test/"), &["shown the whole body", "[limits] body"]);
        assert!(world.audit(json!({ "event": "approval" })).is_empty() && world.origin.connections() == 0);

        let mut small = task.command("curl -fs https://site.test/").background();
        approve(world, &waiting(world), &["--session"]);
        assert_eq!(small.wait(), 0);
        assert_eq!(uploads.map(|upload| task.verdict(upload)), ["200"; 2]);
    });
}
