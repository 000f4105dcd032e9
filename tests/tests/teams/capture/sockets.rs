//! WebSocket messages. The test plays both ends.

use futures_util::{SinkExt, StreamExt};
use keyweir_tests::origin::{Socket, accept_websocket};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{
        Message,
        protocol::frame::{
            Frame,
            coding::{Data, OpCode},
        },
    },
};

use super::*;
use crate::client::{H1, Workload, session};

const OPENAI: &str = "[providers.openai]\nsecret = 'env:OTHER_KEY'\nalways_inject = true\n";

/// The workload's end and the origin's.
async fn open(world: &World, workload: &Workload, host: &str) -> (WebSocketStream<TlsStream<TcpStream>>, Socket) {
    let (sockets, mut accepted) = tokio::sync::mpsc::unbounded_channel();
    world.origin.route_raw("/v1/responses", move |mut request| {
        let sockets = sockets.clone();
        std::future::ready(accept_websocket(&mut request, move |socket| async move { sockets.send(socket).unwrap() }))
    });
    let (near, _) = client_async(format!("wss://{host}/v1/responses"), workload.tls(host, H1).await).await.unwrap();
    (near, accepted.recv().await.unwrap())
}

/// Each message of a capture, as its sender and its content.
fn messages(world: &World, id: &str) -> Vec<String> {
    let line = |message: &Value| {
        let content = message["body"]["text"].as_str().or(message["body"]["base64"].as_str());
        format!("{} {}", message["from"].as_str().unwrap(), content.unwrap())
    };
    capture(world, id)["messages"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn the_messages_of_a_socket_that_is_relayed_as_bytes_are_captured_up_to_the_limit() {
    isolated(|world| {
        session(world, &format!("{OPEN_SITE}{CAPTURE}bodies = '20B'"), async |workload| {
            let (mut near, mut far) = open(world, workload, "site.test").await;
            for message in [
                Message::Frame(Frame::message("in two", OpCode::Data(Data::Text), false)),
                Message::Ping("p".into()),
                Message::Frame(Frame::message(" frames", OpCode::Data(Data::Continue), true)),
                Message::text(""),
                Message::text("long".repeat(50_000)),
                Message::text("past the limit"),
            ] {
                near.send(message).await.unwrap();
            }
            while far.next().await.unwrap().unwrap() != Message::text("past the limit") {}
            far.send(Message::binary(vec![0, 255, 1])).await.unwrap();
            while !near.next().await.unwrap().unwrap().is_binary() {}
            drop((near, far));

            let id = last_id(world);
            until("the socket's end", || show(world, &id).contains("only 4 of 5 messages").then_some(()));
            assert_eq!(
                messages(world, &id),
                ["workload in two frames", "workload ", "workload longlon", "origin AP8B"]
            );
            assert_all_in(&show(world, &id), &["Got: 101", "TRUNCATED: only the first 7 of 200000 bytes"]);
            assert_all_in(
                &world.keyweir(&["audit", "har", &id]).finish().ok(),
                &["_webSocketMessages", "in two frames"],
            );
        });
    });
}

#[test]
fn a_message_to_a_model_has_a_capture_of_its_own_with_its_replies() {
    isolated(|world| {
        session(world, &[OPENAI, CAPTURE].concat(), async |workload| {
            let (mut near, mut far) = open(world, workload, "api.openai.com").await;
            let socket = last_id(world);
            let sent = json!({ "type": "response.create", "model": "m", "tools": [{ "type": "web_search" }] });
            near.send(sent.to_string().into()).await.unwrap();
            assert!(!far.next().await.unwrap().unwrap().to_string().contains("web_search"));
            far.send(json!({ "type": "response.completed", "echo": OTHER_KEY }).to_string().into()).await.unwrap();
            let got = near.next().await.unwrap().unwrap();
            let allowed = messages(world, &last_id(world));
            assert_eq!(allowed, [format!("workload {sent}"), format!("origin {got}")]);
            assert!(!allowed[1].contains(OTHER_KEY));

            near.send("not JSON".into()).await.unwrap();
            let error = near.next().await.unwrap().unwrap();
            let refused = messages(world, &last_id(world));
            assert_eq!(refused, ["workload not JSON".into(), format!("gateway {error}")]);
            assert_eq!(messages(world, &socket), [allowed, refused].concat());
        });
    });
}
