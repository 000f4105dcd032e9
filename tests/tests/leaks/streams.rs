//! Bodies that stream. The request's head has left, so the body is cut off before the secret.

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use keyweir_tests::feed::streamed;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::*;

/// What the origin gets of each body: its pieces, and then whether it ended properly.
struct Arrivals(UnboundedReceiver<Result<Bytes, bool>>);

impl Arrivals {
    fn at(world: &World) -> Self {
        let (sender, receiver) = unbounded_channel();
        world.origin.route_raw("*", move |request| {
            let (sender, mut body) = (sender.clone(), request.into_body());
            // The server drops a handler whose stream is reset, so a task of its own reads the body.
            let reading = tokio::spawn(async move {
                let is_whole = loop {
                    match body.frame().await {
                        Some(Ok(frame)) => {
                            let piece = frame
                                .into_data()
                                .unwrap_or_else(|it| format!("{:?}", it.trailers_ref().unwrap()).into());
                            sender.send(Ok(piece)).unwrap();
                        }
                        end => break end.is_none(),
                    }
                };
                sender.send(Err(is_whole)).unwrap();
            });
            async move {
                let _ = reading.await;
                reply(200, &[], "")
            }
        });
        Self(receiver)
    }

    async fn expect(&mut self, expected: &[u8]) {
        let mut arrived = Vec::new();
        while arrived.len() < expected.len() {
            arrived.extend(self.0.recv().await.unwrap().unwrap());
        }
        assert_eq!(arrived, expected);
    }

    /// The rest of a body, and whether it ended properly.
    async fn rest(&mut self) -> (String, bool) {
        let mut rest = String::new();
        loop {
            match self.0.recv().await.unwrap() {
                Ok(piece) => rest += &String::from_utf8_lossy(&piece),
                Err(is_whole) => return (rest, is_whole),
            }
        }
    }
}

/// One gRPC message. The flags are 1 if it is compressed.
fn framed(flags: u8, message: &[u8]) -> Vec<u8> {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

#[test]
fn no_byte_of_a_value_leaves_in_a_stream_wherever_it_is_cut() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, ""), async |workload| {
            for (host, version, cut) in [("site.test", H1, 1), ("h1.site.test", H2, 12), ("h1.site.test", H1, 23)] {
                let (mut client, (mut feed, body)) = (workload.client(host, version).await, streamed());
                let send = async {
                    feed.send_data(format!("before {}", &VALUE[..cut]).into()).await.unwrap();
                    arrivals.expect(b"before ").await;
                    feed.send_data(format!("{} after", &VALUE[cut..]).into()).await.unwrap();
                };
                let (answer, ()) = tokio::join!(client.start("PUT /upload", &[], body), send);
                assert_eq!(Answer::read(answer).await.verdict(), REFUSED);
                assert_eq!(arrivals.rest().await, (String::new(), false));
            }
            world.record(json!({ "event": "response", "outcome": "refused", "reason": "secret_in_request" }));
        });
        assert_eq!(details(world, "deny"), ["the body holds the value of `PAYMENTS_KEY`"; 3]);
    });
}

#[test]
fn a_large_body_arrives_whole_unless_its_last_bytes_are_a_secret() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, ""), async |workload| {
            let text = "a few short words, ".repeat(60_000);
            for host in ["site.test", "h1.site.test"] {
                world.write("home/clean", format!("{text}end"));
                assert_eq!(workload.verdict(&format!("https://{host}/ -T clean")), "200");
                assert!(arrivals.rest().await == (format!("{text}end"), true));
                world.write("home/leaking", format!("{text}{VALUE}"));
                assert_eq!(workload.verdict(&format!("https://{host}/ -T leaking")), REFUSED);
                let (arrived, is_whole) = arrivals.rest().await;
                assert!(text.starts_with(&arrived) && !is_whole);
            }
        });
    });
}

#[test]
fn trailers_are_searched_and_come_after_all_of_the_body() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, ""), async |workload| {
            let mut client = workload.client("site.test", H2).await;
            for (value, verdict, rest) in [("1", "200", r#"tail{"x-sum": "1"}"#), (VALUE, REFUSED, "")] {
                let (mut feed, body) = streamed();
                let send = async {
                    feed.send_data("head tail".into()).await.unwrap();
                    arrivals.expect(b"head ").await;
                    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), value.parse().unwrap())]);
                    feed.send_trailers(trailers).await.unwrap();
                    drop(feed);
                };
                let (answer, ()) = tokio::join!(client.start("PUT /", &[], body), send);
                assert_eq!(Answer::read(answer).await.verdict(), verdict);
                assert_eq!(arrivals.rest().await.0, rest);
            }
        });
    });
}

#[test]
fn a_grpc_message_leaves_as_soon_as_it_is_whole_and_is_searched_decoded() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, ""), async |workload| {
            let (mut client, (mut feed, body)) = (workload.client("site.test", H2).await, streamed());
            let send = async {
                feed.send_data(framed(0, b"word").into()).await.unwrap();
                arrivals.expect(&framed(0, b"word")).await;
                let packed = zstd::encode_all(BASE64_STANDARD.encode(VALUE).repeat(50).as_bytes(), 19).unwrap();
                feed.send_data(framed(1, &packed).into()).await.unwrap();
            };
            let headers = [("content-type", "application/grpc"), ("grpc-encoding", "zstd")];
            let (answer, ()) = tokio::join!(client.start("POST /service/Talk", &headers, body), send);
            assert_eq!(Answer::read(answer).await.verdict(), REFUSED);
            assert_eq!(arrivals.rest().await.0, "");

            let bomb = framed(1, &zstd::encode_all(&vec![0; 17 << 20][..], 3).unwrap());
            assert_eq!(client.send("POST /service/Talk", &headers, bomb).await.verdict(), "413 too_large");
        });
    });
}

#[test]
fn a_grpc_message_is_searched_in_the_same_way_whether_its_body_streams_or_is_held() {
    isolated(|world| {
        let zstd = |text: &str| zstd::encode_all(BASE64_STANDARD.encode(text).repeat(50).as_bytes(), 19).unwrap();
        let named = flate2::GzBuilder::new().filename(VALUE).write(Vec::new(), Default::default()).finish().unwrap();
        let held = "[providers.held]\nhosts = ['held.test']\nask = ['* /**']\n[limits]\napproval = '50ms'";
        session(world, &leaks(world, held), async |workload| {
            for (host, verdict_if_clean) in [("site.test", "200"), ("held.test", "403 not_approved")] {
                for (encoding, packed, verdict) in [
                    ("zstd", zstd("harmless"), verdict_if_clean),
                    ("zstd", zstd(VALUE), REFUSED),
                    ("gzip", named.clone(), REFUSED),
                    ("snappy", zstd("harmless"), "400 unreadable_body"),
                ] {
                    let headers = [("content-type", "application/grpc"), ("grpc-encoding", encoding)];
                    let body = [framed(0, b"word"), framed(1, &packed)].concat();
                    let answer = workload.client(host, H2).await.send("POST /service/Talk", &headers, body).await;
                    assert_eq!(answer.verdict(), verdict, "{host} {encoding}");
                }
            }
        });
    });
}

#[test]
fn a_stream_that_is_open_learns_of_a_new_value() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, ""), async |workload| {
            for (kind, value) in [("application/grpc", "made-up-7d1e5b9c3a0f"), ("text/plain", "made-up-2b8f6e4d0c1a")]
            {
                let (mut client, (mut feed, body)) = (workload.client("site.test", H2).await, streamed());
                let (first, second) = (framed(0, b"word "), framed(0, format!("{value} ").as_bytes()));
                let send = async {
                    feed.send_data(first.clone().into()).await.unwrap();
                    arrivals.expect(&first).await;
                    world.write("secrets.env", format!("NEW_KEY={value}\n"));
                    // The value may leave until the change has been noticed, and no other request is made meanwhile.
                    for _ in 0..600 {
                        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                        if feed.send_data(second.clone().into()).await.is_err() {
                            break;
                        }
                    }
                };
                let headers = [("content-type", kind)];
                let (answer, ()) = tokio::join!(client.start("POST /service/Talk", &headers, body), send);
                assert_eq!(Answer::read(answer).await.verdict(), REFUSED);
                assert!(!arrivals.rest().await.1);
            }
        });
    });
}

#[test]
fn a_warning_holds_nothing_back_and_is_recorded_once() {
    isolated(|world| {
        let mut arrivals = Arrivals::at(world);
        session(world, &leaks(world, "action = 'warn'"), async |workload| {
            let (mut client, (mut feed, body)) = (workload.client("site.test", H2).await, streamed());
            let send = async {
                for piece in [&VALUE[..5], &VALUE[5..], " ", VALUE] {
                    feed.send_data(piece.into()).await.unwrap();
                    arrivals.expect(piece.as_bytes()).await;
                }
                drop(feed);
            };
            let (answer, ()) = tokio::join!(client.start("PUT /", &[], body), send);
            assert_eq!(Answer::read(answer).await.verdict(), "200");
        });
        assert_eq!(details(world, "warn"), ["the body holds the value of `PAYMENTS_KEY`"]);
    });
}
