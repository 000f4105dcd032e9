//! What the gateway keeps and shows of a request that held a secret.

use super::*;

#[test]
fn the_value_is_in_no_record_refusal_capture_or_summary() {
    isolated(|world| {
        world.origin.route("/echo", |seen| async move { reply(200, &[("content-encoding", "gzip")], gzip(seen.body)) });
        world.write("home/packed", gzip(VALUE));
        let encoded = BASE64_STANDARD.encode(VALUE);
        let script = format!(
            "curl -s https://site.test/a/{VALUE}/b https://{VALUE}.site.test/ 'https://site.test/?k={encoded}' \
                https://{VALUE}.unlisted.test/{encoded} -H 'x-key: {VALUE}'
             curl -s https://site.test/ -H content-encoding:gzip --data-binary @packed
             curl -s https://site.test/ -d 'the first forty bytes end in: {VALUE}' -d {VALUE}
             curl -s https://site.test/echo -d 'key: {VALUE}' -o /dev/null"
        );
        for (action, decision) in [("refuse", "deny"), ("warn", "warn")] {
            world.configure(&leaks(world, &format!("action = '{action}'\n[capture]\nbodies = '50B'")));
            let done = world.sh(&script);
            assert_has(&done.err, "PAYMENTS_KEY");
            assert_lacks_value(&(done.out + &done.err));
            assert_eq!(details(world, decision).len(), 6);
        }
        assert_eq!(world.origin.seen().len(), 6);
        world.record(json!({ "path": "/a/[secret]/b", "rule": "leaks.files" }));
        assert_lacks_value(&json!(world.audit(json!({}))).to_string());
        let requests = world.audit(json!({ "event": "request" }));
        for id in requests.iter().map(|record| record["id"].as_str().unwrap()) {
            let shown = world.keyweir(&["audit", "show", id]).finish().ok();
            assert_has(&shown, "[secret]");
            assert_lacks_value(&shown);
        }
    });
}

#[test]
fn an_approver_is_not_asked_about_a_refused_request_and_is_not_shown_a_secret() {
    isolated(|world| {
        let asking = "[providers.asking]\nhosts = ['asking.test']\nask = ['* /**']";
        world.configure(&leaks(world, asking));
        let chunked = format!("curl -s https://asking.test/ --http1.1 -H transfer-encoding:chunked -d {VALUE}");
        assert_has(&world.sh(&chunked).ok(), "secret_in_request");

        world.configure(&leaks(world, &format!("action = 'warn'\n{asking}")));
        let script = format!("curl -fs 'https://asking.test/{VALUE}?k={VALUE}' -d 'amount=5&key={VALUE}'");
        let mut client = world.run().args(["sh", "-c", &script]).background();
        let waiting = until("a request to wait", || {
            serde_json::from_str::<Vec<Value>>(&world.keyweir(&["approvals", "--json"]).finish().out).ok()?.pop()
        });
        assert_has(waiting["body"]["text"].as_str().unwrap(), "amount=5&[secret]");
        assert_lacks_value(&waiting.to_string());
        world.keyweir(&["approve", waiting["id"].as_str().unwrap()]).finish().ok();
        assert_eq!(client.wait(), 0);
        assert_eq!(world.origin.seen()[0].body, format!("amount=5&key={VALUE}"));
    });
}

#[test]
fn explain_gives_the_same_verdict_and_prints_no_secret() {
    isolated(|world| {
        let explain = |url: &str, body: &str| {
            world.write("home/body", body);
            let done = world.keyweir(&["explain", "-c", "../keyweir.toml", "POST", url, "--body", "body"]).finish();
            assert_lacks_value(&done.out);
            done.out
        };
        world.write("keys/known_hosts", "");
        world.configure(&leaks(world, &format!("{KEYED}{}commands = ['uptime']", sshd::BOX)));
        assert_has(&explain("https://site.test/", VALUE), "the body holds the value of `PAYMENTS_KEY`");
        assert_has(&explain("https://site.test/", OTHER_KEY), "the secret of the provider `keyed`");
        assert_has(&explain(&format!("https://{VALUE}.test/{VALUE}"), ""), "host_not_allowed");
        let command = ["explain", "-c", "../keyweir.toml", "SSH", "ssh://box.test", &format!("mysql -p{VALUE}")];
        let refused = world.keyweir(&command).finish().out;
        assert_has(&refused, "command_not_allowed");
        assert_lacks_value(&refused);
        assert!(explain("https://site.test/", "harmless").starts_with("allow"));
        world.configure(&leaks(world, "action = 'warn'"));
        assert_has(&explain("https://site.test/", VALUE), "warning:   the body holds");
    });
}
