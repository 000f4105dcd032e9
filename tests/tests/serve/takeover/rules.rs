//! What the gateway decides also holds for the connections of a retired process.

use keyweir_tests::{origin::json_reply, *};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{
    client::*,
    traffic::{echo_socket, echoes},
    *,
};
use crate::{
    streams::{Canary, RELAY},
    ways::*,
};

#[test]
fn revocation_reaches_every_retired_process() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let _feeds = streams(world);
        let mut first = world.serve();
        let [early, late, last] = ["early", "late", "last"].map(|name| Login::create(world, name, &[]));
        let (mut early_stream, mut early_idle) = (early.stream(), early.idle_site());
        let (mut late_in_first, mut last_socket) = (late.stream(), echo_socket(world, &last));

        let mut second = take_over(world);
        host(world, "keyweir session revoke early");
        assert!(early_idle.send("GET /revoked").and_then(|()| early_idle.answer()).is_err());
        early_stream.assert_cut();

        let mut late_in_second = late.stream();
        let mut third = take_over(world);
        host(world, "keyweir session revoke late; keyweir session create late");
        late_in_first.assert_cut();
        late_in_second.assert_cut();
        assert_eq!(second.wait(), 0);

        // A gateway that starts afresh finds the retired process too.
        third.signal(Signal::SIGTERM);
        assert_eq!(third.wait(), 0);
        let _fourth = world.serve();
        assert!(echoes(&mut last_socket));
        host(world, "keyweir session revoke last");
        assert!(!echoes(&mut last_socket));
        assert_eq!(first.wait(), 0);
        world.record(json!({ "event": "session", "session": "last", "outcome": "revoked" }));
        assert_eq!(world.audit(json!({ "event": "session", "outcome": "revoked" })).len(), 3);
        assert_eq!(world.audit(json!({ "event": "response", "outcome": "revoked" })).len(), 4);
    });
}

#[test]
fn expiry_cuts_a_retired_processs_stream_and_is_recorded_once() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let _feeds = streams(world);
        let mut old = world.serve();
        let mut stream = Login::create(world, "task", &["--ttl", "5s"]).stream();
        let _new = take_over(world);
        stream.assert_cut();
        assert_eq!(old.wait(), 0);
        world.record(json!({ "event": "response", "outcome": "expired" }));
        world.record(json!({ "event": "session", "outcome": "expired" }));
        assert_eq!(world.audit(json!({ "event": "session", "outcome": "expired" })).len(), 1);
    });
}

#[test]
fn both_processes_spend_from_one_budget() {
    isolated(|world| {
        world.configure(&format!("[budget]\nrequests = 2\n{ANTHROPIC}{PROXY}"));
        let usage = json!({ "usage": { "input_tokens": 100, "output_tokens": 20 } });
        world.origin.route("/v1/messages", move |_| std::future::ready(json_reply(200, &usage)));
        let mut old = world.serve();
        let session = create(world, "task", &[]);
        let (login, key) = (Login::of(&session), session["placeholders"]["ANTHROPIC_API_KEY"].as_str().unwrap());
        let connect = || Connection::new(login.tls("api.anthropic.com"));
        let ask = |mut connection: Connection<Tls>| {
            let head = format!("host: api.anthropic.com\r\nx-api-key: {key}\r\ncontent-type: application/json");
            let body = r#"{"model":"m"}"#;
            let request =
                format!("POST /v1/messages HTTP/1.1\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            connection.write(&request).unwrap();
            connection.answer().unwrap().verdict()
        };
        let [one, other] = [connect(), connect()];

        let _new = take_over(world);
        let verdicts = [ask(one), ask(connect()), ask(other), ask(connect())];
        assert_eq!(verdicts, ["200", "200", "budget_spent", "budget_spent"]);
        assert_eq!(old.wait(), 0);
        let shown: serde_json::Value = serde_json::from_str(&host(world, "keyweir session show task --json")).unwrap();
        assert_eq!([&shown["spent"]["requests"], &shown["spent"]["tokens"]], [2, 240]);
    });
}

#[test]
fn a_tightened_configuration_holds_for_the_connections_of_a_retired_process() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{RELAY}{PROXY}[sessions.standing]"));
        let (_relay, feeds) = (Canary::start(7000), streams(world));
        let mut old = world.serve();
        let login = Login::create(world, "task", &[]);
        let standing = Login::of(&serde_json::from_str(&host(world, "keyweir session show standing --json")).unwrap());
        let [mut denied, mut allowed, mut denied_later] = [(); 3].map(|()| login.idle_site());
        let (mut stream, mut socket) = (login.stream(), echo_socket(world, &login));
        let (feed, mut standing_stream) = (feeds.recv().unwrap(), standing.stream());
        let mut relay = Connection::new(login.tunnel("relay.test:7000"));
        assert_eq!(relay.line().unwrap(), "hello\n");

        world.configure(&format!("{OPEN_SITE}deny = ['* /secret']\n{PROXY}"));
        let _new = take_over(world);
        // What counts is what the gateway has loaded, and not what the file says by now.
        world.write("keyweir.toml", "half written [");
        assert_eq!(denied.ask("GET /secret").verdict(), "endpoint_not_allowed");
        assert_eq!(allowed.ask("GET /").verdict(), "200");
        relay.assert_cut();
        standing_stream.assert_cut();
        assert!(echoes(&mut socket));

        world.configure(PROXY);
        host(world, "keyweir reload");
        assert_eq!(denied_later.ask("GET /").verdict(), "host_not_allowed");
        until("the WebSocket to be cut", || (!echoes(&mut socket)).then_some(()));
        drop(feed);
        assert_eq!(stream.chunk().unwrap(), "");
        drop((stream, socket));
        assert_eq!(old.wait(), 0);
    });
}

#[test]
fn a_retired_process_that_cannot_use_the_new_configuration_only_finishes_its_replies() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let feeds = streams(world);
        let mut old = world.serve();
        let login = Login::create(world, "task", &[]);
        let (mut stream, mut socket) = (login.stream(), echo_socket(world, &login));

        // As with a key of a later release, only the new process can load this: its home has the file.
        world.write("other-home/limits.toml", "");
        world.configure(&format!("include = ['~/limits.toml']\n{OPEN_SITE}{PROXY}"));
        let _new = until_ready(takeover(world).env("HOME", world.path("other-home")).background());
        until("the WebSocket to be cut", || (!echoes(&mut socket)).then_some(()));
        until("the reason", || old.log().contains("cannot use the gateway's configuration").then_some(()));
        drop(feeds.recv().unwrap());
        assert_eq!(stream.chunk().unwrap(), "");
        drop(socket);
        assert_eq!(old.wait(), 0);
        login.idle_site();
    });
}
