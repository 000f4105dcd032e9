//! A seeded corpus of requests and replies, sent directly and through an open host. Both ends must see the same.
//!
//! What may differ is listed in the HTTP section of docs/architecture.md, and here in [`comparable`].

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use keyweir_tests::{feed::streamed, origin::reply, *};
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpSocket;

use crate::{
    client::*,
    encodings::{ENCODINGS, encode},
    servers::*,
};

const CASES: u64 = 120;
const METHODS: &[&str] = &["GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND"];
#[rustfmt::skip]
const SEGMENTS: &[&str] = &[
    "a", "", "Mixed.Case", "95%-green", "100%", "%zz", "a%2Fb", "a%0Ab", "a%00", "%25", "a;v=1", "@x", "a\\b", "{\"a\"}",
    "[1]|^", "café", "%C3%A9", "%ff", "...", "a+b", "~", "*",
];
const QUERIES: &[&str] = &["", "", "?", "?a=1&a=2", "?q=%", "?a=[1]|^`{}", "?next=/../x", "?a=b;c", "??", "?q=é"];
#[rustfmt::skip]
const REQUEST_HEADERS: &[(&str, &str)] = &[
    ("accept", "*/*"), ("accept-encoding", "gzip, br;q=0.5"), ("cookie", "a=1; b=2"), ("x-empty", ""), ("x-twice", "1"),
    ("x-twice", "2"), ("x_under", "1"), ("x-text", "é,\t\"q\""), ("if-none-match", "W/\"1\""), ("soapaction", "\"list\""),
    ("x-forwarded-for", "192.0.2.1"), ("content-type", "text/plain"), ("accept-charset", "utf-8"), ("forwarded", "for=x"),
];
#[rustfmt::skip]
const REPLY_HEADERS: &[(&str, &str)] = &[
    ("content-type", "application/json"), ("content-type", "image/png"), ("etag", "\"1\""), ("set-cookie", "a=1"),
    ("set-cookie", "b=2"), ("location", "/else%where"), ("x-empty", ""), ("x-text", "é,\t\"q\""), ("vary", "*"),
    ("content-md5", "bWFkZSB1cA=="), ("www-authenticate", "Basic realm=\"x\""), ("alt-svc", "h3=\":443\""),
];
const STATUSES: &[u16] = &[200, 200, 200, 200, 201, 204, 302, 304, 401, 404, 418, 500, 599];
const SIZES: &[usize] = &[0, 1, 100, 5_000, 70_000];

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        std::iter::repeat_with(|| self.next().to_le_bytes()).flatten().take(length).collect()
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.next().is_multiple_of(count)
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.next() as usize % items.len()]
    }

    fn some<T: Copy>(&mut self, items: &[T]) -> Vec<T> {
        items.iter().copied().filter(|_| self.one_in(3)).collect()
    }
}

/// A request or a reply, apart from its first line.
#[derive(Clone)]
struct Message {
    headers: Vec<(&'static str, &'static str)>,
    body: Bytes,
    is_streamed: bool,
    has_trailers: bool,
}

#[derive(Clone)]
struct Case {
    line: String,
    request: Message,
    status: u16,
    reply: Message,
}

/// What one end received.
#[derive(Debug, PartialEq)]
struct Received {
    line: String,
    headers: BTreeMap<String, Vec<Bytes>>,
    body: Bytes,
    trailers: Option<HeaderMap>,
}

impl Message {
    fn new(random: &mut Random, headers: &[(&'static str, &'static str)], has_body: bool) -> Self {
        let size = if has_body { random.pick(SIZES) } else { 0 };
        let (mut headers, mut body) = (random.some(headers), random.bytes(size));
        if has_body && random.one_in(2) {
            let encoding = random.pick(&ENCODINGS);
            headers.push(("content-encoding", encoding));
            body = encode(encoding, &body);
        }
        let is_streamed = has_body && random.one_in(2);
        let has_trailers = is_streamed && random.one_in(2);
        headers.extend(has_trailers.then_some(("trailer", "x-tail")));
        Self { headers, body: body.into(), is_streamed, has_trailers }
    }

    fn body(&self) -> Body {
        if !self.is_streamed {
            return whole(self.body.clone());
        }
        let ((mut feed, body), message) = (streamed(), self.clone());
        tokio::spawn(async move {
            for piece in message.body.chunks(9_000) {
                feed.send_data(piece.to_vec().into()).await.unwrap();
            }
            if message.has_trailers {
                let trailers = HeaderMap::from_iter([("x-tail".parse().unwrap(), 7.into())]);
                feed.send_trailers(trailers).await.unwrap();
            }
        });
        body
    }
}

impl Case {
    fn new(seed: u64) -> Self {
        let random = &mut Random(seed);
        let (method, status) = (random.pick(METHODS), random.pick(STATUSES));
        let line = format!("{method} /{}/{}{}", random.pick(SEGMENTS), random.pick(SEGMENTS), random.pick(QUERIES));
        let mut request = Message::new(random, REQUEST_HEADERS, !matches!(method, "GET" | "HEAD"));
        let mut reply = Message::new(random, REPLY_HEADERS, method != "HEAD" && !matches!(status, 204 | 304));
        request.headers.extend(reply.has_trailers.then_some(("te", "trailers")));
        // With a validator, a compressed reply keeps its form however slow the machine is.
        if !reply.headers.iter().any(|(name, _)| *name == "etag") && reply.is_streamed {
            reply.headers.push(("etag", "\"2\""));
        }
        Self { line, request, status, reply }
    }
}

impl Received {
    async fn read(line: String, headers: &HeaderMap, body: hyper::body::Incoming) -> Self {
        let values = |name| headers.get_all(name).iter().map(|value| value.as_bytes().to_vec().into()).collect();
        let headers = headers.keys().map(|name| (name.to_string(), values(name))).collect();
        let body = body.collect().await.unwrap();
        Self { line, headers, trailers: body.trailers().cloned(), body: body.to_bytes() }
    }
}

/// Removes what is allowed to differ.
fn comparable(mut received: Received, has_secret: bool) -> Received {
    let always = ["date", "host", "transfer-encoding", "alt-svc", "forwarded"];
    let with_secret = ["authorization", "cookie", "set-cookie", "accept-charset"];
    let may_differ = |name: &str| always.contains(&name) || (has_secret && with_secret.contains(&name));
    received.headers.retain(|name, _| !may_differ(name));
    // Framing belongs to each hop, and the two ways to state an empty body mean the same.
    if received.body.is_empty() {
        received.headers.remove("content-length");
    }
    received
}

async fn direct_client(world: &World, host: &str, version: Version) -> Client {
    let stream = TcpSocket::new_v4().unwrap().connect((ORIGIN, 443).into()).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let tls = connector(&world.origin.ca_pem(), version).connect(host.to_owned().try_into().unwrap(), stream);
    Client::over(tls.await.unwrap(), host, version).await
}

#[test]
fn both_ends_see_the_same_with_and_without_the_gateway() {
    isolated(|world| {
        let (current, arrived) = (Arc::new(Mutex::new(Case::new(0))), Arc::new(Mutex::new(None)));
        let (script, log) = (current.clone(), arrived.clone());
        world.origin.route_raw("*", move |request| {
            let (case, log) = (script.lock().clone(), log.clone());
            async move {
                let (head, body) = request.into_parts();
                let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
                let received = Received::read(line, &head.headers, body).await;
                *log.lock() = Some(received);
                reply(case.status, &case.reply.headers, "").map(|_| case.reply.body())
            }
        });
        let exchange = async |client: &mut Client, case: &Case, login: Option<&str>| {
            *current.lock() = case.clone();
            let mut headers = case.request.headers.clone();
            headers.extend(login.map(|login| ("authorization", login)));
            let (head, body) = client.start(&case.line, &headers, case.request.body()).await.into_parts();
            let reply = Received::read(head.status.to_string(), &head.headers, body).await;
            let request = arrived.lock().take().unwrap_or_else(|| panic!("{} did not arrive: {reply:?}", case.line));
            [request, reply].map(|received| comparable(received, login.is_some()))
        };
        session(world, &format!("{OPEN_SITE}{KEYED}"), async |workload| {
            let (cases, login) =
                (Vec::from_iter((0..CASES).map(Case::new)), format!("Bearer {}", workload.variable("TOKEN")));
            for host in ["site.test", "h1.site.test", "keyed.test", "h1.keyed.test"] {
                let login = host.contains("keyed").then_some(&*login);
                for version in [H1, H2] {
                    let mut direct =
                        direct_client(world, host, if host.starts_with("h1.") { H1 } else { version }).await;
                    let mut through = workload.client(host, version).await;
                    for (seed, case) in cases.iter().enumerate() {
                        let expected = exchange(&mut direct, case, login).await;
                        for (found, expected) in exchange(&mut through, case, login).await.iter().zip(&expected) {
                            let place = format!("seed {seed}, {host}, {version:?}: {}", case.line);
                            let (Received { line, headers, trailers, body }, other) = (found, expected);
                            assert_eq!(
                                (line, headers, trailers),
                                (&other.line, &other.headers, &other.trailers),
                                "{place}"
                            );
                            assert!(*body == other.body, "the body of {line} differs: {place}");
                        }
                    }
                }
            }
        });
    });
}

#[test]
fn header_names_and_the_reason_phrase_keep_their_spelling() {
    isolated(|world| {
        let keyed = format!("{SCRIPTED}secret = 'env:OTHER_KEY'\ninject = ['bearer']\nalways_inject = true");
        for (configuration, sent, shown) in
            [(SCRIPTED, "Fine", "Fine"), (&keyed, "Fine", "Fine"), (&keyed, OTHER_KEY, "OK")]
        {
            session(world, configuration, async |workload| {
                let (origin, mut client) = (Scripted::start(world, "http/1.1").await, workload.scripted_tls(H1).await);
                let names = "SOAPAction: a\r\nx-lower: b\r\nX-UPPER: c\r\n";
                write(&mut client, format!("GET / HTTP/1.1\r\nHOST: scripted.test:8443\r\n{names}\r\n")).await;
                let mut stream = origin.accept().await;
                let request = read_head(&mut stream).await;
                write(&mut stream, format!("HTTP/1.1 200 {sent}\r\n{names}Content-length: 0\r\n\r\n")).await;
                let reply = read_head(&mut client).await;
                assert!(reply.starts_with(&format!("HTTP/1.1 200 {shown}\r\n")), "{reply}");
                for line in names.lines() {
                    assert!(request.contains(line) && reply.contains(line), "{request}{reply}");
                }
            });
        }
    });
}

#[test]
fn a_target_that_the_library_rejects_is_recorded_with_a_remedy_that_works() {
    isolated(|world| {
        session(world, OPEN_SITE, async |workload| {
            for version in ["http1.1", "http2"] {
                let host = format!("{version}.site.test");
                workload.sh(&format!(r#"curl --{version} -gs 'https://{host}/q?q=up{{job="api"}}' || true"#));
                let record = world.record(json!({ "decision": "deny", "reason": "bad_path", "host": host }));
                assert!(record["detail"].as_str().unwrap().contains("percent-encoded"), "{record}");
                assert_eq!(workload.verdict(&format!("--{version} 'https://{host}/q?q=up{{job=%22api%22}}'")), "200");
            }
        });
    });
}
