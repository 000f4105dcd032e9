//! A long, paced mix of all that a gateway does. Whatever leaks for each request, connection or session shows.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use keyweir_tests::{
    origin::{accept_websocket, reply, stream},
    *,
};
use serde_json::json;
use tokio::time::MissedTickBehavior;

use crate::{
    gateway::{MIB, configure, descriptors, peak, report, resident, stop},
    workload::{Client, Http, MODEL_HOST, SHORT, Workload},
};

/// Between the starts of two rounds of one session.
const PACE: Duration = Duration::from_millis(400);
const REQUESTS_A_ROUND: u64 = 20;
const SAMPLES: u32 = 120;

fn routes(world: &World) {
    let download = Bytes::from(vec![b'x'; 512 << 10]);
    world.origin.route_raw("/download", move |_| std::future::ready(reply(200, &[], download.clone())));
    world.origin.route_raw("/endless", async |_| {
        let (mut feed, reply) = stream(&[]);
        tokio::spawn(async move {
            while feed.send_data("more".into()).await.is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        reply
    });
    world.origin.route_raw("/broken", async |_| {
        let (feed, reply) = stream(&[]);
        feed.abort(std::io::ErrorKind::ConnectionReset.into());
        reply
    });
    world.origin.route_raw("/v1/messages", async |request| {
        let _ = http_body_util::BodyExt::collect(request.into_body()).await;
        let (mut feed, reply) = stream(&[("content-type", "text/event-stream")]);
        tokio::spawn(async move {
            let usage = json!({ "type": "message_delta", "usage": { "output_tokens": 3 } });
            for event in [json!({ "type": "ping" }), json!({ "echo": ANTHROPIC_KEY }), usage] {
                let _ = feed.send_data(format!("data: {event}\n\n").into()).await;
            }
        });
        reply
    });
    world.origin.route_raw("/socket", async |mut request| {
        accept_websocket(&mut request, async |socket| {
            let (echo, messages) = socket.split();
            let _ = messages.forward(echo).await;
        })
    });
}

async fn load(client: Client, rounds: Arc<AtomicU64>) {
    let messages = json!([{ "role": "user", "content": "word ".repeat(10_000) }]);
    let tools = json!([{ "type": "web_search_20250305", "name": "web_search" }]);
    let long = Bytes::from(json!({ "model": "m", "tools": tools, "messages": messages }).to_string());
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(&long).unwrap();
    let gzip = Bytes::from(gzip.finish().unwrap());
    // These two live for the whole run.
    let mut model = client.connect(MODEL_HOST, Http::Two).await.unwrap();
    let mut site = client.connect("h1.site.test", Http::One).await.unwrap();
    let datagrams = tokio::net::UdpSocket::bind("0.0.0.0:0").await.unwrap();
    let mut pace = tokio::time::interval(PACE);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        pace.tick().await;
        let round = rounds.fetch_add(1, Relaxed);
        for _ in 0..5 {
            assert_eq!(model.ask(client.message(SHORT)).await, "200");
            assert_eq!(site.ask(client.post("h1.site.test", "/", SHORT)).await, "200");
        }
        assert_eq!(model.ask(client.message(long.clone())).await, "200");
        assert_eq!(model.ask(client.encoded_message("gzip", gzip.clone())).await, "200");
        assert_eq!(model.ask(client.message("{")).await, "400 unreadable_body");
        assert_eq!(site.ask(client.post("h1.site.test", "/download", "")).await, "200");

        let (http, host) = [(Http::One, "h1.site.test"), (Http::Two, "site.test")][round as usize % 2];
        let mut brief = client.connect(host, http).await.unwrap();
        assert_eq!(brief.send(client.post(host, "/endless", "")).await.unwrap().status(), 200);
        drop(brief);
        assert_ne!(client.once(host, http, client.post(host, "/broken", "")).await, "200");
        for (domain, verdict) in [("site.test", "200"), ("unlisted.test", "403 host_not_allowed")] {
            let host = format!("{round}.{domain}");
            assert_eq!(client.once(&host, http, client.post(&host, "/", "")).await, verdict);
        }
        assert_eq!(client.once(MODEL_HOST, http, client.message(SHORT)).await, "200");

        let tls = client.tls("site.test", Http::One).await.unwrap();
        let (mut socket, _) = tokio_tungstenite::client_async("wss://site.test/socket", tls).await.unwrap();
        socket.send("hello".into()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap().to_text().unwrap(), "hello");
        let _ = datagrams.send_to(b"refused", "site.test:443").await;
    }
}

#[test]
#[ignore = "make soak"]
fn memory_and_descriptors_stay_flat_under_mixed_load() {
    isolated(|world| {
        let minutes: u64 = std::env::var("SOAK_MINUTES").map_or(30, |text| text.parse().expect("whole minutes"));
        configure(world, "[audit]\nrotate = '4MiB'\nkeep_size = '32MiB'\n");
        routes(world);
        let gateway = world.serve();
        let workloads = ["one", "two"].map(|name| Workload::start(world, name));
        let rounds = Arc::new(AtomicU64::new(0));
        let loads = workloads.each_ref().map(|workload| workload.spawn(|client| load(client, rounds.clone())));

        let (started, mut samples) = (Instant::now(), Vec::new());
        for sample in 1..=SAMPLES {
            let name = format!("brief-{sample}");
            let socket = world.path(&format!("{name}.sock"));
            world.keyweir(&["session", "create", &name, "--airlock"]).arg(socket).finish().ok();
            assert_eq!(Workload::start(world, &name).ask_model(), "200");
            world.keyweir(&["session", "revoke", &name]).finish().ok();
            if sample % 4 == 0 {
                gateway.signal(nix::sys::signal::SIGHUP);
            }
            std::thread::sleep(
                (Duration::from_secs(60 * minutes) * sample / SAMPLES).saturating_sub(started.elapsed()),
            );
            assert!(!loads.iter().any(|load| load.is_finished()), "a request had the wrong answer");
            samples.push((resident(&gateway), descriptors(&gateway)));
        }
        loads.iter().for_each(|load| load.abort());

        let medians = |pick: fn(&(u64, u64)) -> u64| -> Vec<u64> {
            let median = |quarter: &[(u64, u64)]| {
                let mut values: Vec<u64> = quarter.iter().map(pick).collect();
                values.sort_unstable();
                values[values.len() / 2]
            };
            samples.chunks(samples.len() / 4).map(median).collect()
        };
        let (memory, open) = (medians(|sample| sample.0), medians(|sample| sample.1));
        report(format!(
            "mixed load: {minutes} min, {} requests, {SAMPLES} sessions; medians by quarter: resident MiB {:.1?}, \
             descriptors {open:?}; peak {} MiB",
            rounds.load(Relaxed) * REQUESTS_A_ROUND,
            memory.iter().map(|bytes| *bytes as f64 / MIB as f64).collect::<Vec<_>>(),
            peak(&gateway) / MIB,
        ));
        // The first quarter fills the caches.
        assert!(memory[3] <= memory[1] + memory[1] / 10, "memory grew: {samples:?}");
        assert!(open[3] <= open[1] + 16, "descriptors grew: {samples:?}");
        stop(world, gateway);
    });
}
