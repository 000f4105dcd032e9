//! A secret that comes back becomes the placeholder.

use std::{io::Write, sync::Arc};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use futures_util::{SinkExt, StreamExt};
use http::HeaderMap;
use hyper_util::rt::TokioIo;
use keyweir_tests::{
    feed::Feed,
    origin::{reply, stream},
    *,
};
use parking_lot::Mutex;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::derive_accept_key,
        protocol::{
            CloseFrame, Role,
            frame::{
                Frame,
                coding::{CloseCode, Data, OpCode},
            },
        },
    },
};

use crate::common::*;

const TEXT: (&str, &str) = ("content-type", "text/plain");

/// A session whose placeholder is as long as the secret, and that placeholder.
fn start(world: &World) -> (Shell, String) {
    world.configure(&with_secret("env:OTHER_KEY"));
    let mut workload = world.workload();
    let token = workload.sh("printf %s $TOKEN").ok();
    (workload, token)
}

/// The text in each form in which a server might repeat it.
fn echoes(text: &str) -> String {
    let in_url = |text: &str| text.replace('+', "%2B").replace('/', "%2F").replace('=', "%3D");
    let mut forms = vec![text.into(), in_url(text), text.replace('/', "\\/"), text.replace('=', "\\u003d")];
    for before in ["", "abc", "user:name:u:"] {
        let plain = format!("{before}{text}");
        forms.extend([BASE64_STANDARD.encode(&plain), BASE64_URL_SAFE_NO_PAD.encode(&plain)]);
    }
    forms.join(" ")
}

/// Routes `/me` to a reply that the test feeds. The result waits for the request.
fn fed(world: &World, headers: &'static [(&str, &str)]) -> impl Fn() -> Feed + use<> {
    let slot = Arc::new(Mutex::new(None));
    let filled = slot.clone();
    world.origin.route("/me", move |_| {
        let (feed, reply) = stream(headers);
        *filled.lock() = Some(feed);
        async { reply }
    });
    move || until("the request", || slot.lock().take())
}

#[test]
fn headers_bodies_and_trailers_are_scrubbed_byte_by_byte() {
    isolated(|world| {
        let (mut workload, token) = start(world);
        world.origin.route("/me", |_| async {
            let echo = echoes(OTHER_KEY);
            let (mut feed, reply) = stream(&[TEXT, ("x-head", &echo), ("trailer", "x-tail")]);
            tokio::spawn(async move {
                for byte in echo.bytes() {
                    feed.send_data(vec![byte].into()).await.unwrap();
                }
                let tail = HeaderMap::from_iter([("x-tail".parse().unwrap(), echo.parse().unwrap())]);
                feed.send_trailers(tail).await.unwrap();
            });
            reply
        });
        let clean = echoes(&token);
        for (host, version) in [("api.test", "--http2"), ("h1.api.test", "--http1.1")] {
            let call = format!("{} {version} -H 'te: trailers' -D head", CALL.replace("api.test", host));
            assert_eq!(workload.sh(&call).ok(), clean);
            let head = read(world, "home/head").replace("X-Tail", "x-tail");
            ["x-head", "x-tail"].iter().for_each(|name| assert_has(&head, &format!("{name}: {clean}\r\n")));
        }
    });
}

#[test]
fn compressed_replies_are_scrubbed_and_unreadable_ones_refused() {
    isolated(|world| {
        let (mut workload, token) = start(world);
        let echo = echoes(OTHER_KEY);
        let through = |mut writer: Box<dyn Write + '_>| writer.write_all(echo.as_bytes()).unwrap();
        let [mut gzip, mut deflate, mut br] = [(); 3].map(|()| Vec::new());
        through(Box::new(GzEncoder::new(&mut gzip, Compression::best())));
        through(Box::new(ZlibEncoder::new(&mut deflate, Compression::best())));
        through(Box::new(brotli::CompressorWriter::new(&mut br, 4096, 5, 22)));
        let zstd = zstd::encode_all(echo.as_bytes(), 3).unwrap();
        let mut fetch = |encoding: &'static str, body: &[u8]| {
            let body = Bytes::copy_from_slice(body);
            let answer = move |_| std::future::ready(reply(200, &[TEXT, ("content-encoding", encoding)], body.clone()));
            world.origin.route("/me", answer);
            workload.sh(&format!("{CALL} -H 'accept-encoding: gzip, compress, br'"))
        };
        for (encoding, body) in [("gzip", &gzip), ("deflate", &deflate), ("br", &br), ("zstd", &zstd)] {
            assert_eq!(fetch(encoding, body).ok(), echoes(&token), "{encoding}");
        }
        assert_eq!(world.origin.seen()[0].header("accept-encoding"), "gzip, br");
        for encoding in ["compress", "gzip, br"] {
            assert_has(&fetch(encoding, echo.as_bytes()).ok(), "unreadable_reply");
        }
        let mislabelled = fetch("gzip", echo.as_bytes());
        assert!(mislabelled.code != 0 && mislabelled.out.is_empty(), "{mislabelled:?}");
    });
}

#[test]
fn compression_inside_a_body_is_not_offered_and_is_refused_in_an_unknown_framing() {
    isolated(|world| {
        let (mut workload, _) = start(world);
        for (offer, announced) in
            [("grpc-accept-encoding", "grpc-encoding"), ("connect-accept-encoding", "connect-content-encoding")]
        {
            for (encoding, expected) in [("identity", "a message"), ("gzip", "unreadable_reply")] {
                world.origin.route("/me", move |_| async move { reply(200, &[(announced, encoding)], "a message") });
                let call = format!("{CALL} -H '{offer}: gzip' -H 'accept-charset: utf-16'");
                assert_has(&workload.sh(&call).ok(), expected);
                let seen = world.origin.drain().remove(0);
                assert_eq!((seen.header(offer), seen.header("accept-charset")), ("identity", ""));
            }
        }
    });
}

#[test]
fn a_cookie_that_the_secret_earns_is_kept_from_the_workload() {
    isolated(|world| {
        world.configure(&format!("{}own_credentials = ['GET /own']", with_secret("env:OTHER_KEY")));
        world.origin.route("*", |_| async { reply(200, &[("set-cookie", "visit=earned")], "") });
        let mut workload = world.workload();
        assert!(!workload.sh(&format!("{CALL} -i")).ok().contains("earned"));
        assert_has(&workload.sh(&format!("{} -i", CALL.replace("/me", "/own"))).ok(), "visit=earned");
    });
}

#[test]
fn only_what_could_begin_a_secret_is_held_back() {
    isolated(|world| {
        let (mut workload, token) = start(world);
        let (start, rest) = OTHER_KEY.split_at(9);
        for (file, compressed) in [("plain", false), ("packed", true)] {
            let next = fed(world, if compressed { &[TEXT, ("content-encoding", "gzip")] } else { &[TEXT] });
            workload.sh(&format!("{CALL} -N >{file} 2>&1 &")).ok();
            let (mut feed, mut packer) = (next(), GzEncoder::new(Vec::new(), Compression::fast()));
            let mut expected = String::new();
            for (piece, shown) in [
                ("data: 1\n\n", "data: 1\n\n"),
                (&format!("[{start}"), "["),
                (&format!("{rest},"), &format!("{token},")),
                (start, ""),
                ("]", &format!("{start}]")),
            ] {
                packer.write_all(piece.as_bytes()).and_then(|()| packer.flush()).unwrap();
                let packed = std::mem::take(packer.get_mut());
                world.runtime.block_on(feed.send_data(if compressed { packed } else { piece.into() }.into())).unwrap();
                expected += shown;
                until(&expected, || (read(world, &format!("home/{file}")) == expected).then_some(()));
            }
        }
    });
}

#[test]
fn a_placeholder_of_another_length_keeps_the_reply_well_framed() {
    isolated(|world| {
        world.configure(&format!("{}placeholder = 'short-{{hex:16}}'", with_secret("env:OTHER_KEY")));
        let mut workload = world.workload();
        let token = workload.sh("printf %s $TOKEN").ok();
        for (kind, expected) in [("application/json", token.clone()), ("image/png", format!("{token:x<34}"))] {
            world.origin.route("/me", move |_| async move { reply(200, &[("content-type", kind)], OTHER_KEY) });
            assert_eq!(workload.sh(&format!("{CALL} --http1.1")).ok(), expected);
        }
    });
}

#[test]
fn a_slow_reply_is_scrubbed_of_a_value_that_has_since_been_rotated_many_times() {
    isolated(|world| {
        world.configure(&with_secret("file:keys/value"));
        world.write("keys/value", "first-madeUp-value");
        let go = Arc::new(tokio::sync::Notify::new());
        let waiting = go.clone();
        world.origin.route("/slow", move |seen| {
            let go = waiting.clone();
            async move {
                go.notified().await;
                reply(200, &[], seen.header("authorization").to_owned())
            }
        });
        let mut workload = world.workload();
        workload.sh(&format!("{} >slow &", CALL.replace("/me", "/slow"))).ok();
        until("the request", || world.origin.seen().pop());
        for round in 1..8 {
            world.write("keys/value", "later-madeUp".repeat(round));
            assert_eq!(arrives(world, &mut workload).unwrap(), "later-madeUp".repeat(round));
        }
        go.notify_one();
        let echo = until("the reply", || Some(read(world, "home/slow")).filter(|text| !text.is_empty()));
        assert_eq!(echo, workload.sh("printf 'Bearer %s' $TOKEN").ok());
    });
}

#[test]
fn the_password_of_a_whole_basic_login_is_scrubbed_alone() {
    isolated(|world| {
        world.write("keys/value", "robot:madeUp-password");
        world.configure(&format!("{}always_inject = true", with_secret("file:keys/value").replace("bearer", "basic")));
        world.origin.route("/me", |_| async { reply(200, &[], "madeUp-password") });
        world.sh(r#"test "$(curl -sS https://api.test/me)" = "$TOKEN""#).ok();
        let login = BASE64_STANDARD.encode("robot:madeUp-password");
        assert_eq!(world.origin.seen()[0].header("authorization"), format!("Basic {login}"));
    });
}

#[test]
fn a_header_named_after_the_secret_is_dropped() {
    isolated(|world| {
        world.write("keys/value", "first-madeUp-value");
        world.configure(&with_secret("file:keys/value"));
        world.origin.route("/me", |_| async { reply(200, &[("x-first-madeUp-value", "1"), ("x-other", "2")], "") });
        let head = world.sh(&format!("{CALL} -i")).ok();
        assert!(head.contains("x-other") && !head.contains("madeup"), "{head}");
    });
}

#[test]
fn trace_is_refused_also_behind_another_method() {
    isolated(|world| {
        let (mut workload, _) = start(world);
        for options in ["-X TRACE", "-X trace", "-X TRACK", "-X POST -H 'x-http-method-override: TRACE'"] {
            assert_has(&workload.sh(&format!("{CALL} {options}")).ok(), "endpoint_not_allowed");
        }
        assert_eq!(world.origin.seen().len(), 0);
    });
}

#[test]
fn websocket_messages_are_scrubbed() {
    isolated(|world| {
        let Some(python) = python() else { return };
        let (mut workload, token) = start(world);
        world.origin.route_raw("/socket", |mut request| async move {
            assert_eq!(request.headers()["authorization"], format!("Bearer {OTHER_KEY}"));
            assert!(!request.headers().contains_key("sec-websocket-extensions"), "compression is not offered");
            let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
            tokio::spawn(async move {
                let stream = TokioIo::new(hyper::upgrade::on(&mut request).await.unwrap());
                let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
                let (start, rest) = OTHER_KEY.split_at(9);
                for message in [
                    Message::text(echoes(OTHER_KEY)),
                    Message::binary(OTHER_KEY),
                    Message::Frame(Frame::message(start, OpCode::Data(Data::Text), false)),
                    Message::Frame(Frame::message(rest, OpCode::Data(Data::Continue), true)),
                    Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: OTHER_KEY.into() })),
                ] {
                    socket.send(message).await.unwrap();
                }
                while let Some(Ok(_)) = socket.next().await {}
            });
            reply(101, &[("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)], "")
        });
        let printed = workload.sh(&format!("{python} {}", script("socket_workload.py"))).ok();
        assert_eq!(printed, format!("{}\n{token}\n{token}\n{token}\n", echoes(&token)));
    });
}
