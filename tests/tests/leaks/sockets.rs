//! WebSocket messages, on a host with no dialect and on a model's.

use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{
        Message,
        client::IntoClientRequest,
        protocol::frame::{
            Frame,
            coding::{CloseCode, Data, OpCode},
        },
    },
};

use super::*;

/// The workload's end and the origin's. The workload offers compression, which would hide its messages.
async fn open(world: &World, workload: &Workload, host: &str) -> (WebSocketStream<TlsStream<TcpStream>>, Socket) {
    let (sockets, mut accepted) = tokio::sync::mpsc::unbounded_channel();
    world.origin.route_raw("/v1/responses", move |mut request| {
        let (sockets, has_offer) = (sockets.clone(), request.headers().contains_key("sec-websocket-extensions"));
        std::future::ready(accept_websocket(&mut request, move |socket| async move {
            sockets.send((socket, has_offer)).unwrap()
        }))
    });
    let mut request = format!("wss://{host}/v1/responses").into_client_request().unwrap();
    request.headers_mut().insert("sec-websocket-extensions", "permessage-deflate".parse().unwrap());
    let near = client_async(request, workload.tls(host, H1).await).await.unwrap().0;
    let (far, has_offer) = accepted.recv().await.unwrap();
    assert!(!has_offer);
    (near, far)
}

#[test]
fn a_message_with_a_secret_closes_a_socket_on_any_host() {
    isolated(|world| {
        session(world, &leaks(world, ""), async |workload| {
            let (start, end) = VALUE.split_at(9);
            let fragments = [(start, Data::Text, false), (end, Data::Continue, true)];
            let fragments = fragments
                .map(|(text, kind, is_last)| Message::Frame(Frame::message(text, OpCode::Data(kind), is_last)));
            for messages in [fragments.into(), vec![Message::binary(gzip(VALUE))], vec![Message::Ping(VALUE.into())]] {
                let (mut near, mut far) = open(world, workload, "site.test").await;
                near.send("harmless".into()).await.unwrap();
                assert_eq!(far.next().await.unwrap().unwrap(), "harmless".into());
                for message in messages {
                    near.send(message).await.unwrap();
                }
                let closing = loop {
                    if let Message::Close(frame) = near.next().await.unwrap().unwrap() {
                        break frame.unwrap();
                    }
                };
                assert_eq!(closing.code, CloseCode::Policy);
                assert_has(&closing.reason, "PAYMENTS_KEY");
                assert!(far.next().await.is_none_or(|message| message.is_err()));
            }
        });
        assert_eq!(details(world, "deny"), ["a message holds the value of `PAYMENTS_KEY`"; 3]);
    });
}

#[test]
fn a_sockets_capture_is_masked_with_a_value_that_is_listed_while_it_is_open() {
    isolated(|world| {
        let configuration = leaks(world, "[capture]\nbodies = '1KiB'");
        world.write("secrets.env", "OLD_KEY=made-up-0a9b8c7d6e5f\n");
        session(world, &configuration, async |workload| {
            let (mut near, _far) = open(world, workload, "site.test").await;
            world.write("secrets.env", format!("PAYMENTS_KEY={VALUE}\n"));
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            near.send(format!("the key is {VALUE}").into()).await.unwrap();
            assert!(near.next().await.unwrap().unwrap().is_close());
        });
        let opening = world.record(json!({ "event": "request", "decision": "allow" }));
        let shown = world.keyweir(&["audit", "show", opening["id"].as_str().unwrap()]).finish().ok();
        assert_has(&shown, "the key is [secret]");
        assert_lacks_value(&shown);
    });
}

#[test]
fn a_message_to_a_model_gets_an_error_and_its_socket_stays_open() {
    isolated(|world| {
        session(world, &leaks(world, "[providers.openai]\nsecret = 'env:OTHER_KEY'"), async |workload| {
            let (mut near, mut far) = open(world, workload, "api.openai.com").await;
            let create = |input: &str| json!({ "type": "response.create", "model": "m", "input": input }).to_string();
            near.send(create(VALUE).into()).await.unwrap();
            assert_has(near.next().await.unwrap().unwrap().to_text().unwrap(), "PAYMENTS_KEY");
            near.send(create("harmless").into()).await.unwrap();
            assert_eq!(far.next().await.unwrap().unwrap(), create("harmless").into());
        });
    });
}

#[test]
fn a_reload_that_turns_it_on_closes_a_socket_that_was_not_read() {
    isolated(|world| {
        world.origin.route_raw("/", |mut request| {
            std::future::ready(accept_websocket(&mut request, |mut socket| async move {
                while let Some(Ok(_)) = socket.next().await {}
            }))
        });
        world.configure(OPEN_SITE);
        let gateway = world.serve();
        world.keyweir(&["session", "create", "task"]).finish().ok();
        beside(world, world.keyweir(&["run", "--attach", "task", "--", "sh"]).shell(), async |workload| {
            let (mut near, _) = client_async("wss://site.test/", workload.tls("site.test", H1).await).await.unwrap();
            world.configure(&leaks(world, ""));
            gateway.signal(nix::sys::signal::Signal::SIGHUP);
            assert!(near.next().await.is_none_or(|message| message.is_err()));
        });
        world.record(json!({ "event": "response", "outcome": "rules_changed" }));
    });
}
