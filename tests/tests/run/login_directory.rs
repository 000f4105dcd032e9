//! What an agent writes beside its login file is kept, and the real login stays out of its reach.

use std::fs;

use keyweir_tests::*;

use crate::user::User;

for_both_users!(
    every_kind_of_write_is_kept,
    the_login_and_its_copies_stay_unreadable,
    a_database_is_shared_with_programs_outside,
    a_new_database_keeps_its_first_rows,
    a_name_that_both_sides_made_keeps_both_files,
);

const LOGIN: &str = r#"{"claudeAiOauth":{"accessToken":"real-madeUp","refreshToken":"real-madeUp","expiresAt":4e12}}"#;

fn log_in(user: &User) {
    user.world.configure("[providers.claude-login]");
    outside(user, &format!("mkdir -p .claude/old && cd .claude && echo '{LOGIN}' >.credentials.json"));
    outside(user, "cd .claude && for name in edited replaced removed moved old/file; do echo before >$name; done");
}

fn outside(user: &User, script: &str) -> String {
    user.outside(&["sh", "-ec", script]).finish().ok()
}

fn every_kind_of_write_is_kept(user: &User) {
    log_in(user);
    let script = "cd .claude; echo after >>edited; echo after >>old/file; echo new >new; ln -s new link
        echo after >half && mv half replaced; rm removed; mv moved renamed; mkdir -p a/b; echo deep >a/b/file";
    user.run(&["sh", "-ec", script]).finish().ok();
    let listing = outside(user, "cd .claude; LC_ALL=C ls -A | xargs");
    assert_eq!(listing, ".credentials.json a edited link new old renamed replaced\n");
    let contents = outside(user, "cd .claude; cat edited old/file link replaced renamed a/b/file | xargs");
    assert_eq!(contents, "before after before after new after before deep\n");
}

fn the_login_and_its_copies_stay_unreadable(user: &User) {
    log_in(user);
    outside(user, "cd .claude; cp .credentials.json backup; echo real-madeUp >.credentials.json.old; : >.tmpA1b2C3");
    let mut workload = user.workload();
    workload.sh("cd .claude; echo planted >.credentials.json.tmp").ok();
    let rotation = format!(
        "cd .claude; for name in .tmpA1b2C3 .credentials.json.tmp incoming; do echo '{LOGIN} ' >$name; done
        mv incoming .credentials.json; echo after >next; mv next replaced"
    );
    outside(user, &rotation);
    until("the replaced file", || (workload.sh("cat .claude/replaced").out == "after\n").then_some(()));
    assert_eq!(workload.sh("grep -R real-madeUp .").out, "");

    workload.sh("cd .claude; echo own >half && mv half .credentials.json && echo done >last").ok();
    until("the new file", || user.world.path("home/.claude/last").exists().then_some(()));
    assert_has(&outside(user, "cat .claude/.credentials.json"), "real-madeUp");
}

fn a_database_is_shared_with_programs_outside(user: &User) {
    log_in(user);
    let python = |statements: &str| {
        format!(
            "python3 -c \"import sqlite3
connect = lambda name: sqlite3.connect('.claude/' + name, timeout=60, isolation_level=None)
{statements}\""
        )
    };
    let create = |name: &str| {
        python(&format!(
            "connect('{name}').executescript('pragma journal_mode=wal; create table t(n); insert into t values (0)')"
        ))
    };
    let insert = python("for n in range(50): connect('old.sqlite').execute('insert into t values (1)')");
    outside(user, &create("old.sqlite"));
    let mut workload = user.workload();
    workload.sh(&create("new.sqlite")).ok();
    std::thread::scope(|scope| {
        let mut writer = user.outside(&["sh", "-c", &insert]);
        scope.spawn(move || writer.finish().ok());
        workload.sh(&insert).ok();
    });
    let count = python("for name in 'old', 'new': print(*connect(name + '.sqlite').execute('select count(*) from t'))");
    assert_eq!(workload.sh(&count).ok(), "(101,)\n(1,)\n");
    assert_eq!(outside(user, &count), "(101,)\n(1,)\n");
}

/// SQLite and keyweir both make a new database's log files. The pause grows, so that in some try they do it at once.
fn a_new_database_keeps_its_first_rows(user: &User) {
    log_in(user);
    let create = "import sqlite3, time
for n in range(40):
    database = sqlite3.connect(f'.claude/{99 - n}.sqlite')
    database.execute('pragma synchronous=off')
    time.sleep(0.02)
    database.execute('pragma journal_mode=wal')
    time.sleep(n * 20e-6)
    database.execute('create table t as select 1')
    database.close()";
    let count = "import glob, sqlite3
print(sum(len(sqlite3.connect(name).execute('select * from t').fetchall()) for name in glob.glob('.claude/*.sqlite')))";
    user.python(create).ok();
    assert_eq!(user.outside(&["python3", "-c", count]).finish().ok(), "40\n");
    assert_eq!(outside(user, "ls -A .claude | grep keyweir || true"), "");
}

fn a_name_that_both_sides_made_keeps_both_files(user: &User) {
    log_in(user);
    let script =
        "touch started; until [ -e go ]; do sleep 0.02; done; cd .claude; echo in >both; mkdir d; echo in >d/in";
    let mut run = user.run(&["sh", "-ec", script]);
    let running = std::thread::spawn(move || run.finish());
    until("the command", || user.world.path("home/started").exists().then_some(()));
    outside(user, "cd .claude; echo out >both; mkdir d; echo out >d/out; touch ../go");
    assert_has(&running.join().unwrap().err, "both was not free outside the sandbox");
    assert_eq!(outside(user, "cd .claude; cat both keyweir-*.both d/in d/out | xargs"), "out in in out\n");
}

#[test]
fn the_next_run_saves_what_a_killed_sandbox_left() {
    isolated(|world| {
        let user = User { world, is_root: true };
        log_in(&user);
        // The end of a PID namespace kills the gateway and the sandbox at once.
        let run = user.run(&["sh", "-c", "mkdir .claude/new; echo kept >.claude/new/file; touch written; sleep 60"]);
        let mut killed = crate::user::wrapped(&["unshare", "-pf", "--mount-proc", "--kill-child"], &run).background();
        until("the command", || world.path("home/written").exists().then_some(()));
        killed.child.kill().unwrap();
        until("the file", || (user.sh("cat .claude/new/file").out == "kept\n").then_some(()));
        assert_eq!(fs::read_to_string(world.path("home/.claude/new/file")).unwrap(), "kept\n");
        assert_eq!(outside(&user, "ls -A .claude | grep -c keyweir || true"), "0\n");
    });
}
