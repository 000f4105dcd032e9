//! `dialect = "git"`.

use super::*;

const RULES: &str = "dialect = 'git'\nread = ['team/*']\nwrite = ['team/app']\npush = ['refs/heads/agent/**']\n";
const COMMIT: &str = "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m";

fn start_forge<'a>(world: &'a World, more: &str) -> Sshd<'a> {
    let sshd = start(world, &format!("{RULES}{more}"));
    sshd.sh(&format!(
        "git init -qb main seed; cd seed; {COMMIT} first; cd ..
        for name in team/app team/docs other/app; do git clone -q --bare seed $name.git; done"
    ));
    sshd
}

fn branches(sshd: &Sshd<'_>) -> String {
    sshd.sh("git -C team/app.git for-each-ref --format='%(refname:short) %(subject)'")
}

#[test]
fn fetches_and_pushes_over_ssh_obey_read_write_and_push() {
    isolated(|world| {
        let sshd = start_forge(world, "");
        let mut workload = world.workload();
        let cloned = workload.sh("GIT_TRACE_PACKET=1 git clone -q box.test:team/app.git");
        assert!(cloned.code == 0 && cloned.err.contains("version 2"), "{cloned:?}");
        workload
            .sh("git clone -q --depth 1 box.test:team/docs && git archive --remote box.test:team/docs main >docs.tar")
            .ok();
        assert_refused(workload.sh("git clone box.test:other/app.git other"), "not in the `read` list");
        assert_refused(workload.sh("git clone box.test:team/../other/app.git other"), "bad_path");

        // The pack is larger than the windows, so a refusal must read past it.
        workload.sh(&format!("cd app; head -c 4000000 /dev/urandom >data; git add data; {COMMIT} work")).ok();
        for (arguments, saying) in [
            ("origin HEAD:main", "[remote rejected] HEAD -> main (keyweir: refs/heads/main is not in the `push` list"),
            ("origin HEAD:refs/heads/agent/a HEAD:refs/tags/v1", "ref_not_allowed"),
            ("box.test:team/docs.git HEAD:refs/heads/agent/a", "not in the `write` list"),
            ("--receive-pack=/usr/bin/git-receive-pack origin HEAD:main", "command_not_allowed"),
        ] {
            assert_refused(workload.sh(&format!("git -C app push {arguments}")), saying);
        }
        assert_eq!(branches(&sshd), "main first\n");

        let push = "git -C app push origin HEAD:refs/heads/agent/a";
        workload.sh(push).ok();
        assert_has(&workload.sh(&format!("{push} 2>&1")).ok(), "Everything up-to-date");
        assert_refused(workload.sh("git -C app push origin :agent/a"), "needs `delete_refs`");
        assert_eq!(branches(&sshd), "agent/a work\nmain first\n");
        let record = world.record(json!({ "path": "/push", "decision": "allow", "repository": "team/app" }));
        assert_eq!(record["refs"], json!(["refs/heads/agent/a"]));

        assert_refused(workload.sh("ssh box.test git-lfs-authenticate team/app.git upload"), "Git LFS");
        assert_refused(workload.sh("echo zzzz | ssh box.test git-receive-pack team/app.git"), "unreadable_body");
        world.record(json!({ "path": "/push", "reason": "unreadable_body" }));
    });
}

#[test]
fn what_comes_with_a_pushs_commands_is_searched_for_secrets() {
    isolated(|world| {
        let value = "made-up-9f8e7d6c5b4a39281706";
        world.write("secrets.env", format!("PAYMENTS_KEY={value}\n"));
        let _sshd = start_forge(world, "[leaks]\nfiles = ['secrets.env']");
        let command = format!("{} {} refs/heads/agent/a\n", "0".repeat(40), "1".repeat(40));
        world.write("home/push", format!("{:04x}{command}0000 {value}\n", command.len() + 4));
        world.sh("ssh box.test git-receive-pack team/app.git <push");
        world.record(json!({ "event": "request", "decision": "deny", "reason": "secret_in_request" }));
        assert_eq!(world.audit(json!({ "path": "/push", "decision": "allow" })), [] as [Value; 0]);
    });
}

#[test]
fn a_push_over_ssh_obeys_narrow_and_ask_and_warn_opens_nothing() {
    isolated(|world| {
        let sshd = start_forge(world, "ask = ['SSH /push']");
        let _gateway = world.serve();
        let narrow = ["--warn", "--narrow", "box.push=['refs/heads/agent/mine']", "--narrow", "box.read=[]"];
        let mut workload = attach(world, "task", &narrow);
        workload.sh(&format!("git clone -q box.test:team/app.git && cd app && {COMMIT} work")).ok();
        assert_refused(workload.sh("git clone box.test:team/docs.git"), "under this session's `narrow`");
        assert_refused(
            workload.sh("git -C app push origin HEAD:refs/heads/agent/other"),
            "under this session's `narrow`",
        );
        assert_refused(workload.sh("ssh box.test git -C team/app.git branch other"), "command_not_allowed");

        let push =
            ["run", "--attach", "task", "--", "git", "-C", "app", "push", "origin", "HEAD:refs/heads/agent/mine"];
        let mut push = world.keyweir(&push).background();
        let request = waiting(world);
        assert_has(&request["body"].to_string(), " refs/heads/agent/mine");
        assert_eq!(branches(&sshd), "main first\n");
        answer(world, "approve", &request);
        assert_eq!((push.wait(), branches(&sshd).as_str()), (0, "agent/mine work\nmain first\n"));
    });
}
