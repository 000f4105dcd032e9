//! The Responses API's WebSocket. The test plays both ends.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{
        Error, Message,
        client::IntoClientRequest,
        protocol::frame::{
            Frame,
            coding::{CloseCode, Data, OpCode},
        },
    },
};

use super::*;

/// A token of input costs 1.
const INPUT_PRICE: &str = "[prices]\nm = { input = 1e6, output = 0 }\n";
/// A token of output costs 1.
const OUTPUT_PRICE: &str = "[prices]\nm = { input = 0, output = 1e6 }\n";

type Near = WebSocketStream<TlsStream<TcpStream>>;

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

async fn dial(workload: &Workload, path: &str) -> Result<Near, Error> {
    let mut request = format!("wss://api.openai.com{path}").into_client_request().unwrap();
    let login = format!("Bearer {}", workload.variable("OPENAI_API_KEY"));
    request.headers_mut().insert("authorization", login.parse().unwrap());
    request.headers_mut().insert("sec-websocket-extensions", "permessage-deflate".parse().unwrap());
    Ok(client_async(request, workload.tls("api.openai.com", H1).await).await?.0)
}

/// The workload's end and the provider's.
async fn open_at(world: &World, workload: &Workload, path: &str) -> (Near, Socket) {
    let (origin, (sockets, mut accepted)) = (world.origin.clone(), tokio::sync::mpsc::unbounded_channel());
    world.origin.route_raw(path, move |mut request| {
        let (origin, sockets) = (origin.clone(), sockets.clone());
        let reply = accept_websocket(&mut request, move |socket| async move { sockets.send(socket).unwrap() });
        async move {
            origin.take(request).await;
            reply
        }
    });
    (dial(workload, path).await.unwrap(), accepted.recv().await.unwrap())
}

async fn open(world: &World, workload: &Workload) -> (Near, Socket) {
    open_at(world, workload, "/v1/responses").await
}

async fn hear(socket: &mut WebSocketStream<impl Stream>) -> Value {
    loop {
        if let Message::Text(text) = socket.next().await.unwrap().unwrap() {
            return serde_json::from_str(&text).unwrap();
        }
    }
}

/// Sends from one end, and returns what comes out of the other.
async fn pass(from: &mut WebSocketStream<impl Stream>, to: &mut WebSocketStream<impl Stream>, event: Value) -> Value {
    from.send(event.to_string().into()).await.unwrap();
    hear(to).await
}

async fn refused(near: &mut Near, message: impl Into<Message>) -> Value {
    near.send(message.into()).await.unwrap();
    hear(near).await
}

fn create(model: &str) -> Value {
    json!({ "type": "response.create", "model": model })
}

fn completed(output: u64) -> Value {
    json!({ "type": "response.completed", "response": { "usage": { "input_tokens": 1, "output_tokens": output } } })
}

fn delta(tokens: usize) -> Value {
    json!({ "type": "response.output_text.delta", "delta": "word".repeat(tokens) })
}

fn error(status: u16) -> Value {
    json!({ "type": "error", "status": status, "error": { "message": "something is wrong" } })
}

/// The provider answers it with an error, and the reply under way goes on.
fn stale_interrupt() -> Value {
    json!({ "type": "response.interrupt", "response_id": "stale" })
}

fn with(mut event: Value, key: &str, value: Value) -> Value {
    event[key] = value;
    event
}

/// Closes the newest socket, and adds up the costs of it and its messages.
fn cost_at_hang_up(world: &World, near: Near) -> f64 {
    drop(near);
    let socket = world.audit(json!({ "event": "request", "socket": null })).pop().unwrap();
    let messages = world.audit(json!({ "event": "request", "socket": socket["id"] }));
    let response = |request: &Value| world.record(json!({ "event": "response", "id": request["id"] }));
    messages.iter().chain([&socket]).filter_map(|request| response(request)["cost"].as_f64()).sum()
}

#[test]
fn each_message_is_filtered_audited_and_metered_like_a_request() {
    isolated(|world| {
        session(world, OPENAI, async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let upgrade = &world.origin.seen()[0];
            assert_eq!(upgrade.header("authorization"), format!("Bearer {OTHER_KEY}"));
            assert_eq!(upgrade.header("sec-websocket-extensions"), "");
            let id = world.record(json!({ "event": "request" }))["id"].clone();

            let searching = with(create("m"), "tools", json!([{ "type": "web_search" }]));
            assert_eq!(pass(&mut near, &mut far, searching).await, create("m"));
            assert_eq!(world.audit(json!({ "socket": id, "stripped": ["web_search"] })).len(), 1);
            let echo = pass(&mut far, &mut near, json!({ "echo": OTHER_KEY })).await;
            assert_eq!(echo["echo"], workload.variable("OPENAI_API_KEY"));
            assert_eq!(pass(&mut far, &mut near, completed(7)).await, completed(7));
            let record = last_response(world);
            assert_eq!((&record["usage"], &record["model"]), (&usage(1, 7, 0, 0), &json!("m")));

            // In two frames, with a ping between them, and odd spacing that stays.
            let text = r#"{ "type" : "response.create", "n": 1.50 }"#;
            near.send(Message::Frame(Frame::message(&text[..12], OpCode::Data(Data::Text), false))).await.unwrap();
            near.send(Message::Ping("p".into())).await.unwrap();
            near.send(Message::Frame(Frame::message(&text[12..], OpCode::Data(Data::Continue), true))).await.unwrap();
            assert!(far.next().await.unwrap().unwrap().is_ping());
            assert_eq!(far.next().await.unwrap().unwrap(), Message::text(text));

            near.close(None).await.unwrap();
            assert!(far.next().await.unwrap().unwrap().is_close());
            drop((near, far));
            world.record(json!({ "id": id, "status": 101 }));
            assert_ne!(last_response(world)["outcome"], "complete");
        });
    });
}

#[test]
fn a_refused_message_gets_an_error_event_and_the_socket_goes_on() {
    isolated(|world| {
        session(world, &format!("{OPENAI}models = ['m']"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let steer =
                json!({ "type": "response.steer", "input": [{ "content": [{ "image_url": "https://out.example" }] }] });
            for (message, status, reason) in [
                (Message::text(steer.to_string()), 403, "remote_content"),
                (with(create("m"), "background", json!(true)).to_string().into(), 403, "server_tool"),
                (create("other").to_string().into(), 403, "model_not_allowed"),
                (r#"{"type":"response.create"}"#.into(), 403, "model_not_allowed"),
                (r#"{"type":"session.update"}"#.into(), 400, "unreadable_body"),
                (r#"{"type":"response.cancel","type":"response.create"}"#.into(), 400, "unreadable_body"),
                ("{".into(), 400, "unreadable_body"),
                (Message::binary(create("m").to_string()), 400, "unreadable_body"),
            ] {
                let error = refused(&mut near, message).await;
                assert_eq!(
                    [&error["type"], &error["status"], &error["error"]["code"]],
                    [&json!("error"), &json!(status), &json!(reason)]
                );
            }
            assert_eq!(world.audit(json!({ "decision": "deny" })).len(), 8);
            let in_lane = with(create("other"), "stream_id", json!("b"));
            assert_eq!(refused(&mut near, in_lane.to_string()).await["stream_id"], "b");
            assert_eq!(pass(&mut near, &mut far, create("m")).await, create("m"));
        });
    });
}

#[test]
fn the_providers_answer_to_an_upgrade_is_passed_on_and_other_sockets_get_426() {
    isolated(|world| {
        world.origin.route("/v1/responses", |_| async { json_reply(401, &json!({})) });
        session(world, &format!("{OPENAI}extra_allow = ['GET /v1/realtime']"), async |workload| {
            for (path, status) in [("/v1/responses", 401), ("/v1/realtime", 426)] {
                let Err(Error::Http(reply)) = dial(workload, path).await else { panic!("{path} opens") };
                assert_eq!(reply.status(), status);
            }
            assert!(world.origin.seen().iter().all(|seen| seen.target == "/v1/responses"));
        });
    });
}

#[test]
fn replies_are_charged_to_their_own_messages_until_the_budget_is_spent() {
    isolated(|world| {
        let prices = "[budget]\nmoney = 100\n[prices]\ncheap = { input = 0, output = 1e6 }\ndear = { input = 0, output = 1e7 }\n";
        session(world, &format!("{prices}{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let lane = |event, name: &str| with(event, "stream_id", json!(name));
            for model in ["cheap", "dear"] {
                // With no limit on its output, the first would reserve the whole budget.
                pass(&mut near, &mut far, lane(with(create(model), "max_output_tokens", json!(5)), model)).await;
            }
            pass(&mut far, &mut near, lane(completed(3), "dear")).await;
            pass(&mut far, &mut near, lane(completed(5), "cheap")).await;
            world.record(json!({ "model": "dear", "usage": usage(1, 3, 0, 0) }));
            // A successor that no message is waiting for may be of either model.
            pass(&mut far, &mut near, completed(7)).await;
            let error = refused(&mut near, create("cheap").to_string()).await;
            assert!(error["error"]["message"].as_str().unwrap().contains("105 of 100"), "{error}");
        });
    });
}

#[test]
fn output_is_charged_once_whatever_follows_an_error() {
    isolated(|world| {
        let (delta, error, interrupt) = (delta(100), error(400), stale_interrupt());
        let failed = json!({ "type": "response.failed" });
        // The client's message that the error may be about, the provider's next, and the tokens of output in all.
        let cases = [
            (&interrupt, &delta, 200.0),
            (&interrupt, &completed(7), 7.0),
            (&interrupt, &failed, 100.0),
            (&interrupt, &error, 100.0),
            (&create("m"), &delta, 200.0),
            (&create("m"), &completed(7), 7.0),
        ];
        session(world, &format!("{OUTPUT_PRICE}{OPENAI}"), async |workload| {
            for (between, after, tokens) in cases {
                let (mut near, mut far) = open(world, workload).await;
                pass(&mut near, &mut far, create("m")).await;
                pass(&mut far, &mut near, delta.clone()).await;
                pass(&mut near, &mut far, between.clone()).await;
                pass(&mut far, &mut near, error.clone()).await;
                pass(&mut far, &mut near, after.clone()).await;
                assert_eq!(cost_at_hang_up(world, near), tokens, "{between} {after}");
            }
        });
    });
}

#[test]
fn an_error_in_each_of_two_lanes_loses_neither_charge() {
    isolated(|world| {
        session(world, &format!("{OUTPUT_PRICE}{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let lane = |event, name: &str| with(event, "stream_id", json!(name));
            for name in ["failing", "lasting"] {
                pass(&mut near, &mut far, lane(create("m"), name)).await;
                pass(&mut far, &mut near, lane(delta(100), name)).await;
            }
            pass(&mut near, &mut far, stale_interrupt()).await;
            for event in [lane(error(400), "failing"), lane(error(400), "lasting"), lane(completed(7), "lasting")] {
                pass(&mut far, &mut near, event).await;
            }
            assert_eq!(cost_at_hang_up(world, near), 107.0);
        });
    });
}

#[test]
fn input_is_charged_after_an_error_that_may_be_about_another_message() {
    isolated(|world| {
        session(world, &format!("{INPUT_PRICE}{OPENAI}"), async |workload| {
            let long = with(create("m"), "input", json!("word".repeat(1000)));
            for next in [json!({ "type": "response.steer", "input": "shorter" }), create("m")] {
                let (mut near, mut far) = open(world, workload).await;
                pass(&mut near, &mut far, long.clone()).await;
                pass(&mut near, &mut far, stale_interrupt()).await;
                pass(&mut far, &mut near, error(400)).await;
                pass(&mut near, &mut far, next.clone()).await;
                assert!((1000.0..1100.0).contains(&cost_at_hang_up(world, near)), "{next}");
            }
        });
    });
}

#[test]
fn a_reply_that_has_surely_failed_is_charged_at_once() {
    isolated(|world| {
        session(world, &format!("{OUTPUT_PRICE}{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            for status in [400, 500] {
                pass(&mut near, &mut far, create("m")).await;
                pass(&mut far, &mut near, delta(100)).await;
                pass(&mut far, &mut near, error(status)).await;
                assert_eq!(world.record(json!({ "event": "response", "status": status }))["cost"], 100.0);
            }
        });
    });
}

#[test]
fn a_reply_that_fails_with_another_waiting_is_charged_as_its_own() {
    isolated(|world| {
        session(world, &format!("{OUTPUT_PRICE}{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            pass(&mut near, &mut far, create("m")).await;
            pass(&mut far, &mut near, delta(100)).await;
            pass(&mut near, &mut far, create("m")).await;
            pass(&mut far, &mut near, json!({ "type": "error" })).await;
            pass(&mut far, &mut near, completed(7)).await;
            assert_eq!(cost_at_hang_up(world, near), 107.0);

            let (mut near, mut far) = open(world, workload).await;
            for event in [create("m"), stale_interrupt(), create("m")] {
                pass(&mut near, &mut far, event).await;
            }
            pass(&mut far, &mut near, error(400)).await;
            pass(&mut far, &mut near, completed(9)).await;
            assert_eq!(last_response(world)["cost"], 9.0);
        });
    });
}

#[test]
fn input_is_charged_if_a_reply_fails_before_its_first_text() {
    isolated(|world| {
        session(world, &format!("{INPUT_PRICE}{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            pass(&mut near, &mut far, create("m")).await;
            pass(&mut far, &mut near, json!({ "type": "response.created", "response": { "model": "m" } })).await;
            pass(&mut far, &mut near, error(500)).await;
            assert_eq!(last_response(world)["cost"], (create("m").to_string().len() / 4) as f64);
        });
    });
}

#[test]
fn a_reply_that_has_failed_does_not_hold_back_the_next() {
    isolated(|world| {
        session(world, &format!("[budget]\ntokens = 1000\n{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            pass(&mut near, &mut far, create("m")).await;
            pass(&mut far, &mut near, delta(1)).await;
            pass(&mut near, &mut far, stale_interrupt()).await;
            pass(&mut far, &mut near, error(400)).await;
            pass(&mut far, &mut near, json!({ "type": "rate_limits.updated" })).await;
            assert_eq!(pass(&mut near, &mut far, create("m")).await, create("m"));
        });
    });
}

#[test]
fn a_steer_that_causes_no_reply_gives_back_its_reservation() {
    isolated(|world| {
        session(world, &format!("[budget]\ntokens = 1000\n{OPENAI}"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let short = with(create("m"), "max_output_tokens", json!(5));
            pass(&mut near, &mut far, short.clone()).await;
            pass(&mut near, &mut far, json!({ "type": "response.steer", "input": "shorter" })).await;
            pass(&mut far, &mut near, completed(5)).await;
            pass(&mut far, &mut near, json!({ "type": "response.steer.pending" })).await;

            let (mut other, mut far) = open(world, workload).await;
            assert_eq!(pass(&mut other, &mut far, short.clone()).await, short);
        });
    });
}

#[test]
fn a_side_that_pings_and_reads_no_pong_is_not_read_either() {
    /// Whether the sender is held up before it has sent far more than the sockets' buffers hold.
    async fn is_held_up(from: &mut WebSocketStream<impl Stream>, to: &mut WebSocketStream<impl Stream>) -> bool {
        let ping = async {
            for _ in 0..1_000_000 {
                let sent = tokio::time::timeout(Duration::from_secs(2), from.send(Message::Ping(vec![0; 125].into())));
                if sent.await.is_err() {
                    return true;
                }
            }
            false
        };
        tokio::select! {
            is_held_up = ping => is_held_up,
            _ = to.count() => panic!("the socket has ended"),
        }
    }

    isolated(|world| {
        session(world, OPENAI, async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            assert!(is_held_up(&mut near, &mut far).await);
            let (mut near, mut far) = open(world, workload).await;
            assert!(is_held_up(&mut far, &mut near).await);
        });
    });
}

#[test]
fn messages_count_against_the_rate_limit() {
    isolated(|world| {
        session(world, &format!("{OPENAI}rate_limit = '2/day'"), async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            pass(&mut near, &mut far, create("m")).await;
            let error = refused(&mut near, create("m").to_string()).await;
            assert_eq!(error["status"], 429);
            assert!(error["headers"]["retry-after"].as_str().unwrap().parse::<u64>().unwrap() > 40_000);
        });
    });
}

#[test]
fn a_message_past_a_limit_closes_its_socket_and_an_idle_socket_keeps_its_share() {
    isolated(|world| {
        session(
            world,
            &format!("[limits]\nbody = '64KiB'\nbodies_per_session = '256KiB'\n{OPENAI}"),
            async |workload| {
                let of_size = |size| with(create("m"), "input", json!("a".repeat(size)));
                let closing = async |size| {
                    let (mut near, _far) = open(world, workload).await;
                    // The gateway may hang up before it is all sent.
                    let _ = near.send(of_size(size).to_string().into()).await;
                    let Message::Close(Some(frame)) = near.next().await.unwrap().unwrap() else {
                        panic!("it stays open")
                    };
                    assert_eq!(frame.code, CloseCode::Size);
                    frame.reason
                };
                assert_eq!(closing(70_000).await, "too_large");
                world.record(json!({ "status": 101 }));
                let mut idle = [open(world, workload).await, open(world, workload).await];
                for (near, far) in &mut idle {
                    for _ in 0..4 {
                        assert_eq!(pass(near, far, of_size(50_000)).await, of_size(50_000));
                    }
                }
                assert_eq!(closing(50_000).await, "rate_limited");
            },
        );
    });
}

#[test]
fn a_socket_that_only_warn_lets_through_is_filtered_too() {
    isolated(|world| {
        world.configure(OPENAI);
        let shell = world.keyweir(&["run", "-c", "../keyweir.toml", "--warn", "--", "sh"]).shell();
        beside(world, shell, async |workload| {
            let (mut near, mut far) = open_at(world, workload, "/v2/responses").await;
            let searching = with(create("m"), "tools", json!([{ "type": "web_search" }]));
            assert_eq!(pass(&mut near, &mut far, searching).await, create("m"));
            assert_eq!(world.audit(json!({ "decision": "warn" })).len(), 2);
        });
    });
}

#[test]
fn a_reply_can_be_interrupted_and_audio_buffered() {
    isolated(|world| {
        session(world, OPENAI, async |workload| {
            let (mut near, mut far) = open(world, workload).await;
            let audio = json!({ "type": "input_audio", "format": { "type": "audio/wav" } });
            for event in [
                json!({ "type": "content_part_buffer.create", "buffer_id": "b", "content": audio }),
                json!({ "type": "content_part_buffer.append", "buffer_id": "b", "data": "AAAA" }),
                json!({ "type": "content_part_buffer.delete", "buffer_id": "b" }),
                create("m"),
                json!({ "type": "response.interrupt", "response_id": "resp_1", "mode": "discard_partial_items" }),
            ] {
                assert_eq!(pass(&mut near, &mut far, event.clone()).await, event);
            }
            pass(&mut far, &mut near, with(completed(3), "type", json!("response.incomplete"))).await;
            world.record(json!({ "event": "response", "model": "m", "usage": usage(1, 3, 0, 0) }));
            assert!(world.audit(json!({ "decision": "deny" })).is_empty());
        });
    });
}
