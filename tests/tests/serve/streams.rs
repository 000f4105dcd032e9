//! Connections that stay open while a test does something to the gateway, and servers that note who came.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, UdpSocket},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use keyweir_tests::{feed::Feed, *};

use crate::ways::Workload;

/// The rule for [`Canary::start`]'s first port.
pub const RELAY: &str = "[providers.relay]\nhosts = ['relay.test:7000']\nmode = 'tcp'\n";

/// curl, in the middle of a download.
pub struct Download(PathBuf);

/// Counts TCP connections and datagrams to a port of every address. It greets each connection and holds it open.
pub struct Canary(Arc<AtomicUsize>);

impl Download {
    /// A streamed HTTP reply. It ends properly when the feed is dropped.
    pub fn of_stream(world: &World, workload: &mut Workload, option: &str) -> (Self, Feed) {
        let (sender, feeds) = mpsc::channel();
        world.origin.route("/stream", move |_| {
            let (mut feed, reply) = origin::stream(&[]);
            feed.try_send_data("hello\n".into()).unwrap();
            sender.send(feed).unwrap();
            async { reply }
        });
        (Self::start(world, workload, &format!("{option} https://site.test/stream")), feeds.recv().unwrap())
    }

    /// A connection under [`RELAY`]. curl's gopher is plain TCP that can go through a proxy.
    pub fn of_relay(world: &World, workload: &mut Workload) -> Self {
        Self::start(world, workload, "--proxytunnel gopher://relay.test:7000/")
    }

    fn start(world: &World, workload: &mut Workload, arguments: &str) -> Self {
        let file = tempfile::NamedTempFile::new_in(world.path("home")).unwrap().keep().unwrap().1;
        workload.sh(&format!("(curl -sN {arguments}; echo \"exit $?\") >{} 2>&1 &", file.display())).ok();
        let download = Self(file);
        let first = until("the first line", || Some(download.so_far()).filter(|text| text.contains('\n')));
        assert_eq!(first, "hello\n", "{:?} {arguments}", workload.way);
        download
    }

    pub fn so_far(&self) -> String {
        fs::read_to_string(&self.0).unwrap_or_default()
    }

    /// Waits for curl's exit code.
    pub fn end(&self) -> i32 {
        until("a download to end", || self.so_far().split_once("exit ")?.1.strip_suffix('\n')?.parse().ok())
    }
}

impl Canary {
    pub fn start(port: u16) -> Self {
        let (tcp, udp) = (TcpListener::bind(("::", port)).unwrap(), UdpSocket::bind(("::", port)).unwrap());
        let count = Arc::new(AtomicUsize::new(0));
        let (connections, datagrams) = (count.clone(), count.clone());
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                connections.fetch_add(1, SeqCst);
                thread::spawn(move || stream.write_all(b"hello\n").and_then(|()| stream.read_to_end(&mut Vec::new())));
            }
        });
        thread::spawn(move || {
            while udp.recv(&mut [0; 64]).is_ok() {
                datagrams.fetch_add(1, SeqCst);
            }
        });
        Self(count)
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}
