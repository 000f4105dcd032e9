//! `[leaks]`, as a workload and an operator meet it. The search itself is tested in gateway/src/inspect/leaks/.

#[path = "../http/client.rs"]
#[allow(dead_code, reason = "each suite uses a part of it")]
mod client;
mod requests;
mod settings;
mod shown;
mod sockets;
mod streams;

use base64::prelude::{BASE64_STANDARD, Engine};
use keyweir_tests::{origin::*, *};
use serde_json::{Value, json};

use self::client::*;

/// The value of `PAYMENTS_KEY`, which a host's name can hold too.
const VALUE: &str = "made-up-4c1d9e7b2a6f8053";
const REFUSED: &str = "403 secret_in_request";

/// Writes the file of values, and returns a configuration that lists it. More keys of `[leaks]` may follow.
fn leaks(world: &World, more: &str) -> String {
    world.write("secrets.env", format!("\u{feff}DEBUG=true\r\nexport PAYMENTS_KEY=\"{VALUE}\" # live\r\n"));
    format!("{OPEN_SITE}[leaks]\nfiles = ['secrets.env']\n{more}\n")
}

/// A session that ends in good order. The record of a secret in a stream is only queued, so a kill could lose it.
fn session(world: &World, configuration: &str, test: impl AsyncFnOnce(&Workload)) {
    world.configure(configuration);
    beside(world, world.workload(), test).process.wait();
}

/// The `detail` of each request that held a secret.
fn details(world: &World, decision: &str) -> Vec<Value> {
    let fields = json!({ "event": "request", "decision": decision, "reason": "secret_in_request" });
    world.audit(fields).into_iter().map(|mut record| record["detail"].take()).collect()
}

#[track_caller]
fn assert_lacks_value(text: &str) {
    let encoded = BASE64_STANDARD.encode(VALUE);
    assert!(!text.contains(&VALUE[..16]) && !text.contains(&encoded[..16]), "the value is in:\n{text}");
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, &content.as_ref().repeat(3)).unwrap();
    encoder.finish().unwrap()
}
