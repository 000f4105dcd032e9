//! `--host-port` and `--publish`.

#![expect(clippy::disallowed_methods, reason = "the tests are the machine's own clients")]

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use keyweir_tests::*;
use serde_json::{Value, json};

use crate::user::User;

for_both_users!(a_host_port_leads_to_either_family, a_published_port_is_on_the_machines_loopback_alone);

/// Sends 8 MiB, closes its half, and expects all of it back.
const ECHO_CLIENT: &str = r#"python3 -c '
import os, socket, sys
data = os.urandom(8 << 20)
line = socket.create_connection((sys.argv[1], int(sys.argv[2])))
line.sendall(data)
line.shutdown(socket.SHUT_WR)
assert line.makefile("rb").read() == data'"#;
/// Answers each client once that has closed its half. It returns when it is listening.
const ECHO_SERVER: &str = r#"python3 -c '
import os, socket, sys
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=socket.getaddrinfo(sys.argv[1], 0)[0][0])
while os.fork() == 0:
    line = server.accept()[0]
    line.sendall(line.makefile("rb").read())
    line.shutdown(socket.SHUT_WR)'"#;

fn echo_server(address: &str) {
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut all = Vec::new();
            let _ = stream.read_to_end(&mut all).and_then(|_| stream.write_all(&all));
        }
    });
}

fn echoes(address: &str) -> io::Result<bool> {
    let sent: Vec<u8> = (0..8u32 << 20).map(|index| (index % 251) as u8).collect();
    let (mut stream, mut got) = (TcpStream::connect(address)?, Vec::new());
    stream.write_all(&sent)?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut got)?;
    Ok(got == sent)
}

fn run(world: &World, options: &[&str], script: &str) -> Done {
    world.keyweir(&[&["run"], options, &["--", "sh", "-c", script]].concat()).finish()
}

fn a_host_port_leads_to_either_family(user: &User) {
    ["127.0.0.1:5001", "[::1]:5002", "127.0.0.1:5003"].into_iter().for_each(echo_server);
    user.world.configure("[run]\nhost_ports = [5002]");
    let mut workload = user.keyweir(&["run", "-c", "../keyweir.toml", "--host-port", "5001,80", "--", "sh"]).shell();
    for address in ["127.0.0.1 5001", "::1 5001", "127.0.0.1 5002", "::1 5002"] {
        workload.sh(&format!("{ECHO_CLIENT} {address}")).ok();
    }
    assert_eq!(workload.sh("curl -sS http://localhost/").ok(), r#"{"ok":true}"#);
    assert_has(&workload.sh(&format!("{ECHO_CLIENT} 127.0.0.1 5003")).err, "ConnectionRefusedError");
    assert_eq!(workload.process.wait(), 0);
    let complete = json!({ "forward": "host_port", "port": 5002, "address": "::1", "bytes_down": 8 << 20 });
    assert_eq!(user.world.audit(complete).len(), 2);
    assert_eq!(user.world.audit(json!({ "event": "connection", "outcome": "open" })).len(), 5);
}

fn a_published_port_is_on_the_machines_loopback_alone(user: &User) {
    user.world.configure("[run]\npublish = [3001]");
    let mut workload = user.keyweir(&["run", "-c", "../keyweir.toml", "--publish", "3000", "--", "sh"]).shell();
    workload.sh(&format!("{ECHO_SERVER} 127.0.0.1 3000 && {ECHO_SERVER} ::1 3001")).ok();
    for address in ["127.0.0.1:3000", "[::1]:3000", "127.0.0.1:3001", "[::1]:3001"] {
        assert!(echoes(address).unwrap(), "{address}");
    }
    assert!(TcpStream::connect((ORIGIN, 3000)).is_err());
    assert_eq!(workload.process.wait(), 0);
    assert_eq!(user.world.audit(json!({ "forward": "publish", "outcome": "complete", "bytes_up": 8 << 20 })).len(), 4);
    assert!(TcpStream::connect("127.0.0.1:3000").is_err());
}

#[test]
fn a_machine_without_ipv6_forwards_both_ways() {
    isolated(|world| {
        std::fs::write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", "1").unwrap();
        echo_server("127.0.0.1:5001");
        let mut workload = world.keyweir(&["run", "--host-port", "5001", "--publish", "3000", "--", "sh"]).shell();
        workload.sh(&format!("{ECHO_CLIENT} localhost 5001 && {ECHO_SERVER} 127.0.0.1 3000")).ok();
        assert!(echoes("127.0.0.1:3000").unwrap());
    });
}

#[test]
fn a_confined_command_has_the_same_ports() {
    isolated(|world| {
        echo_server("[::1]:5001");
        world.write("home/app/README", "");
        let mut run = world.keyweir(&["run", "--confine", "--host-port", "5001", "--publish", "3000", "--", "sh"]);
        let mut workload = run.current_dir(world.path("home/app")).shell();
        workload.sh(&format!("{ECHO_CLIENT} localhost 5001 && {ECHO_SERVER} ::1 3000")).ok();
        assert!(echoes("127.0.0.1:3000").unwrap());
    });
}

#[test]
fn a_websocket_passes_out_and_back_in() {
    use tokio_tungstenite::tungstenite::{Message, accept, client};
    isolated(|world| {
        let server = TcpListener::bind("127.0.0.1:5001").unwrap();
        thread::spawn(move || accept(server.accept().unwrap().0).unwrap().send(Message::text("reload")).unwrap());
        let mut workload = world.keyweir(&["run", "--host-port", "5001", "--publish", "3000", "--", "sh"]).shell();
        let join_the_ports = r#"python3 -c '
import os, select, socket
server = socket.create_server(("127.0.0.1", 3000))
if os.fork() == 0:
    ends = [server.accept()[0], socket.create_connection(("localhost", 5001))]
    while data := (ready := select.select(ends, [], [])[0][0]).recv(4096):
        ends[ready is ends[0]].sendall(data)'"#;
        workload.sh(join_the_ports).ok();
        let (mut socket, _) = client("ws://localhost:3000/", TcpStream::connect("[::1]:3000").unwrap()).unwrap();
        assert_eq!(socket.read().unwrap(), Message::text("reload"));
    });
}

#[test]
fn a_port_that_cannot_be_forwarded_is_explained_and_nothing_runs() {
    isolated(|world| {
        let _taken = (TcpListener::bind("0.0.0.0:3000").unwrap(), TcpListener::bind("[::1]:3001").unwrap());
        world.configure("[run]\npublish = [0]");
        let cases: [(&[&str], &str); 10] = [
            (&["--publish", "3000"], "cannot publish port 3000: it is already in use"),
            (&["--publish", "3001"], "cannot publish port 3001: it is already in use"),
            (&["--publish", "0"], "from 1 to 65535"),
            (&["--host-port", "65536"], "from 1 to 65535"),
            (&["-c", "../keyweir.toml"], "from 1 to 65535"),
            (&["--publish", "0.0.0.0:80"], "number alone"),
            (&["--host-port", "53"], "DNS"),
            (&["--host-port", "4000", "--publish", "4000"], "given to both"),
            (&["-p", "ollama", "--host-port", "11434"], "the provider `ollama` has this port"),
            (&["--console=7070", "--host-port", "7070"], "keyweir's own console"),
        ];
        for (options, message) in cases {
            let done = run(world, options, "echo ran");
            assert!(done.code != 0 && done.out.is_empty(), "{done:?}");
            assert_has(&done.err, message);
        }
    });
}

#[test]
fn no_port_leads_to_a_listener_of_any_keyweir() {
    isolated(|world| {
        let mut early = world.keyweir(&["run", "--host-port", "7070", "--allow", "localhost:3128", "--", "sh"]).shell();
        early.sh("true").ok();
        world.configure("[listen]\nconsole = '127.0.0.1:7070'\nproxy = '0.0.0.0:3128'");
        let _other = world.serve();
        assert_ne!(early.sh("curl -sS http://localhost:7070/").code, 0);
        assert_has(&early.sh("curl -sS http://localhost:3128/").ok(), "address_not_allowed");
        world.record(json!({ "event": "connection", "port": 7070, "reason": "address_not_allowed" }));
        for port in ["7070", "3128"] {
            assert_has(&run(world, &["--host-port", port], "true").err, "keyweir's own console");
        }
    });
}

#[test]
fn a_dead_target_is_named_in_the_summary() {
    isolated(|world| {
        let mut workload = world.keyweir(&["run", "--host-port", "5001", "--publish", "3000", "--", "sh"]).shell();
        assert_ne!(workload.sh("curl -sS http://localhost:5001/").code, 0);
        assert!(!echoes("127.0.0.1:3000").unwrap_or(false));
        assert_eq!(workload.process.wait(), 0);
        assert_has(&workload.process.log(), "nothing listens on localhost:5001 on the machine");
        assert_has(&workload.process.log(), "nothing listens on localhost:3000 in the sandbox");
        assert_eq!(world.audit(json!({ "outcome": "upstream_failed", "reason": "upstream_connect" })).len(), 2);
    });
}

#[test]
fn forwarded_connections_count_against_the_sessions_limit() {
    isolated(|world| {
        echo_server("127.0.0.1:5001");
        world.configure("[limits]\nconnections_per_session = 1\n[run]\nhost_ports = [5001]\npublish = [3000]");
        let mut workload = world.workload();
        workload.sh("bash -c 'exec 3<>/dev/tcp/localhost/5001; sleep 60 &'").ok();
        world.record(json!({ "port": 5001, "outcome": "open" }));
        assert!(!echoes("127.0.0.1:3000").unwrap_or(false));
        world.record(json!({ "port": 3000, "reason": "too_many_connections" }));
    });
}

#[test]
fn a_missed_port_has_its_remedy_and_is_no_refusal() {
    isolated(|world| {
        ["127.0.0.1:5432", "[::1]:11434", "127.0.0.1:3000"].into_iter().for_each(echo_server);
        let tries = "for port in 5432 11434 4444 3000; do curl -s http://localhost:$port/; done";
        let done = run(world, &["--fail-on-refusal"], &format!("{tries}; {ECHO_SERVER} 127.0.0.1 3000; sleep 3"));
        assert_eq!(done.code, 0, "{done:?}");
        for remedy in ["pass --host-port 5432", "pass -p ollama", "pass --publish 3000"] {
            assert_has(&done.err, remedy);
        }
        assert!(!done.err.contains("4444") && !done.err.contains("--host-port 3000"), "{done:?}");
        assert_eq!(world.audit(json!({ "decision": "deny" })), [] as [Value; 0]);
        assert_has(&run(world, &[], "curl -s http://127.0.0.1:5432/").err, "pass --host-port 5432");
    });
}
