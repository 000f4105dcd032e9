//! What a command shares with an HTTP request: approvals, `--warn`, `narrow`, rates, reloads and revocation.

use std::io::Write;

use super::*;

#[test]
fn a_command_under_ask_commands_waits_for_a_person() {
    isolated(|world| {
        let sshd = start(world, "commands = ['touch *']\nask_commands = ['touch important *']");
        let run = |command: &str| world.run().args(["ssh", "box.test", command]).background();
        let mut denied = run("touch {important,other}");
        let request = waiting(world);
        assert_has(&request["body"].to_string(), "touch {important,other}");
        answer(world, "deny", &request);
        assert!(denied.wait() == 126 && denied.log().contains("not_approved"));
        assert_eq!(sshd.connections(), 0);

        let mut approved = run("touch important");
        answer(world, "approve", &waiting(world));
        assert!(approved.wait() == 0 && world.path("server/important").exists());
        assert_eq!(run("touch other").wait(), 0);
    });
}

#[test]
fn a_command_whose_client_has_left_cannot_be_approved() {
    isolated(|world| {
        let _sshd = start(world, "ask_commands = ['touch *']");
        let mut workload = world.workload();
        workload.sh("ssh box.test touch late >/dev/null & echo $! >pid").ok();
        waiting(world);
        workload.sh("kill $(cat pid)").ok();
        until("the wait to end", || {
            (world.keyweir(&["approvals", "--json"]).finish().ok().trim() == "[]").then_some(())
        });
    });
}

#[test]
fn warn_lets_through_only_a_plain_command_that_narrow_leaves() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['echo *']\nrate_limit = '6/day'");
        let _gateway = world.serve();
        let mut warned = attach(world, "warned", &["--warn"]);
        assert_eq!(warned.sh("ssh box.test printenv USER").ok(), "deploy\n");
        world.record(json!({ "decision": "warn", "reason": "command_not_allowed", "command": "printenv USER" }));
        for script in ["ssh box.test 'id; id'", "ssh box.test", "sftp box.test", "ssh -W 127.0.0.10:22 box.test"] {
            assert_refused(warned.sh(script), "command_not_allowed");
        }
        assert_refused(warned.sh("ssh box.test echo six; ssh box.test echo seven"), "rate_limited");

        let mut narrowed = attach(world, "narrowed", &["--warn", "--narrow", "box.commands=['echo mine']"]);
        assert_eq!(narrowed.sh("ssh box.test echo mine").ok(), "mine\n");
        assert_refused(narrowed.sh("ssh box.test echo other"), "under this session's `narrow`");
        assert_refused(narrowed.sh("ssh box.test id"), "under this session's `narrow`");
    });
}

#[test]
fn a_reload_or_a_revocation_cuts_a_running_command() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['cat', 'sh']");
        let _gateway = world.serve();
        world.keyweir(&["session", "create", "task"]).finish().ok();
        let ssh = |command: &str| world.keyweir(&["run", "--attach", "task", "--", "ssh", "box.test", command]);
        let (mut kept, mut cut) = (ssh("sh").shell(), ssh("cat").background());
        kept.sh("true").ok();
        world.record(json!({ "command": "cat" }));

        world.configure(&format!("{BOX}commands = ['sh']"));
        world.keyweir(&["reload"]).finish().ok();
        world.record(json!({ "event": "response", "outcome": "rules_changed" }));
        assert!(cut.wait() == 126 && cut.log().contains("a reload has taken away"));
        assert_eq!(kept.sh("echo $USER").ok(), "deploy\n");

        world.keyweir(&["session", "revoke", "task"]).finish().ok();
        world.record(json!({ "event": "response", "outcome": "revoked" }));
        assert_eq!(kept.process.wait(), 255);
        until("the server's connections to end", || {
            host(world, "ss -Htn state established dport 22").is_empty().then_some(())
        });
    });
}

#[test]
fn a_secret_leaves_neither_in_a_command_nor_in_its_input() {
    isolated(|world| {
        let value = "made-up-9f8e7d6c5b4a39281706";
        world.write("secrets.env", format!("PAYMENTS_KEY={value}\n"));
        let sshd = start(world, "commands = ['tee *', 'rsync --server *']\n[leaks]\nfiles = ['secrets.env']");
        world.write("home/copy", format!("the key is {value}\n"));
        let mut workload = world.workload();
        for script in
            ["ssh box.test tee $(cat copy)", "ssh box.test tee out <copy", "base64 copy | ssh box.test tee out"]
        {
            let done = workload.sh(script);
            assert!(done.code == 126 && done.out.is_empty() && done.err.contains("PAYMENTS_KEY"), "{done:?}");
        }
        assert_refused(workload.sh("rsync copy box.test:out"), "secret_in_request");
        // The secret lies more than a window into the archive.
        let packed = "seq 600000 >numbers; tar cz numbers copy";
        assert_refused(workload.sh(&format!("{packed} | ssh box.test tee archive >/dev/null")), "PAYMENTS_KEY");
        workload.sh("echo harmless >plain; rsync plain box.test:plain").ok();
        assert_eq!(sshd.sh(&format!("grep -rl {value} . || true")), "");
        assert_eq!(world.audit(json!({ "event": "request", "reason": "secret_in_request" })).len(), 5);
        assert!(!json!(world.audit(json!({}))).to_string().contains(value));
    });
}

#[test]
fn an_open_channel_is_searched_for_a_secret_that_is_listed_later() {
    isolated(|world| {
        let (value, rules) = ("made-up-9f8e7d6c5b4a39281706", "commands = ['tee out']\n");
        let sshd = start(world, rules);
        let _gateway = world.serve();
        host(world, "keyweir session create task");
        let mut client = world.keyweir(&["run", "--attach", "task", "--", "ssh", "box.test", "tee out"]).background();
        let mut input = client.child.stdin.take().unwrap();
        writeln!(input, "early").unwrap();
        until("the first line", || (sshd.sh("cat out || true") == "early\n").then_some(()));

        world.write("secrets.env", format!("PAYMENTS_KEY={value}\n"));
        world.configure(&format!("{BOX}{rules}[leaks]\nfiles = ['secrets.env']"));
        host(world, "keyweir reload");
        writeln!(input, "{value}").unwrap();
        drop(input);
        assert!(client.wait() == 126 && client.log().contains("PAYMENTS_KEY"), "{}", client.log());
        assert_eq!(sshd.sh("cat out"), "early\n");
    });
}

#[test]
fn settings_that_could_not_hold_are_refused() {
    isolated(|world| {
        for (rules, saying) in [
            ("", "it allows nothing"),
            ("commands = ['ps | grep x']", "it has | outside quotes"),
            ("shell = true\ndialect = 'git'", "`shell` allows every command"),
            ("dialect = 'github'", "the only `dialect`"),
            ("shell = true\nssh_agent = true", "not both"),
            ("shell = true\nenv = ['KEY']", "needs no key"),
            ("local_forwards = ['db.test']", "each has a port"),
        ] {
            world.configure(&format!("{BOX}{rules}"));
            assert_refused(world.keyweir(&["check", "-c", "../keyweir.toml"]).finish(), saying);
        }
    });
}
