//! What is allowed arrives as it was sent, in every pairing of HTTP/1.1 and HTTP/2.

use std::{
    hash::{DefaultHasher, Hasher},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use keyweir_tests::{
    feed::{Feed, streamed},
    origin::{reply, stream},
    *,
};
use serde_json::json;
use tokio::{io::AsyncWriteExt, sync::mpsc};

use crate::{client::*, servers::*};

/// The client's version, the host, and the version that its origin speaks.
const PAIRINGS: [(Version, &str, Version); 4] =
    [(H1, "h1.keyed.test", H1), (H1, "keyed.test", H2), (H2, "h1.keyed.test", H1), (H2, "keyed.test", H2)];

fn fields(name: &'static str, value: &str) -> HeaderMap {
    HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
}

#[test]
fn requests_and_replies_cross_every_pairing() {
    isolated(|world| {
        let headers = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("alt-svc", "h3=\":443\"")];
        world.origin.route("/@scope%2fName", move |seen| async move { reply(201, &headers, seen.body) });
        session(world, KEYED, async |workload| {
            for (version, host, upstream) in PAIRINGS {
                let headers = [("x-twice", "1"), ("x-twice", "2"), ("proxy-authorization", "Basic eDp5")];
                let mut client = workload.client(host, version).await;
                let answer = client.send("PATCH /@scope%2fName?a=%20+&a", &headers, &b"\0\xff\r\n"[..]).await;
                assert_eq!((answer.status, &answer.body[..]), (201, &b"\0\xff\r\n"[..]));
                assert_eq!(Vec::from_iter(answer.headers.get_all("set-cookie")), ["a=1", "b=2"]);
                assert!(!answer.headers.contains_key("alt-svc"));
                let seen = world.origin.drain().remove(0);
                assert_eq!((seen.version, &*seen.host, seen.method.as_str()), (upstream, host, "PATCH"));
                assert_eq!((&*seen.target, seen.header("content-length")), ("/@scope%2fName?a=%20+&a", "4"));
                assert_eq!(Vec::from_iter(seen.headers.get_all("x-twice")), ["1", "2"]);
                assert_eq!(seen.header("proxy-authorization"), "");
            }
        });
    });
}

#[test]
fn curl_gets_through_in_each_version_with_and_without_tls() {
    isolated(|world| {
        session(world, OPEN_SITE, async |workload| {
            for (arguments, version) in [
                ("--http2 https://site.test", "2"),
                ("--http1.1 https://site.test", "1.1"),
                ("--http1.0 --no-alpn https://site.test", "1"),
                ("--http1.0 -H Host: http://site.test", "1"),
                ("--http2 http://site.test", "1.1"),
                ("--http2-prior-knowledge http://site.test", "2"),
            ] {
                let out = workload.sh(&format!("curl -sS -w %{{http_version}} {arguments}"));
                assert_eq!(out, format!("{{\"ok\":true}}{version}"), "{arguments}");
            }
            let mut client = workload.client("h1.site.test", H2).await;
            client.send("GET /", &[("cookie", "a=1"), ("cookie", "b=2")], "").await;
            assert_eq!(world.origin.seen().last().unwrap().header("cookie"), "a=1; b=2");
        });
    });
}

#[test]
fn both_directions_stream_at_once_and_end_in_trailers() {
    isolated(|world| {
        world.origin.route_raw("/echo.Echo/Chat", |request| async move {
            assert_eq!(request.headers()["authorization"], format!("Bearer {OTHER_KEY}"));
            assert_eq!(request.headers()["te"], "trailers");
            let (mut feed, reply) = stream(&[("content-type", "application/grpc"), ("trailer", "grpc-status")]);
            tokio::spawn(async move {
                let mut body = request.into_body();
                while let Some(frame) = body.frame().await {
                    match frame.unwrap().into_data() {
                        Ok(message) => feed.send_data(message).await.unwrap(),
                        Err(frame) => {
                            let wanted = frame.trailers_ref().unwrap()["x-status"].to_str().unwrap();
                            feed.send_trailers(fields("grpc-status", wanted)).await.unwrap();
                        }
                    }
                }
            });
            reply
        });
        session(world, KEYED, async |workload| {
            let login = format!("Bearer {}", workload.variable("TOKEN"));
            let headers = [("authorization", &*login), ("te", "trailers"), ("trailer", "x-status")];
            for (version, host, _) in PAIRINGS {
                let (mut feed, body) = streamed();
                let mut client = workload.client(host, version).await;
                let mut reply = client.start("POST /echo.Echo/Chat", &headers, body).await;
                for turn in 0..3 {
                    let message = vec![0, 0, 0, 0, 1, turn];
                    feed.send_data(message.clone().into()).await.unwrap();
                    assert_eq!(next_bytes(reply.body_mut(), 6).await, message);
                }
                feed.send_trailers(fields("x-status", "7")).await.unwrap();
                drop(feed);
                assert_eq!(Answer::read(reply).await.trailers, fields("grpc-status", "7"), "{version:?} {host}");
            }
        });
    });
}

#[test]
fn trailers_follow_a_body_of_stated_length() {
    isolated(|world| {
        world.origin.route("/", |_| async {
            let (mut feed, reply) = stream(&[("content-length", "4"), ("trailer", "x-sum")]);
            feed.send_data("body".into()).await.unwrap();
            feed.send_trailers(fields("x-sum", "1")).await.unwrap();
            reply
        });
        session(world, OPEN_SITE, async |workload| {
            for version in [H1, H2] {
                let answer = workload.client("site.test", version).await.send("GET /", &[("te", "trailers")], "").await;
                assert_eq!((answer.text(), &answer.trailers), ("body", &fields("x-sum", "1")));
            }
        });
    });
}

#[test]
fn a_put_that_expects_continue_gets_one_final_status() {
    isolated(|world| {
        world.origin.route_raw("/full", |_| async { reply(507, &[], "no room") });
        session(world, &format!("{OPEN_SITE}deny = ['* /denied']"), async |workload| {
            let ask = async |host: &str, path: &str| {
                let mut stream = workload.tls(host, H1).await;
                let head = format!("PUT {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n");
                write(&mut stream, head + "expect: 100-continue\r\ncontent-length: 4\r\n\r\n").await;
                stream
            };
            for host in ["h1.site.test", "site.test"] {
                let mut stream = ask(host, "/room").await;
                assert_eq!(read_head(&mut stream).await, "HTTP/1.1 100 Continue\r\n\r\n");
                write(&mut stream, "data").await;
                let rest = read_rest(&mut stream).await;
                assert!(rest.starts_with("HTTP/1.1 200") && rest.matches("HTTP/1.1").count() == 1, "{rest}");
                assert_eq!(world.origin.drain()[0].body, "data");

                let rest = read_rest(&mut ask(host, "/full").await).await;
                let rest = rest.trim_start_matches("HTTP/1.1 100 Continue\r\n\r\n");
                assert!(rest.starts_with("HTTP/1.1 507") && rest.ends_with("\r\n\r\nno room"), "{rest}");

                let rest = read_rest(&mut ask(host, "/denied").await).await;
                assert!(rest.starts_with("HTTP/1.1 403") && rest.matches("HTTP/1.1").count() == 1, "{rest}");

                workload.sh("head -c 3000000 /dev/zero >large");
                for version in ["--http1.1", "--http2"] {
                    let put = format!("{version} -H 'expect: 100-continue' -T large https://{host}");
                    assert_eq!(workload.verdict(&format!("{put}/room")), "200");
                    assert_eq!(world.origin.drain()[0].body.len(), 3_000_000);
                }
            }
        });
    });
}

#[test]
fn replies_without_a_body_leave_the_connection_clean() {
    isolated(|world| {
        // A streamed reply ends in a frame of its own, as some HTTP/2 servers' empty ones do.
        world.origin.route("/204", |_| async {
            let (feed, mut reply) = stream(&[]);
            tokio::spawn(async move { drop(feed) });
            *reply.status_mut() = http::StatusCode::NO_CONTENT;
            reply
        });
        world.origin.route("/304", |_| async { reply(304, &[("etag", "\"1\""), ("content-encoding", "gzip")], "") });
        world.origin.route("/head", |_| async { reply(200, &[("content-length", "1234")], "") });
        session(world, KEYED, async |workload| {
            for host in ["h1.keyed.test", "keyed.test"] {
                let mut stream = workload.tls(host, H1).await;
                for (line, status) in [("HEAD /head", 200), ("GET /204", 204), ("GET /304", 304), ("HEAD /head", 200)] {
                    write(&mut stream, format!("{line} HTTP/1.1\r\nhost: {host}\r\n\r\n")).await;
                    let head = read_head(&mut stream).await;
                    assert!(head.starts_with(&format!("HTTP/1.1 {status}")) && !head.contains("chunked"), "{head}");
                    assert_eq!(head.contains("content-length: 1234"), status == 200, "{head}");
                }
                let mut client = workload.client(host, H2).await;
                assert_eq!(client.send("HEAD /head", &[], "").await.headers["content-length"], "1234");
                assert_eq!((client.get("/204").await.status, client.get("/304").await.status), (204, 304));
                assert_eq!(client.get("/").await.text(), "{\"ok\":true}");
            }
            until("16 records", || (world.audit(json!({ "event": "response" })).len() == 16).then_some(()));
            assert_eq!(world.audit(json!({ "outcome": "complete" })).len(), 16);
        });
    });
}

#[test]
fn each_event_arrives_before_the_next_is_sent() {
    isolated(|world| {
        let (feeds, mut opened) = mpsc::unbounded_channel();
        world.origin.route("/events", move |seen| {
            let (feed, reply) = stream(&[("content-type", seen.header("accept"))]);
            feeds.send(feed).unwrap();
            async { reply }
        });
        session(world, KEYED, async |workload| {
            let login = format!("Bearer {}", workload.variable("TOKEN"));
            for ((version, host, _), kind) in
                PAIRINGS.into_iter().flat_map(|pairing| [(pairing, "text/event-stream"), (pairing, "application/json")])
            {
                let mut client = workload.client(host, version).await;
                let mut reply =
                    client.start("GET /events", &[("authorization", &login), ("accept", kind)], whole("")).await;
                let mut feed = opened.recv().await.unwrap();
                for event in ["data: 1\n\n", "data: 2\n\n"] {
                    feed.send_data(event.into()).await.unwrap();
                    assert_eq!(next_bytes(reply.body_mut(), event.len()).await, event.as_bytes());
                }
            }
        });
    });
}

#[test]
fn a_stalled_upload_does_not_stop_the_other_streams() {
    isolated(|world| {
        let (requests, _unread) = mpsc::unbounded_channel();
        world.origin.route_raw("/stall", move |request| {
            requests.send(request).unwrap();
            std::future::pending()
        });
        session(world, OPEN_SITE, async |workload| {
            let mut client = workload.client("site.test", H2).await;
            let (mut other, (mut feed, body)) = (client.share(), streamed());
            tokio::spawn(async move { other.start("POST /stall", &[], body).await });
            for _ in 0..1024 {
                let piece = feed.send_data(vec![0; 64 << 10].into());
                if tokio::time::timeout(Duration::from_secs(1), piece).await.is_err() {
                    break;
                }
            }
            assert_eq!(client.send("POST /", &[], vec![0; 1 << 20]).await.status, 200);
        });
    });
}

#[test]
fn a_reply_may_end_with_its_connection_but_a_cut_one_is_an_error() {
    isolated(|world| {
        session(world, SCRIPTED, async |workload| {
            let origin = Scripted::start(world, "http/1.1").await;
            for (framing, is_whole) in [
                ("\r\nhalf", true),
                ("content-length: 8\r\n\r\nhalf", false),
                ("transfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n", false),
            ] {
                for version in [H1, H2] {
                    let mut client = workload.scripted_client(version).await;
                    let (mut reply, mut stream) = tokio::join!(client.start("GET /", &[], whole("")), async {
                        let mut stream = origin.accept().await;
                        read_head(&mut stream).await;
                        write(&mut stream, format!("HTTP/1.1 200 OK\r\n{framing}")).await;
                        stream
                    });
                    assert_eq!(next_bytes(reply.body_mut(), 4).await, b"half");
                    // With no `close_notify`.
                    stream.get_mut().0.shutdown().await.unwrap();
                    assert_eq!(reply.collect().await.is_ok(), is_whole, "{framing:?} {version:?}");
                }
            }
            world.record(json!({ "event": "response", "status": 200, "outcome": "upstream_failed", "bytes_down": 4 }));
        });
    });
}

/// Sends numbered blocks, so that a lost, repeated or moved one changes the hash that it returns.
async fn pour(mut feed: Feed, mebibytes: u64) -> u64 {
    let (mut hasher, pattern) = (DefaultHasher::new(), (0..1 << 20).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    for number in 0..mebibytes {
        let block = Bytes::from([&number.to_le_bytes(), &pattern[8..]].concat());
        hasher.write(&block);
        feed.send_data(block).await.unwrap();
    }
    hasher.finish()
}

async fn drink(mut body: Incoming) -> u64 {
    let mut hasher = DefaultHasher::new();
    // A reader that is late: a gateway without back pressure would fill up meanwhile.
    tokio::time::sleep(Duration::from_millis(500)).await;
    while let Some(frame) = body.frame().await {
        hasher.write(&frame.unwrap().into_data().unwrap());
    }
    hasher.finish()
}

fn carry_each_way(world: &World, mebibytes: u64, pairings: &[(Version, &str)]) {
    const CEILING_KIB: u64 = 64 << 10;
    let (hashes, mut sent) = mpsc::unbounded_channel();
    world.origin.route_raw("/up", |request| async { reply(200, &[], drink(request.into_body()).await.to_string()) });
    world.origin.route("/down", move |_| {
        let ((feed, reply), hashes) = (stream(&[]), hashes.clone());
        tokio::spawn(async move { hashes.send(pour(feed, mebibytes).await) });
        async { reply }
    });
    session(world, OPEN_SITE, async |workload| {
        for (version, host) in pairings {
            let (mut client, (feed, body)) = (workload.client(host, *version).await, streamed());
            let (reply, hash) = tokio::join!(client.start("PUT /up", &[], body), pour(feed, mebibytes));
            assert_eq!(Answer::read(reply).await.text(), hash.to_string());
            let hash = drink(client.start("GET /down", &[], whole("")).await.into_body()).await;
            assert_eq!(sent.recv().await, Some(hash));
        }
        world.record(json!({ "bytes_up": mebibytes << 20, "outcome": "complete" }));
        world.record(json!({ "bytes_down": mebibytes << 20, "outcome": "complete" }));
        let gateway = workload.shell.lock().process.child.id();
        let status = std::fs::read_to_string(format!("/proc/{gateway}/status")).unwrap();
        let kib =
            |field| status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap();
        // The pages of the program's own file do not count. A debug build has some 70 MB of them.
        let peak = kib("VmHWM:").saturating_sub(kib("RssFile:"));
        assert!(peak < CEILING_KIB, "{peak} KiB");
    });
}

#[test]
fn bodies_larger_than_the_gateways_memory_pass_each_way() {
    isolated(|world| carry_each_way(world, 128, &[(H1, "site.test"), (H2, "h1.site.test")]));
}

#[test]
#[ignore = "slow with a debug binary: `make test-large` runs it"]
fn a_gibibyte_passes_each_way() {
    isolated(|world| carry_each_way(world, 1024, &[(H1, "h1.site.test"), (H2, "site.test")]));
}

#[test]
fn a_client_gets_the_key_exchange_that_it_prefers() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        let mut workload = world.workload();
        for (groups, used) in [("X25519:P-384", "X25519"), ("P-256:P-384", "prime256v1"), ("P-384", "secp384r1")] {
            let said = workload.sh(&format!("openssl s_client -connect site.test:443 -groups {groups} -msg")).ok();
            let key = said.lines().find(|line| line.contains("Temp Key")).unwrap_or_default();
            assert_has(key, used);
            assert_eq!(said.matches("ClientHello").count(), 1, "{groups} needs no second hello");
        }
    });
}
