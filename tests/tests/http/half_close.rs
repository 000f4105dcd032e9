//! A client that shuts its sending side gets its reply, and one that has left frees its request.

use std::time::Duration;

use keyweir_tests::{origin::stream, *};
use serde_json::json;
use tokio::{io::AsyncWriteExt, sync::Semaphore, time::sleep};

use crate::client::*;

#[test]
fn a_client_that_half_closes_gets_its_whole_reply() {
    isolated(|world| {
        // The origin answers no request before its client has half closed.
        static HALF_CLOSED: Semaphore = Semaphore::const_new(0);
        world.origin.route("*", |seen| async move {
            HALF_CLOSED.acquire().await.unwrap().forget();
            let (head_pause, body_pause) = seen.target[1..].split_once('/').unwrap();
            let [head_pause, body_pause] =
                [head_pause, body_pause].map(|ms| Duration::from_millis(ms.parse().unwrap()));
            sleep(head_pause).await;
            let (mut feed, reply) = stream(&[("content-length", "4")]);
            tokio::spawn(async move {
                sleep(body_pause).await;
                feed.send_data(seen.body).await.unwrap();
            });
            reply
        });
        session(world, OPEN_SITE, async |workload| {
            for pauses in ["0/0", "1200/0", "100/1700"] {
                let request = format!("POST /{pauses} HTTP/1.1\r\nhost: site.test\r\ncontent-length: 4\r\n\r\necho");
                let (mut plain, mut tls) = (workload.tcp("site.test", 80), workload.tls("site.test", H1).await);
                write(&mut plain, &request).await;
                plain.shutdown().await.unwrap();
                write(&mut tls, &request).await;
                tls.shutdown().await.unwrap();
                HALF_CLOSED.add_permits(2);
                for reply in [read_rest(&mut plain).await, read_rest(&mut tls).await] {
                    assert!(reply.starts_with("HTTP/1.1 200 OK\r\n") && reply.ends_with("\r\n\r\necho"), "{reply}");
                }
            }
            until("the records", || (world.audit(json!({ "outcome": "complete" })).len() == 6).then_some(()));
        });
    });
}

#[test]
fn a_client_that_leaves_before_a_silent_origin_answers_frees_its_request() {
    isolated(|world| {
        world.origin.route("/", |_| std::future::pending());
        session(world, OPEN_SITE, async |workload| {
            for half_closes_first in [false, true] {
                let host = format!("{half_closes_first}.site.test");
                let mut client = workload.tls(&host, H1).await;
                write(&mut client, format!("GET / HTTP/1.1\r\nhost: {host}\r\n\r\n")).await;
                let request = world.record(json!({ "event": "request", "host": host }));
                // Nothing is left unread, which would make the kernel send a reset.
                let _ = tokio::time::timeout(Duration::from_millis(100), read_rest(&mut client)).await;
                if half_closes_first {
                    client.shutdown().await.unwrap();
                    let _ = tokio::time::timeout(Duration::from_millis(700), read_rest(&mut client)).await;
                }
                drop(client);
                world.record(json!({ "id": request["id"], "outcome": "client_closed" }));
            }
        });
    });
}
