//! `keyweir runs`, `--report` and `--fail-on-refusal`.

use std::{fs, os::unix::fs::symlink};

use keyweir_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::scene::*;

fn report(world: &World, name: &str) -> Value {
    serde_json::from_slice(&fs::read(world.path("home").join(name)).unwrap()).unwrap()
}

fn runs(world: &World, arguments: &[&str]) -> Value {
    serde_json::from_str(&world.keyweir(&["runs", "--json"]).args(arguments).finish().ok()).unwrap()
}

#[test]
fn a_receipt_has_the_counts_tokens_and_cost_and_no_argument() {
    isolated(|world| {
        assert_eq!(runs(world, &[]), json!([]));
        world.configure(&format!("{ANTHROPIC}[prices]\nm = {{ input = 1000, output = 2000 }}\n"));
        let script = format!("{}; {} # an-argument", message_with_tool(world, "custom"), status("https://docs.test/"));
        let done = run_with(world, &["--name", "job", "--report", "report.json"], &script).finish();
        assert!(done.code == 0 && done.err.contains("cost: 0.026"), "{done:?}");

        let written = report(world, "report.json");
        let expected = json!({
            "version": 1, "session": "job", "command": "sh", "directory": world.path("home"), "status": 0,
            "allowed": 1, "refused": 1, "tokens": 19, "cost": 0.026,
            "refusals": [{ "what": "docs.test", "count": 1, "remedy": "pass --allow docs.test" }],
        });
        expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(written[key], *value, "{key}"));

        world.configure(ANTHROPIC);
        assert_eq!(world.run().arg("TOKEN=an-argument").finish().code, 127);
        assert_eq!(runs(world, &["job"]), written);
        let last = runs(world, &["last"]);
        assert!(last["command"] == "TOKEN" && last["status"] == 127 && last.get("cost").is_none(), "{last}");
        assert_eq!(runs(world, &[]).as_array().unwrap().len(), 2);
        assert_holds(&world.keyweir(&["runs"]).finish().ok(), &["job", "0.026", "127"]);
        assert_holds(&world.keyweir(&["runs", "job"]).finish().ok(), &["tokens: 12 in, 7 out", "refused docs.test"]);
        assert_eq!(world.keyweir(&["runs", "nobody"]).finish().code, 1);
        assert_eq!(world.command("grep").args(["-r", "an-argument", "../state", "report.json"]).finish().code, 1);
    });
}

#[test]
fn fail_on_refusal_turns_only_success_into_123_for_any_kind_of_refusal() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        let refused = status("https://docs.test/");
        let to_other_port = "python3 -c \"import socket; s = socket.create_connection(('docs.test', 22)); s.recv(1)\"";
        for (script, code) in [
            (status("https://site.test/"), 0),
            (refused.clone(), 123),
            (format!("{to_other_port}; true"), 123),
            (format!("{refused}; exit 3"), 3),
        ] {
            assert_eq!(run_with(world, &["--fail-on-refusal", "--quiet"], &script).finish().code, code, "{script}");
        }
        let mut unanswered = run_with(world, &["--ask", "--fail-on-refusal"], &format!("{refused} & cat")).background();
        waiting(world, 1);
        assert_eq!((unanswered.wait(), &runs(world, &["last"])["refused"]), (123, &json!(1)));

        world.configure("[run]\nfail_on_refusal = true\nreport = 'home/from-file.json'\n");
        assert_eq!(world.sh(&refused).code, 123);
        assert_eq!(report(world, "from-file.json")["refused"], 1);
    });
}

#[test]
fn a_report_is_written_however_the_command_ends() {
    isolated(|world| {
        world.configure("");
        for (script, status) in [("exit 7", 7), ("kill -KILL $$", 137), ("exec no-such-program", 127)] {
            assert_eq!(run_with(world, &["--report", "report.json"], script).finish().code, status);
            assert_eq!(report(world, "report.json")["status"], status);
        }
        let waiting = || {
            let mut shell = run_with(world, &["--report", "report.json"], "exec sh").shell();
            shell.sh("true").ok();
            shell.process
        };
        let mut stopped = waiting();
        stopped.signal(Signal::SIGTERM);
        until("the end", || stopped.child.try_wait().unwrap());
        assert_eq!(report(world, "report.json")["status"], 143);

        drop(waiting());
        assert!(!world.path("home/report.json").exists(), "a killed keyweir leaves no earlier run's report");
        assert_holds(&world.keyweir(&["runs", "last"]).finish().ok(), &["status: unfinished"]);
        assert_holds(&run_with(world, &["--report", "/dev/stdout"], "true").finish().ok(), &["\"status\":0"]);
    });
}

#[test]
fn a_command_can_neither_forge_nor_redirect_its_report() {
    isolated(|world| {
        world.configure("");
        let keyweir = |arguments: &[&str]| world.keyweir_unprivileged(arguments);
        let run = |options: &[&str], script| keyweir(&["run"]).args(options).args(["--", "sh", "-ec", script]).finish();
        run(&[], "mkdir out other; echo mine >other/report.json").ok();
        for script in [
            "echo forged >out/report.json",
            "ln -s ../other/report.json out/report.json",
            "ln other/report.json out/report.json",
            "mkdir out/report.json; touch out/report.json/kept",
            "echo forged >out/report.json; chmod 500 out",
            "rm -r out",
            "rm -r out; ln -s other out",
        ] {
            run(&["--name", "job", "--report", "out/report.json"], script).ok();
            assert_eq!(report(world, "out/report.json")["session"], "job", "{script}");
            assert_eq!(fs::read_to_string(world.path("home/other/report.json")).unwrap(), "mine\n", "{script}");
        }
        symlink("out", world.path("home/link")).unwrap();
        assert_eq!(run(&["--report", "link/report.json"], "ln -sfn other link").code, 125);
    });
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_start() {
    isolated(|world| {
        symlink("../bin", world.path("home/planted")).unwrap();
        for path in ["missing/report.json", ".", "new/", "/proc/report.json", "planted/report.json"] {
            let refused = world.keyweir(&["run", "--report", path, "--", "echo", "started"]).finish();
            assert!(refused.code == 125 && refused.out.is_empty(), "{path}: {refused:?}");
            assert_holds(&refused.err, &["cannot write the report"]);
        }
    });
}

#[test]
fn a_name_that_does_not_resolve_is_a_failure_and_no_refusal() {
    isolated(|world| {
        world.configure("[run]\nallow = ['missing.test']");
        let options = ["--fail-on-refusal", "--report", "report.json"];
        let done = run_with(world, &options, &status("https://missing.test/")).finish();
        assert_holds(&done.err, &["1 request: 1 allowed, 0 refused", "failed: cannot resolve missing.test\n"]);
        assert_eq!(done.ok(), "502upstream_dns\n");
        let written = report(world, "report.json");
        assert_eq!((&written["refused"], &written["refusals"]), (&json!(0), &json!([])));
        world.record(json!({ "event": "request", "decision": "deny", "reason": "upstream_dns" }));
    });
}

#[test]
fn npms_audit_is_off_unless_it_is_allowed_or_the_user_has_set_it() {
    isolated(|world| {
        let audit = |options: &[&str], variables: &[(&str, &str)]| {
            run_with(world, options, "env | grep -i ^npm_config_audit=").envs(variables.iter().copied()).finish().out
        };
        world.configure("");
        assert_eq!(audit(&[], &[]), "");
        assert_eq!(audit(&["-p", "npm"], &[]), "npm_config_audit=false\n");
        assert_eq!(audit(&["-p", "npm=npm.test", "--fail-on-refusal"], &[]), "npm_config_audit=false\n");
        assert_eq!(audit(&["-p", "npm"], &[("NPM_CONFIG_AUDIT", "true")]), "NPM_CONFIG_AUDIT=true\n");
        world.configure("[providers.npm]\nhosts = ['npm.test']\nextra_allow = ['POST /-/npm/v1/security/**']");
        assert_eq!(audit(&[], &[]), "");
    });
}

#[test]
fn npm_looks_for_no_newer_npm_where_that_would_be_refused() {
    isolated(|world| {
        for (rules, expected) in [
            ("", "\n"),
            ("packages = ['n*']", "\n"),
            ("packages = ['left-pad']", "false\n"),
            ("deny_packages = ['npm']", "false\n"),
        ] {
            world.configure(&format!("[providers.npm]\nhosts = ['npm.test']\n{rules}"));
            assert_eq!(world.sh("echo $npm_config_update_notifier").ok(), expected, "{rules}");
        }
    });
}

#[test]
fn a_report_to_a_descriptor_takes_its_turn_there() {
    isolated(|world| {
        for (path, redirection) in [("/dev/stdout", ""), ("/dev/stderr", "2>&1"), ("/dev/fd/3", "3>&1")] {
            let user = world.keyweir_unprivileged(&["run", "--report", path, "--", "echo", "mid"]);
            // The shell opens the file, which keyweir's user could not.
            let script = format!("umask 77; (echo before; \"$@\" {redirection}; echo after) >../log; cat ../log");
            let mut shell = world.command("sh");
            let log = shell.args(["-ec", &script, "sh"]).arg(user.get_program()).args(user.get_args()).finish().ok();
            let ["before", "mid", report, "after"] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
            assert_eq!(serde_json::from_str::<Value>(report).unwrap()["status"], 0);
        }
        let closed = world.keyweir(&["run", "--report", "/dev/fd/77", "--", "true"]).finish();
        assert!(closed.code == 125 && closed.err.contains("not open for writing"), "{closed:?}");
    });
}
