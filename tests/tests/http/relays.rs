//! WebSockets, and the modes that read nothing.

use futures_util::{SinkExt, StreamExt};
use keyweir_tests::{
    origin::{accept_websocket, reply},
    *,
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    net::{TcpListener, TcpStream},
};
use tokio_tungstenite::{
    client_async,
    tungstenite::{Error, Message, client::IntoClientRequest},
};

use crate::client::*;

const UNOPENED: &str = "[providers.pinned]\nhosts = ['pinned.test', 'private.test']\nmode = 'passthrough'\n\
                        [providers.db]\nhosts = ['db.test:5432', 'private.test:5432']\nmode = 'tcp'\n";

#[test]
fn a_websocket_is_relayed_with_or_without_a_credential() {
    isolated(|world| {
        world.origin.route_raw("/socket", async |mut request| {
            let is_keyed = request.headers()["authorization"] == format!("Bearer {OTHER_KEY}");
            accept_websocket(&mut request, async move |mut socket| {
                socket.send(is_keyed.to_string().into()).await.unwrap();
                while let Some(Ok(message)) = socket.next().await {
                    if message.is_text() || message.is_binary() {
                        socket.send(message).await.unwrap();
                    }
                }
            })
        });
        session(world, &format!("{OPEN_SITE}{KEYED}"), async |workload| {
            for (host, is_keyed) in [("site.test", "false"), ("keyed.test", "true")] {
                // This leaves an HTTP/2 connection in the pool, which an upgrade cannot use.
                assert_eq!(workload.verdict(&format!("https://{host}")), "200");
                let mut request = format!("wss://{host}/socket").into_client_request().unwrap();
                let login = format!("Bearer {}", workload.variable("TOKEN"));
                request.headers_mut().insert("authorization", login.parse().unwrap());
                let (mut socket, _) = client_async(request, workload.tls(host, H1).await).await.unwrap();
                assert_eq!(socket.next().await.unwrap().unwrap(), is_keyed.into());
                for message in [Message::text("hello"), Message::binary(vec![7; 300_000])] {
                    socket.send(message.clone()).await.unwrap();
                    assert_eq!(socket.next().await.unwrap().unwrap(), message);
                }
                socket.close(None).await.unwrap();
                assert!(socket.next().await.unwrap().unwrap().is_close());
                drop(socket);
                let request = world.record(json!({ "host": host, "path": "/socket" }));
                let response = world.record(json!({ "id": request["id"], "status": 101 }));
                assert!(response["bytes_up"].as_u64().unwrap() >= 300_000, "{response}");
            }
        });
    });
}

#[test]
fn a_frame_that_breaks_the_protocol_closes_both_sides_with_its_code() {
    // Masked with zeros: a reserved bit, an unknown opcode, and a text that is not UTF-8.
    let frames: [(&[u8], u16); 3] =
        [(b"\xc1\x80\0\0\0\0", 1002), (b"\x83\x80\0\0\0\0", 1002), (b"\x81\x81\0\0\0\0\xff", 1007)];
    let code_of = |message| match message {
        Some(Ok(Message::Close(Some(frame)))) => u16::from(frame.code),
        other => panic!("{other:?}"),
    };
    isolated(|world| {
        let (tell, mut origin_heard) = tokio::sync::mpsc::unbounded_channel();
        world.origin.route_raw("/socket", move |mut request| {
            let (is_broken, tell) = (request.uri().query() == Some("broken"), tell.clone());
            std::future::ready(accept_websocket(&mut request, async move |mut socket| {
                if is_broken {
                    socket.get_mut().write_all(b"\x81\x01\xff").await.unwrap();
                }
                tell.send(code_of(socket.next().await)).unwrap();
            }))
        });
        session(world, KEYED, async |workload| {
            let of_client = frames.map(|(frame, code)| ("", frame, code));
            for (query, frame, code) in of_client.into_iter().chain([("broken", &b""[..], 1007)]) {
                let stream = workload.tls("keyed.test", H1).await;
                let (mut socket, _) = client_async(format!("wss://keyed.test/socket?{query}"), stream).await.unwrap();
                socket.get_mut().write_all(frame).await.unwrap();
                socket.get_mut().flush().await.unwrap();
                assert_eq!((code_of(socket.next().await), origin_heard.recv().await), (code, Some(code)));
            }
        });
    });
}

#[test]
fn a_websocket_that_a_dialect_cannot_read_gets_426() {
    isolated(|world| {
        session(world, ANTHROPIC, async |workload| {
            let stream = workload.tls("api.anthropic.com", H1).await;
            let Err(Error::Http(reply)) = client_async("wss://api.anthropic.com/v1/models", stream).await else {
                panic!("the upgrade is refused")
            };
            assert_eq!(reply.status(), 426);
            assert_eq!(reply.headers()["x-keyweir-reason"], "websocket_not_inspected");
            assert_eq!(world.origin.connections(), 0);
        });
    });
}

#[test]
fn no_other_upgrade_opens_a_tunnel() {
    isolated(|world| {
        world.origin.route("/eager", |_| async { reply(101, &[("connection", "upgrade"), ("upgrade", "h2c")], "") });
        session(world, OPEN_SITE, async |workload| {
            let verdict =
                workload.verdict("--http1.1 -H 'connection: upgrade' -H 'upgrade: h2c' https://h1.site.test/eager");
            assert_eq!(verdict, "502 unreadable_reply");
            assert_eq!(world.origin.seen()[0].header("upgrade"), "");
            assert_eq!(workload.verdict("--http1.1 -X CONNECT https://site.test/"), "403 endpoint_not_allowed");
        });
    });
}

#[test]
fn passthrough_leaves_the_origins_own_tls_unopened() {
    isolated(|world| {
        session(world, UNOPENED, async |workload| {
            assert_eq!(workload.verdict("--cacert ../origin-ca.pem https://pinned.test/any"), "200");
            let closed = world.record(json!({ "event": "connection", "host": "pinned.test", "outcome": "open" }));
            assert_eq!(closed["provider"], "pinned");
            assert!(world.audit(json!({ "event": "request" })).is_empty());

            assert_eq!(workload.verdict("http://pinned.test/"), "403 host_not_allowed");
            // The name in the handshake counts, not the one that was looked up.
            assert_eq!(workload.verdict("--connect-to ::pinned.test: https://other.test/"), "403 host_not_allowed");
            assert_ne!(workload.shell.lock().sh("curl -k https://private.test").code, 0);
            world.record(json!({ "event": "connection", "host": "private.test", "reason": "address_not_allowed" }));
            assert_eq!(world.origin.connections(), 1);
        });
    });
}

#[test]
fn tcp_mode_carries_a_server_that_speaks_first_and_a_half_close() {
    isolated(|world| {
        session(world, UNOPENED, async |workload| {
            let listener = TcpListener::bind("0.0.0.0:5432").await.unwrap();
            for (host, reason) in [("private.test", "address_not_allowed"), ("other.test", "host_not_allowed")] {
                assert_eq!(read_rest(&mut workload.tcp(host, 5432)).await, "");
                world.record(json!({ "event": "connection", "host": host, "port": 5432, "reason": reason }));
            }
            let mut client = workload.tcp("db.test", 5432);
            let mut server = listener.accept().await.unwrap().0;
            write(&mut server, [1]).await;
            assert_eq!(client.read_u8().await.unwrap(), 1);
            write(&mut client, "question").await;
            client.shutdown().await.unwrap();
            assert_eq!(read_rest(&mut server).await, "question");
            write(&mut server, "answer").await;
            drop(server);
            assert_eq!(read_rest(&mut client).await, "answer");
            world.record(json!({ "host": "db.test", "outcome": "complete", "bytes_up": 8, "bytes_down": 7 }));
        });
    });
}

#[test]
fn another_protocol_on_an_inspected_port_goes_nowhere() {
    isolated(|world| {
        session(world, OPEN_SITE, async |workload| {
            let mut plain = workload.tcp("site.test", 443);
            write(&mut plain, "SSH-2.0-test\r\n").await;
            assert_eq!(read_rest(&mut plain).await, "");
            let mut inside_tls = workload.tls("a.site.test", H1).await;
            write(&mut inside_tls, [0, 1, 2, 3]).await;
            assert!(read_rest(&mut inside_tls).await.starts_with("HTTP/1.1 400"));
            for host in ["site.test", "a.site.test"] {
                world.record(json!({ "event": "connection", "host": host, "reason": "unknown_protocol" }));
            }
            assert_eq!(world.origin.connections(), 0);
        });
    });
}

/// Sends each byte in a segment of its own.
fn trickled(stream: TcpStream) -> DuplexStream {
    let (near, far) = tokio::io::duplex(1 << 16);
    let ((mut outgoing, mut incoming), (mut from_gateway, mut to_gateway)) =
        (tokio::io::split(far), stream.into_split());
    tokio::spawn(async move { tokio::io::copy(&mut from_gateway, &mut incoming).await });
    tokio::spawn(async move {
        while let Ok(byte) = outgoing.read_u8().await
            && to_gateway.write_u8(byte).await.is_ok()
        {
            std::thread::sleep(std::time::Duration::from_micros(200));
            tokio::task::yield_now().await;
        }
    });
    near
}

#[test]
fn a_client_hello_may_come_one_byte_at_a_time() {
    isolated(|world| {
        session(world, &format!("{OPEN_SITE}{UNOPENED}"), async |workload| {
            for (host, connector) in
                [("site.test", workload.connector(H2)), ("pinned.test", connector(&world.origin.ca_pem(), H2))]
            {
                // Only the hello tells the name.
                let stream = trickled(workload.tcp("unrelated.test", 443));
                let stream = connector.connect(host.try_into().unwrap(), stream).await.unwrap();
                assert_eq!(Client::over(stream, host, H2).await.get("/").await.status, 200);
                assert_eq!(world.origin.drain()[0].host, host);
            }
            let mut client = Client::over(trickled(workload.tcp("site.test", 80)), "site.test", H2).await;
            assert_eq!(client.get("/").await.status, 200);
        });
    });
}
