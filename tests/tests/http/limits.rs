//! `[limits]`, with small settings. The defaults are tested as values, with the configuration.

use keyweir_tests::{feed::streamed, origin::stream, *};
use serde_json::json;
use tokio::join;

use crate::{client::*, servers::*};

fn message_of(length: usize) -> String {
    format!("{{\"model\":\"m\"}}{}", " ".repeat(length - 13))
}

#[test]
fn body_and_json_depth() {
    isolated(|world| {
        session(world, &format!("{ANTHROPIC}{OPEN_SITE}[limits]\nbody = '4KiB'\njson_depth = 8"), async |workload| {
            for version in [H1, H2] {
                let mut client = workload.client("api.anthropic.com", version).await;
                for (length, verdict) in [(4096, "200"), (4097, "413 too_large")] {
                    assert_eq!(client.send("POST /v1/messages", &[], message_of(length)).await.verdict(), verdict);
                    let (mut feed, body) = streamed();
                    feed.send_data(message_of(length).into()).await.unwrap();
                    drop(feed);
                    assert_eq!(
                        Answer::read(client.start("POST /v1/messages", &[], body).await).await.verdict(),
                        verdict
                    );
                }
                let nested =
                    |depth: usize| format!("{{\"metadata\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
                assert_eq!(client.send("POST /v1/messages", &[], nested(8)).await.verdict(), "200");
                let answer = client.send("POST /v1/messages", &[], nested(9)).await;
                assert!(answer.status == 413 && answer.text().contains("json_depth"), "{answer:?}");
            }
            world.record(json!({ "reason": "too_large", "rule": "limits.body" }));
            let mut uninspected = workload.client("site.test", H1).await;
            assert_eq!(uninspected.send("POST /", &[], message_of(100_000)).await.status, 200);
        });
    });
}

#[test]
fn bodies_held_at_once() {
    isolated(|world| {
        for limit in ["bodies_per_session", "bodies_total"] {
            session(world, &format!("{ANTHROPIC}[limits]\nbody = '4KiB'\n{limit} = '8KiB'"), async |workload| {
                let client = workload.client("api.anthropic.com", H2).await;
                let (mut feeds, mut uploads) = (Vec::new(), tokio::task::JoinSet::new());
                for _ in 0..3 {
                    let ((mut feed, body), mut client) = (streamed(), client.share());
                    feed.send_data(message_of(4000).into()).await.unwrap();
                    feeds.push(feed);
                    uploads
                        .spawn(async move { Answer::read(client.start("POST /v1/messages", &[], body).await).await });
                }
                let first = uploads.join_next().await.unwrap().unwrap();
                assert_eq!(first.verdict(), "429 rate_limited");
                assert!(first.text().contains(limit) && first.headers.contains_key("retry-after"), "{first:?}");
                drop(feeds);
                assert!(uploads.join_all().await.iter().any(|answer| answer.status == 200));
                for _ in 0..4 {
                    assert_eq!(client.share().send("POST /v1/messages", &[], message_of(4000)).await.status, 200);
                }
            });
        }
    });
}

#[test]
fn headers() {
    isolated(|world| {
        session(world, &format!("{OPEN_SITE}[limits]\nheaders = '8KiB'"), async |workload| {
            for version in [H1, H2] {
                for (length, status) in [(7000, 200), (9000, 431)] {
                    let mut client = workload.client("site.test", version).await;
                    assert_eq!(client.send("GET /", &[("x-long", &"a".repeat(length))], "").await.status, status);
                }
            }
            assert_eq!(world.origin.seen().len(), 2);
            world.record(json!({ "event": "connection", "reason": "too_large" }));
        });
    });
}

#[test]
fn connections_and_requests_per_session() {
    isolated(|world| {
        let (feeds, mut opened) = tokio::sync::mpsc::unbounded_channel();
        world.origin.route("/open", move |_| {
            let (feed, reply) = stream(&[]);
            feeds.send(feed).unwrap();
            async { reply }
        });
        let limits = "[limits]\nconnections_per_session = 2\nrequests_per_session = 1";
        session(world, &format!("{OPEN_SITE}{limits}"), async |workload| {
            let (mut first, mut second) =
                (workload.client("site.test", H2).await, workload.client("site.test", H1).await);
            assert_eq!(read_rest(&mut workload.tcp("site.test", 443)).await, "");
            world.record(json!({ "event": "connection", "reason": "too_many_connections" }));

            let reply = first.start("GET /open", &[], whole("")).await;
            assert_eq!(second.get("/").await.verdict(), "429 rate_limited");
            drop(opened.recv().await);
            Answer::read(reply).await;
            assert_eq!(second.get("/").await.verdict(), "200");

            drop(second);
            until("a free place", || (workload.shell.lock().sh("curl -sf https://site.test").code == 0).then_some(()));
        });
    });
}

#[test]
fn handshake_ends_unfinished_connections_and_no_others() {
    isolated(|world| {
        session(world, &format!("{OPEN_SITE}[limits]\nhandshake = '4s'"), async |workload| {
            let mut established = workload.client("site.test", H1).await;
            established.get("/").await;
            let (mut silent, mut begun) = (workload.tcp("silent.site.test", 443), workload.tcp("begun.site.test", 443));
            write(&mut begun, [0x16, 3, 1]).await;
            let mut unasking = workload.tls("unasking.site.test", H1).await;
            write(&mut unasking, "GET / HT").await;
            join!(read_rest(&mut silent), read_rest(&mut begun), read_rest(&mut unasking));
            for host in ["begun.site.test", "unasking.site.test"] {
                world.record(json!({ "event": "connection", "host": host, "reason": "handshake_failed" }));
            }
            assert_eq!(established.get("/").await.status, 200);
        });
    });
}

#[test]
fn connect_ends_the_wait_for_an_origins_handshake() {
    isolated(|world| {
        session(world, &format!("{SCRIPTED}[limits]\nconnect = '3s'"), async |workload| {
            let _never_accepts = Scripted::start(world, "h2").await;
            let answer = workload.scripted_client(H2).await.get("/").await;
            assert_eq!(answer.verdict(), "504 upstream_timeout");
            assert!(answer.text().contains("[limits] connect"));
        });
    });
}

#[test]
fn first_byte_ends_the_wait_for_a_reply_but_not_a_quiet_stream() {
    isolated(|world| {
        let (feeds, mut opened) = tokio::sync::mpsc::unbounded_channel();
        world.origin.route("/never", |_| std::future::pending());
        world.origin.route("/quiet", move |_| {
            let (feed, reply) = stream(&[]);
            feeds.send(feed).unwrap();
            async { reply }
        });
        session(world, &format!("{OPEN_SITE}[limits]\nfirst_byte = '3s'"), async |workload| {
            let mut client = workload.client("site.test", H2).await;
            let mut quiet = client.start("GET /quiet", &[], whole("")).await;
            let answer = client.send("POST /never", &[], "body").await;
            assert_eq!(answer.verdict(), "504 upstream_timeout");
            assert!(answer.text().contains("[limits] first_byte"));
            opened.recv().await.unwrap().send_data("late".into()).await.unwrap();
            assert_eq!(next_bytes(quiet.body_mut(), 4).await, b"late");
        });
    });
}

#[test]
fn drain_ends_the_wait_for_open_requests_when_serve_stops() {
    isolated(|world| {
        world.origin.route("/never", |_| std::future::pending());
        world.configure(&format!("{OPEN_SITE}[listen]\nproxy = '127.0.0.1:3128'\n[limits]\ndrain = '200ms'"));
        let mut gateway = world.serve();
        let made = world.keyweir(&["session", "create", "a", "--json"]).finish().ok();
        let made: serde_json::Value = serde_json::from_str(&made).unwrap();
        let proxy = made["proxy_url"].as_str().unwrap();
        let mut curl = world.command("curl").args(["-s", "-x", proxy, "http://site.test/never"]).background();
        until("the request", || world.origin.seen().pop());
        gateway.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!(gateway.wait(), 0);
        assert_ne!(curl.wait(), 0);
    });
}
