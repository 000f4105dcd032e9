//! A record names the party that ended a request.

use super::*;

/// A reply that sends one piece and then stays open.
fn endless_reply(world: &World) {
    world.origin.route("/endless", |_| {
        let (mut feed, reply) = stream(&SSE);
        tokio::spawn(async move {
            let _ = feed.send_data("data: 1\n\n".into()).await;
            std::future::pending::<()>().await;
        });
        std::future::ready(reply)
    });
}

#[test]
fn a_client_that_leaves_in_an_upload_is_not_taken_for_a_failing_origin() {
    isolated(|world| {
        let _gateway = serve(world, &format!("{ANTHROPIC}{OPEN_SITE}"));
        let session = Served::create(world, "task", &[]);
        let half =
            |host: &str, path: &str| format!("POST {path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: 9\r\n\r\n{{");
        finish(world, async {
            let mut streamed = session.tls("site.test", H1).await;
            write(&mut streamed, half("site.test", "/")).await;
            world.record(json!({ "event": "request", "decision": "allow" }));
            drop(streamed);
            let response = world.record(json!({ "event": "response" }));
            assert_eq!((&response["outcome"], &response["reason"]), (&json!("client_closed"), &Value::Null));

            // A close with the TLS ticket unread would be a reset, which may overtake the request.
            let mut held = session.tls(HOST, H1).await;
            write(&mut held, half(HOST, "/v1/messages")).await;
            tokio::io::AsyncWriteExt::shutdown(&mut held).await.unwrap();
            world.record(json!({ "event": "request", "host": HOST, "reason": "client_closed" }));
        });
        assert_eq!(world.audit(json!({ "reason": "upstream_connect" })), [] as [Value; 0]);
    });
}

#[test]
fn a_stream_that_the_gateway_cuts_says_why() {
    isolated(|world| {
        endless_reply(world);
        let gateway = serve(world, &format!("{OPEN_SITE}[limits]\ndrain = '100ms'\n"));
        let mut open = Vec::new();
        for (name, options) in [("revoked", &[][..]), ("gateway_stopped", &[]), ("expired", &["--ttl", "8s"])] {
            let session = Served::create(world, name, options);
            finish(world, async {
                for version in [H1, H2] {
                    let mut client = session.client("site.test", version).await;
                    open.push((client.start("GET /endless", &[], whole("")).await, client));
                }
            });
        }
        world.keyweir(&["session", "revoke", "revoked"]).finish().ok();
        world.record(json!({ "event": "session", "outcome": "expired" }));
        stop(gateway);
        let responses = world.audit(json!({ "event": "response" }));
        assert_eq!(responses.len(), 6);
        assert!(responses.iter().all(|record| record["outcome"] == record["session"]), "{responses:#?}");
    });
}

#[test]
fn a_session_that_only_warns_says_so_in_its_record() {
    isolated(|world| {
        let _gateway = serve(world, OPEN_SITE);
        Served::create(world, "task", &["--warn"]);
        world.record(json!({ "event": "session", "outcome": "started", "warn": true }));
    });
}
