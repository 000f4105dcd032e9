//! keyweir's own lines, on a terminal that it shares with its command.

use std::{fs::File, io::Read, process::Stdio};

use keyweir_tests::*;
use nix::pty::openpty;

use crate::scene::*;

/// All that reaches the terminal while a payment waits and is approved. `before` runs before the payment.
///
/// keyweir writes from a thread of its own, so the program keeps the screen until `awaited` has come.
fn screen(world: &World, before: &str, awaited: &str) -> String {
    world.configure(BILLING);
    let pty = openpty(None, None).unwrap();
    let (mut screen, device) = (File::from(pty.master), File::from(pty.slave));
    let linger = "for _ in $(seq 600); do [ -e seen ] && break; sleep 0.1; done";
    let script = format!("{before}; printf '<screen>'; curl -s -o /dev/null {PAY}; {linger}; printf '</screen>'");
    let end = || Stdio::from(device.try_clone().unwrap());
    let mut run = run_with(world, &[], &script);
    let mut child = run.env("KEYWEIR_LOG", "debug").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    drop((run, device));
    let id = waiting(world, 1)[0]["id"].as_str().unwrap().to_owned();
    world.keyweir(&["approve", &id]).finish().ok();
    let mut bytes = Vec::new();
    while !bytes.ends_with(awaited.as_bytes()) {
        let mut byte = [0];
        screen.read_exact(&mut byte).unwrap();
        bytes.extend(byte);
    }
    world.write("home/seen", "");
    // A terminal's last reader gets an error in place of the end of the file.
    let _ = screen.read_to_end(&mut bytes);
    assert!(child.wait().unwrap().success());
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_full_screen_program_gets_a_bell_and_a_title_and_no_text() {
    isolated(|world| {
        // The refusal makes keyweir log a line.
        let all = screen(world, "stty raw -echo; curl -s -o /dev/null https://other.test/", "\x1b[23;2t");
        let (start, rest) = all.split_once("<screen>").unwrap();
        let (during, end) = rest.split_once("</screen>").unwrap();
        let title = "\x1b]2;keyweir: a request needs approval, see `keyweir approvals`\x1b\\";
        assert_eq!(during, format!("\x1b[22;2t{title}\x07\x1b[23;2t"));
        assert!(!start.contains("host_not_allowed"), "{start}");
        assert_holds(end, &["host_not_allowed", "2 requests"]);
        assert!(!end.contains("waits for"), "{end}");
    });
}

#[test]
fn a_program_that_prints_lines_gets_the_notice_as_a_line() {
    isolated(|world| {
        let all = screen(world, "true", "waits for `keyweir approve ");
        assert_holds(all.split_once("</screen>").unwrap().0, &["waits for `keyweir approve "]);
    });
}
