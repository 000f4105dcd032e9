//! No request fails, and no stream is cut.

use std::{
    fs,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use keyweir_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio_tungstenite::tungstenite::{self, WebSocket};

use super::{client::*, *};
use crate::{
    streams::{Canary, Download, RELAY},
    ways::*,
};

/// Sets the flag even if the test fails, so that its threads end.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// A WebSocket to an origin that repeats each message.
pub fn echo_socket(world: &World, login: &Login) -> WebSocket<Tls> {
    world.origin.route_raw("/socket", |mut request| {
        std::future::ready(origin::accept_websocket(&mut request, async |mut socket| {
            while let Some(Ok(message)) = socket.next().await {
                let _ = socket.send(message).await;
            }
        }))
    });
    tungstenite::client("wss://site.test/socket", login.tls("site.test")).unwrap().0
}

pub fn echoes(socket: &mut WebSocket<Tls>) -> bool {
    socket.send("again".into()).is_ok() && socket.read().is_ok_and(|message| message == "again".into())
}

#[test]
fn a_takeover_under_200_open_streams_and_steady_new_requests_fails_none_of_them() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let mut old = world.serve();
        let logins: Vec<Login> = (0..4).map(|number| Login::create(world, &format!("task-{number}"), &[])).collect();
        let feeds = streams(world);
        let mut open: Vec<_> = (0..200).map(|number| (logins[number % 4].stream(), feeds.recv().unwrap())).collect();

        let (is_done, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
        let steady = |login: &Login, reuses_connections: bool| {
            let mut kept = None;
            while !is_done.load(SeqCst) {
                let mut connection = kept.take().unwrap_or_else(|| login.site());
                let answer = connection.ask("POST /steady");
                assert_eq!(answer.verdict(), "200");
                kept = (reuses_connections && !answer.closes()).then_some(connection);
                answered.fetch_add(1, SeqCst);
            }
        };
        let more_requests = || {
            let wanted = answered.load(SeqCst) + 40;
            until("more requests", || (answered.load(SeqCst) > wanted).then_some(()));
        };
        let mut new = thread::scope(|scope| {
            let _ending = SetOnDrop(&is_done);
            for (number, login) in logins.iter().enumerate() {
                scope.spawn(move || steady(login, number % 2 == 0));
            }
            more_requests();
            let new = take_over(world);
            more_requests();
            thread::sleep(Duration::from_millis(1500));
            for (mut stream, mut feed) in open.drain(..) {
                say(&mut feed, "the end\n");
                drop(feed);
                assert_eq!([stream.chunk().unwrap(), stream.chunk().unwrap()], ["the end\n", ""]);
            }
            assert_eq!(old.wait(), 0);
            more_requests();
            new
        });

        new.signal(Signal::SIGTERM);
        assert_eq!(new.wait(), 0);
        let requests = answered.load(SeqCst) + 200;
        assert_eq!(world.origin.seen().len(), requests);
        assert_eq!(world.audit(json!({ "event": "request" })).len(), requests);
        assert_eq!(world.audit(json!({ "event": "response", "status": 200 })).len(), requests);
        host(world, "keyweir audit verify");
    });
}

#[test]
fn connections_that_were_idle_or_silent_are_served_after_a_takeover() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let mut old = world.serve();
        let login = Login::create(world, "task", &[]);
        let feeds = streams(world);
        let (idle, silent, mut streaming) = (login.idle_site(), login.site(), login.stream());
        let mut socket = echo_socket(world, &login);

        let _new = take_over(world);
        thread::sleep(Duration::from_millis(1500));
        drop(feeds.recv().unwrap());
        assert_eq!(streaming.chunk().unwrap(), "");
        for mut connection in [idle, silent, streaming] {
            let answer = connection.ask("POST /");
            assert!(answer.status == 200 && answer.closes());
        }
        assert!(echoes(&mut socket) && is_running(&mut old));
        drop(socket);
        assert_eq!(old.wait(), 0);
        assert!(!login.site().ask("GET /").closes());
    });
}

#[test]
fn every_way_in_carries_on_through_two_takeovers() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{RELAY}[limits]\ndrain = '1s'\n{ALL_WAYS}"));
        let _relay = Canary::start(7000);
        let mut first = world.serve();
        let mut workloads = Way::ALL.map(|way| way.enter(world));
        let streams = workloads.each_mut().map(|workload| Download::of_stream(world, workload, "--http2"));
        let relays = workloads.each_mut().map(|workload| Download::of_relay(world, workload));
        let file = |workload: &Workload| world.path(&format!("home/{}.codes", workload.way.name()));
        for workload in &mut workloads {
            let script = format!(
                "while [ ! -e stop ]; do for version in --http2 --http1.1; do
                    curl -s $version --rate 20/s -w ' %{{http_code}}\\n' 'https://site.test/[1-5]' || echo failed
                done; done >{0} 2>&1 && echo stopped >>{0} &",
                file(workload).display()
            );
            workload.sh(&script).ok();
        }
        let watch = "while [ ! -e stop ]; do [ -e kit/ready ] || exit 1; sleep 0.01; done";
        let mut watcher = world.command("sh").args(["-c", watch]).background();
        let codes = || workloads.each_ref().map(|workload| fs::read_to_string(file(workload)).unwrap_or_default());
        let more_requests = || {
            let before = codes().map(|text| text.lines().count());
            let has_grown = |(text, before): (&String, usize)| text.lines().count() >= before + 10;
            until("more requests", || codes().iter().zip(before).all(has_grown).then_some(()));
        };

        more_requests();
        let mut second = take_over(world);
        more_requests();
        let _third = take_over(world);
        assert_eq!(second.wait(), 0);
        more_requests();
        world.write("home/stop", "");
        until("the loops to stop", || codes().iter().all(|text| text.ends_with("stopped\n")).then_some(()));
        for text in codes() {
            assert!(text.lines().all(|line| line == "stopped" || line == format!("{OK} 200")), "{text}");
        }
        assert_eq!(watcher.wait(), 0, "the airlock was not ready for a moment");
        for (download, feed) in streams {
            drop(feed);
            assert_eq!(download.end(), 0);
        }
        assert!(is_running(&mut first) && relays.iter().all(|relay| relay.so_far() == "hello\n"));
        for way in Way::ALL {
            host(world, &format!("keyweir session revoke {}", way.name()));
        }
        assert_eq!(first.wait(), 0);
        until("the airlock to close", || (!world.path("home/kit/ready").exists()).then_some(()));
        host(world, "keyweir audit verify");
    });
}

#[test]
fn an_address_that_a_workload_has_cached_still_leads_to_its_name() {
    isolated(|world| {
        let database = "[providers.db]\nhosts = ['*.db.test:7000']\nmode = 'tcp'\n";
        world.configure(&format!("{database}{ALL_WAYS}"));
        let _database = Canary::start(7000);
        let mut old = world.serve();
        let mut workloads = [Way::Airlock, Way::Router].map(|way| way.enter(world));
        let look_up = "getent ahostsv4 one.db.test | head -n 1 | cut -d ' ' -f 1";
        let addresses = workloads.each_mut().map(|workload| workload.sh(look_up).ok());

        let _new = take_over(world);
        assert_eq!(old.wait(), 0);
        for (workload, address) in workloads.iter_mut().zip(addresses) {
            let greeting = workload.sh(&format!("socat -t 60 - TCP:{}:7000", address.trim())).ok();
            assert_eq!(greeting, "hello\n", "{:?}", workload.way);
        }
    });
}

#[test]
fn a_retired_process_stops_like_any_other_and_leaves_the_gateway_alone() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{PROXY}"));
        let mut old = world.serve();
        let login = Login::create(world, "task", &["--socket", &world.path("task.sock").display().to_string()]);
        let _feeds = streams(world);
        let mut stream = login.stream();
        let _new = take_over(world);

        old.signal(Signal::SIGHUP);
        until("a warning", || old.log().contains("does not reload").then_some(()));
        old.signal(Signal::SIGTERM);
        assert_eq!(old.wait(), 0);
        stream.assert_cut();
        assert!(world.path("task.sock").exists());
        login.idle_site();
        host(world, "keyweir ready");
        fails_to_start(world, "another `keyweir serve`");
    });
}
