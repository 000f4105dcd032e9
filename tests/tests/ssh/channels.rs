//! Shells, terminals, subsystems and forwards.

use super::*;

#[test]
fn shells_subsystems_and_forwarding_are_off_unless_listed() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['tty', 'printenv *']");
        let mut workload = world.workload();
        for (script, saying, path) in [
            ("ssh box.test", "opens no shell", "/shell"),
            ("sftp box.test", "not in the `subsystems` list", "/subsystem"),
            ("ssh -W 127.0.0.10:22 box.test", "not in the `local_forwards` list", "/local-forward"),
            (
                "ssh -N -oExitOnForwardFailure=yes -R /run/made-up.sock:localhost:7002 box.test",
                "failed",
                "/other-forward",
            ),
            ("ssh -N -oExitOnForwardFailure=yes -R 7001:localhost:7002 box.test", "failed", "/remote-forward"),
        ] {
            assert_refused(workload.sh(script), saying);
            world.record(json!({ "path": path, "decision": "deny", "reason": "command_not_allowed" }));
        }
        assert_eq!(workload.sh("ssh-agent ssh -A box.test printenv SSH_AUTH_SOCK").out, "");
        world.record(json!({ "path": "/other-forward", "command": "agent", "decision": "deny" }));

        // With a terminal, a pager would offer a shell.
        let done = workload.sh("ssh -tt box.test tty");
        assert!(done.code == 126 && done.out.is_empty() && done.err.contains("without `ssh -t`"), "{done:?}");
        world.record(json!({ "command": "tty", "decision": "deny", "rule": "terminal" }));
    });
}

#[test]
fn a_listed_shell_subsystem_and_forwards_work() {
    isolated(|world| {
        let rules = "shell = true\nsubsystems = ['sftp']\nlocal_forwards = ['127.0.0.10:22']\n\
                     remote_forwards = ['localhost:7001']";
        let sshd = start(world, rules);
        let mut workload = world.workload();
        assert_has(&workload.sh("echo 'tty; exit' | ssh -tt box.test").ok(), "/dev/pts/");
        assert_eq!(workload.sh("ssh box.test 'echo a | tr a b'").ok(), "b\n");
        workload
            .sh("echo text >file; scp file box.test:copy && echo 'get copy' | sftp -b - box.test && cmp file copy")
            .ok();

        assert_has(&workload.sh("echo hello | ssh -W 127.0.0.10:22 box.test").out, "SSH-2.0-OpenSSH");
        assert_refused(workload.sh("ssh -W 127.0.0.10:2222 box.test"), "command_not_allowed");

        let listen = "socat TCP-LISTEN:7002,bind=127.0.0.1,fork EXEC:'tr a-z A-Z' >/dev/null 2>&1 &
            ssh -fN -oExitOnForwardFailure=yes -R 7001:127.0.0.1:7002 box.test";
        workload.sh(listen).ok();
        until("the forward", || {
            (sshd.sh("echo inward | socat -t 60 - TCP:127.0.0.1:7001 || true") == "INWARD\n").then_some(())
        });
        world.record(json!({ "event": "response", "bytes_up": 7, "bytes_down": 7 }));
    });
}
