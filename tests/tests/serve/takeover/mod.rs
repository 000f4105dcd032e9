//! `keyweir serve --takeover`.

#![expect(clippy::disallowed_methods, reason = "a test's client dials the gateway directly")]

mod client;
mod failures;
mod rules;
mod state;
mod systemd;
mod traffic;

use std::{process::Command, sync::mpsc};

use keyweir_tests::{feed::Feed, *};

/// A short drain shows that a takeover does not go by it.
const PROXY: &str = "[limits]\ndrain = '1s'\nhandshake = '60s'\n[listen]\nproxy = '127.0.0.10:3128'\n";

fn takeover(world: &World) -> Command {
    world.keyweir(&["serve", "--takeover", "-c", "../keyweir.toml"])
}

#[track_caller]
fn until_ready(mut gateway: Background) -> Background {
    until("the new gateway", || {
        assert!(is_running(&mut gateway), "it ended");
        gateway.log().contains("ready;").then_some(())
    });
    gateway
}

#[track_caller]
fn take_over(world: &World) -> Background {
    until_ready(takeover(world).background())
}

fn is_running(process: &mut Background) -> bool {
    process.child.try_wait().unwrap().is_none()
}

/// Makes `/stream` a reply that starts with `hello`, and ends when its feed is dropped.
fn streams(world: &World) -> mpsc::Receiver<Feed> {
    let (sender, feeds) = mpsc::channel();
    world.origin.route("/stream", move |_| {
        let (mut feed, reply) = origin::stream(&[]);
        say(&mut feed, "hello\n");
        sender.send(feed).unwrap();
        async { reply }
    });
    feeds
}

fn say(feed: &mut Feed, text: &'static str) {
    feed.try_send_data(text.into()).unwrap();
}
