//! The explicit proxy.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyweir_tests::*;
use serde_json::{Value, json};

use crate::{
    streams::{Canary, RELAY},
    ways::*,
};

struct Client(BufReader<TcpStream>);

impl Client {
    #[allow(clippy::disallowed_methods, reason = "this is a client")]
    fn new() -> Self {
        let stream = TcpStream::connect((ORIGIN, 3128)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(BufReader::new(stream))
    }

    /// Returns the reply's head. Only for requests whose reply has no body, or for the connection's last.
    fn ask(&mut self, line: &str, login: &str) -> String {
        let request =
            format!("{line} HTTP/1.1\r\nproxy-authorization: basic {}\r\n\r\n", BASE64_STANDARD.encode(login));
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
    }
}

fn login(session: &Value) -> String {
    session["proxy_url"].as_str().unwrap().trim_start_matches("http://").split('@').next().unwrap().into()
}

#[test]
fn both_kinds_take_connect_and_absolute_urls() {
    isolated(|world| {
        world.configure(&format!("{ANTHROPIC}{OPEN_SITE}{ALL_WAYS}"));
        let _gateway = world.serve();
        for way in [Way::Socket, Way::Login] {
            let mut workload = way.enter(world);
            let absolute =
                "http://site.test/ --request-target https://api.anthropic.com/v1/models -H host:api.anthropic.com";
            let keyed = format!("{absolute} -H \"x-api-key: $ANTHROPIC_API_KEY\"");
            for request in ["https://site.test/", "http://site.test/a?b", "-p http://site.test/", &keyed] {
                assert_eq!(workload.verdict(request), "200", "{way:?} {request}");
            }
            assert_eq!(workload.verdict("--proxy-anyauth https://site.test/"), "200");
            let seen = world.origin.drain();
            assert_eq!((&*seen[1].target, seen[3].header("x-api-key")), ("/a?b", ANTHROPIC_KEY));
            assert!(seen.iter().all(|seen| !seen.headers.keys().any(|name| name.as_str().starts_with("proxy-"))));
        }
    });
}

#[test]
fn a_wrong_login_is_refused_and_audited() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        let _gateway = world.serve();
        let (one, two) = (login(&create(world, "one", &[])), login(&create(world, "two", &[])));
        for wrong in ["", "one", "one:", &one[..one.len() - 1], &two.replace("two:", "one:"), "missing:x"] {
            for line in ["CONNECT site.test:443", "GET http://site.test/"] {
                let head = Client::new().ask(line, wrong);
                assert!(head.starts_with("HTTP/1.1 407") && head.contains("proxy-authenticate: Basic"), "{head}");
                let id = head.lines().find_map(|line| line.strip_prefix("x-keyweir-id: ")).unwrap();
                world.record(json!({ "reason": "unknown_session", "id": id }));
            }
        }
        assert_eq!(world.origin.connections(), 0);
        world.record(json!({ "reason": "unknown_session", "source": "127.0.0.1" }));

        let mut client = Client::new();
        for (login, status) in [(&*one, "200"), ("", "407"), (&two, "407"), (&one, "200")] {
            assert_eq!(&client.ask("HEAD http://site.test/", login)[9..12], status, "a connection has one session");
        }
    });
}

#[test]
fn a_session_with_no_way_in_is_told_of_the_missing_proxy() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        let _gateway = world.serve();
        let created = host(world, "keyweir session create task");
        assert_has(&created, "the gateway has no `[listen] proxy`; use `keyweir run --attach task`");
        host(world, "keyweir run --attach task -- curl -sf https://site.test/");
        assert!(!host(world, "keyweir session create other --socket other.sock").contains("--attach"));
    });
}

#[test]
fn a_target_that_is_no_host_and_port_is_refused() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        let _gateway = world.serve();
        let login = login(&create(world, "task", &[]));
        for line in [
            "CONNECT site.test",
            "CONNECT site.test:99999",
            "CONNECT a@site.test:443",
            "CONNECT /",
            "GET /",
            "GET ftp://site.test/",
            "GET http://a@site.test/",
        ] {
            let head = Client::new().ask(line, &login);
            assert!(head.starts_with("HTTP/1.1 400"), "{line}: {head}");
        }
        assert_eq!(world.origin.connections(), 0);
    });
}

#[test]
fn a_tunnel_leads_only_to_the_host_that_it_names() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        let _gateway = world.serve();
        let mut workload = Way::Login.enter(world);
        for (tunnel, host) in [("site.test", "unlisted.test"), ("unlisted.test", "site.test")] {
            assert_eq!(workload.verdict(&format!("--connect-to ::{tunnel}: https://{host}/")), "host_mismatch");
        }
        assert_eq!(world.origin.connections(), 0);
    });
}

#[test]
fn open_tunnels_count_against_the_sessions_limit_and_silent_strangers_are_sent_away() {
    isolated(|world| {
        world.configure(&format!("{RELAY}{ALL_WAYS}[limits]\nconnections_per_session = 2\nhandshake = '3s'"));
        let (_gateway, _database, mut silent) = (world.serve(), Canary::start(7000), Client::new());
        let (busy, other) = (login(&create(world, "busy", &[])), login(&create(world, "other", &[])));
        let tunnel = |login| {
            let mut client = Client::new();
            (client.ask("CONNECT relay.test:7000", login)[9..12].to_owned(), client)
        };
        let open = [tunnel(&busy), tunnel(&busy), tunnel(&busy), tunnel(&other)];
        assert_eq!(open.each_ref().map(|(status, _)| &**status), ["200", "200", "429", "200"]);
        drop(open);
        until("a free slot", || (tunnel(&busy).0 == "200").then_some(()));
        assert_eq!(silent.0.read(&mut [0]).unwrap(), 0);
    });
}
