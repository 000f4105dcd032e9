//! The Autobahn suite as a workload. With a credential the gateway reads each frame, so it is the one under test.

use std::collections::BTreeMap;

use futures_util::{SinkExt, StreamExt};
use keyweir_tests::{origin::accept_websocket, *};
use serde_json::{Value, json};

use crate::gateway::{KEYED, report};

/// The suite's verdicts that are no failure. The last is for compression, which the gateway does not offer.
const PASSES: [&str; 4] = ["OK", "NON-STRICT", "INFORMATIONAL", "UNIMPLEMENTED"];

#[test]
#[ignore = "make soak"]
fn the_autobahn_suite_passes_through_a_provider_with_a_credential() {
    let Some(wstest) = tool("autobahn/bin/wstest") else { return };
    isolated(|world| {
        world.configure(KEYED);
        world.origin.route_raw("/echo", |mut request| {
            std::future::ready(accept_websocket(&mut request, async |mut socket| {
                while let Some(Ok(message)) = socket.next().await {
                    if (message.is_text() || message.is_binary()) && socket.send(message).await.is_err() {
                        break;
                    }
                }
            }))
        });
        let server = json!({ "agent": "keyweir", "url": "wss://keyed.test/echo", "hostname": "keyed.test" });
        let plan = json!({ "outdir": "results", "servers": [server], "cases": ["*"], "exclude-cases": [] });
        world.write("home/plan.json", plan.to_string());
        world.run().args([&wstest, "--mode", "fuzzingclient", "--spec", "plan.json"]).finish().ok();

        let results = std::fs::read(world.path("home/results/index.json")).unwrap();
        let results: Value = serde_json::from_slice(&results).unwrap();
        let cases = results["keyweir"].as_object().unwrap();
        let (mut counts, mut failed) = (BTreeMap::<&str, usize>::new(), Vec::new());
        for (case, result) in cases {
            let verdicts = ["behavior", "behaviorClose"].map(|key| result[key].as_str().unwrap());
            *counts.entry(verdicts[0]).or_default() += 1;
            if !verdicts.iter().all(|verdict| PASSES.contains(verdict)) {
                failed.push(format!("{case}: {verdicts:?}"));
            }
        }
        report(format!("Autobahn: {} cases, {counts:?}", cases.len()));
        assert!(cases.len() > 300 && failed.is_empty(), "{failed:#?}");
    });
}
