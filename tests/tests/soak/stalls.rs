//! One session reads nothing, or stops in the middle of sending, in every way that it can. Memory stays under a cap.

use std::{any::Any, io::Write, time::Duration};

use bytes::Bytes;
use futures_util::{SinkExt, future::join_all};
use http::Request;
use keyweir_tests::{
    origin::{Reply, accept_websocket, reply},
    *,
};
use tokio::{io::AsyncWriteExt, net::TcpListener, time::timeout};
use tokio_tungstenite::{client_async, tungstenite::Message};

use crate::{
    gateway::{KEYED, MEMORY_CAP, MIB, configure, descriptors, peak, report, stop},
    workload::{Client, Http, MODEL_HOST, Workload},
};

/// The gateway cannot see a client leave behind an upload that nobody reads, so only `first_byte` ends those.
const LIMITS: &str = "[limits]\nbody = '8MiB'\nbodies_per_session = '32MiB'\nhandshake = '60s'\nfirst_byte = '8s'\n";
const RELAYED: &str = "[providers.relayed]\nhosts = ['relayed.test:7000']\nmode = 'tcp'\n";
/// With nothing counted, the stalls of one kind would hold `STALLS * SIZE`, which is four times the cap.
const STALLS: usize = 200;
const SIZE: usize = 8 << 20;
/// How long a stall gets to fill every buffer on its way.
const FILL_TIME: Duration = Duration::from_secs(5);

static ZEROS: [u8; SIZE] = [0; SIZE];

/// Keeps a stalled connection open. It is `None` where the gateway has refused or closed it.
type Stalled = Option<Box<dyn Any + Send>>;

#[test]
#[ignore = "make soak"]
fn slow_readers_and_stalled_uploads_stay_under_a_memory_cap() {
    isolated(|world| {
        configure(world, &format!("{KEYED}{RELAYED}{LIMITS}"));
        serve_large_things(world);
        let gateway = world.serve();
        let [staller, bystander] = ["one", "two"].map(|name| Workload::start(world, name));
        let check = |name: String, stalls: Vec<Stalled>| {
            let open = stalls.iter().flatten().count();
            report(format!("{name}: {open} of {STALLS} stay open; peak memory so far {} MiB", peak(&gateway) / MIB));
            assert!(open > 0 && peak(&gateway) < MEMORY_CAP, "{name}");
            assert_eq!(bystander.ask_model(), "200", "{name}");
            drop(stalls);
            until("the memory to be given back", || holds_nothing(world).then_some(()));
            assert_eq!(staller.ask_model(), "200", "{name}");
        };
        for (version, http) in [("HTTP/1.1", Http::One), ("HTTP/2", Http::Two)] {
            for (host, path) in [
                ("site.test", "/large"),
                ("h1.site.test", "/large"),
                ("keyed.test", "/large"),
                ("h1.keyed.test", "/gzip"),
            ] {
                let stalls = stall(&staller, move |client| unread_reply(client, http, host, path));
                check(format!("unread replies over {version} from {host}{path}"), stalls);
            }
            for (host, path) in [("site.test", "/deaf"), ("h1.keyed.test", "/deaf")] {
                let stalls = stall(&staller, move |client| unread_upload(client, http, host, path));
                check(format!("uploads over {version} that {host} leaves unread"), stalls);
            }
        }
        for framing in
            [format!("content-length: {SIZE}\r\n\r\n"), format!("transfer-encoding: chunked\r\n\r\n{SIZE:x}\r\n")]
        {
            let name = format!("unfinished bodies with {}", framing.split(':').next().unwrap());
            check(name, stall(&staller, move |client| unfinished_body(client, framing.clone())));
        }
        for host in ["site.test", "keyed.test"] {
            check(format!("unread WebSockets to {host}"), stall(&staller, move |client| unread_socket(client, host)));
        }
        check("unfinished WebSocket messages".into(), stall(&staller, unfinished_message));
        check("unread TCP relays".into(), stall(&staller, unread_relay));
        drop(staller);
        until("descriptors to be given back", || (descriptors(&gateway) < 600).then_some(()));
        stop(world, gateway);
    });
}

fn holds_nothing(world: &World) -> bool {
    let mut curl = world.command("curl");
    let metrics = curl.args(["-sS", "--unix-socket", "../state/admin.sock", "http://localhost/metrics"]).finish().ok();
    metrics.lines().any(|line| line == "keyweir_held_body_bytes 0")
}

/// The origin's side: replies, messages and a TCP stream that are large, and a path that reads nothing.
fn serve_large_things(world: &World) {
    // Counting numbers compress, but not to nothing.
    let text: Bytes = (0u64..).flat_map(|number| format!("{number} ").into_bytes()).take(SIZE).collect();
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&text).unwrap();
    let gzip = Bytes::from(encoder.finish().unwrap());
    for (path, encoding, body) in [("/large", "identity", text.clone()), ("/gzip", "gzip", gzip)] {
        let headers = [("content-type", "text/plain"), ("content-encoding", encoding)];
        world.origin.route_raw(path, move |_| std::future::ready(reply(200, &headers, body.clone())));
    }
    world.origin.route_raw("/deaf", async |request| {
        let _unread = request;
        std::future::pending::<Reply>().await
    });
    let piece = text.slice(..SIZE / 64);
    world.origin.route_raw("/socket", move |mut request| {
        let piece = piece.clone();
        std::future::ready(accept_websocket(&mut request, async move |mut socket| {
            for _ in 0..64 {
                let _ = socket.send(Message::binary(piece.clone())).await;
            }
            tokio::time::sleep(4 * FILL_TIME).await;
        }))
    });
    let listener = world.runtime.block_on(TcpListener::bind((ORIGIN, 7000))).unwrap();
    world.runtime.spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let text = text.clone();
            tokio::spawn(async move { stream.write_all(&text).await });
        }
    });
}

/// Begins [`STALLS`] stalls at once, and gives them time to fill.
fn stall<F: Future<Output = Stalled> + Send + 'static>(
    workload: &Workload,
    one: impl Fn(Client) -> F + Send + 'static,
) -> Vec<Stalled> {
    workload.run(async move |client| {
        let each: Vec<F> = (0..STALLS).map(|_| one(client.clone())).collect();
        tokio::join!(join_all(each), tokio::time::sleep(FILL_TIME)).0
    })
}

async fn unread_reply(client: Client, http: Http, host: &str, path: &str) -> Stalled {
    let mut connection = client.connect(host, http).await.ok()?;
    let request = Request::get(format!("https://{host}{path}")).header("host", host).body(Default::default());
    let reply = connection.send(request.unwrap()).await.ok()?;
    reply.status().is_success().then(|| Box::new((connection, reply)) as _)
}

async fn unread_upload(client: Client, http: Http, host: &str, path: &str) -> Stalled {
    let (mut connection, request) = (client.connect(host, http).await.ok()?, client.post(host, path, &ZEROS[..]));
    let mut sending = Box::pin(async move { connection.send(request).await });
    timeout(FILL_TIME, &mut sending).await.is_err().then(|| Box::new(sending) as _)
}

/// A body that the gateway must hold whole, all but its end.
async fn unfinished_body(client: Client, framing: String) -> Stalled {
    let head = format!("POST /v1/messages HTTP/1.1\r\nhost: {MODEL_HOST}\r\n{framing}");
    send_all_but_the_end(client.tls(MODEL_HOST, Http::One).await.ok()?, head.as_bytes()).await
}

async fn unfinished_message(client: Client) -> Stalled {
    let stream = client.tls("keyed.test", Http::One).await.ok()?;
    let (socket, _) = client_async("wss://keyed.test/socket", stream).await.ok()?;
    // A binary frame with a length of 64 bits, masked with zeros.
    let head = [&[0x82, 0xff][..], &(SIZE as u64).to_be_bytes(), &[0; 4]].concat();
    send_all_but_the_end(socket.into_inner(), &head).await
}

async fn send_all_but_the_end(mut stream: impl AsyncWriteExt + Send + Unpin + 'static, head: &[u8]) -> Stalled {
    stream.write_all(head).await.ok()?;
    timeout(FILL_TIME, stream.write_all(&ZEROS[1..])).await.unwrap_or(Ok(())).ok()?;
    Some(Box::new(stream))
}

async fn unread_socket(client: Client, host: &str) -> Stalled {
    let stream = client.tls(host, Http::One).await.ok()?;
    Some(Box::new(client_async(format!("wss://{host}/socket"), stream).await.ok()?))
}

async fn unread_relay(client: Client) -> Stalled {
    Some(Box::new(client.tcp("relayed.test", 7000).await.ok()?))
}
