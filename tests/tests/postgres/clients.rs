//! pg_dump, psql's own commands, the Python drivers, and a client that writes its messages by hand.

use keyweir_tests::{World, assert_has, isolated};
use serde_json::{Value, json};

use crate::{DB, PSQL, SELECT_ONLY, psql, refusals, rows, start};

/// Runs a script with the Python that Debian's drivers are installed for.
#[track_caller]
fn python(world: &World, script: &str) {
    world.write("home/client.py", script);
    assert_eq!(world.sh("/usr/bin/python3 client.py").ok(), "done\n");
}

#[test]
fn pg_dump_needs_only_select_and_its_dump_can_be_restored() {
    isolated(|world| {
        let server = start(world);
        let objects = "set role agent; drop function configure; create table many as select md5(n::text) \
                       from generate_series(1, 20000) n; create index on many (md5); create sequence s; \
                       create view v as select * from t; select lo_from_bytea(77, 'large')";
        server.sql("app", objects);
        // Each dump has a random key on these lines.
        let comparable =
            |dump: String| dump.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n");
        let direct = comparable(server.dump("app"));

        world.configure(&format!("{DB}{SELECT_ONLY}"));
        let dump = world.sh("pg_dump --format directory --jobs 2 --file dump && pg_dump").ok();
        assert!(comparable(dump) == direct, "the dumps differ");
        let described = psql(world, "\\d+ many\n\\dt\n\\df\n\\l\n\\dp\n\\du\n\\sf wipe");
        assert_has(&described.ok(), "delete from t");

        world.configure(DB);
        world.sh("pg_restore --clean --exit-on-error --dbname app dump").ok();
        assert!(comparable(server.dump("app")) == direct, "the restored database differs");
        assert_eq!(refusals(world), Vec::<serde_json::Value>::new());
    });
}

#[test]
fn psycopg_binds_pipelines_copies_and_cancels() {
    isolated(|world| {
        let server = start(world);
        world.configure(&format!("{DB}statements = ['select', 'insert']\n[limits]\nrequests_per_session = 200"));
        python(world, include_str!("with_psycopg.py"));
        assert_eq!(server.sql("app", "select count(*) from t"), "1503");
        world.record(json!({ "decision": "allow", "statements": ["copy", "insert"], "tables": ["t"] }));
    });
}

#[test]
fn asyncpg_prepares_pools_copies_listens_and_cancels() {
    isolated(|world| {
        let server = start(world);
        world.configure(&format!("{DB}statements = ['select', 'insert', 'notify']"));
        python(world, include_str!("with_asyncpg.py"));
        assert_eq!(rows(&server), "1 2 3 4 5 6 7");
    });
}

#[test]
fn a_secret_leaves_in_no_statement_parameter_or_copied_row() {
    isolated(|world| {
        let server = start(world);
        server.sql("app", "set role agent; create table notes (note text)");
        world.write("secrets.env", "PAYMENTS_KEY=made-up-9f8e7d6c5b4a39281706\n");
        world.configure(&format!("{DB}[leaks]\nfiles = ['secrets.env']"));
        python(world, include_str!("leaking.py"));
        assert_eq!(server.sql("app", "select note from notes"), "harmless");
        assert!(!server.log().contains("9f8e7d6c5b4a"), "the secret reached the server");
        assert_eq!(world.audit(json!({ "event": "request", "reason": "secret_in_request" })).len(), 5);
    });
}

#[test]
fn odd_and_malformed_postgres_messages_get_an_error_and_a_record() {
    isolated(|world| {
        let server = start(world);
        let limits = "[limits]\nbody = '1MiB'\napproval = '50ms'";
        world.configure(&format!("{DB}{SELECT_ONLY}ask_statements = ['delete']\n{limits}"));
        world.write("home/wire.py", include_str!("wire.py"));
        python(world, include_str!("by_hand.py"));
        assert_eq!(rows(&server), "1 2 3");
        let count = |reason| refusals(world).iter().filter(|record| record["reason"] == reason).count();
        assert_eq!([count("unreadable_body"), count("too_large"), count("not_approved")], [7, 1, 3]);
    });
}

#[test]
fn a_statement_that_waits_for_a_person_holds_back_no_answer_that_was_asked_for() {
    isolated(|world| {
        let _server = start(world);
        world.configure(&format!("{DB}{SELECT_ONLY}ask_statements = ['delete']"));
        world.write("home/wire.py", include_str!("wire.py"));
        python(world, include_str!("flushing.py"));
    });
}

#[test]
fn a_write_that_fails_at_its_commit_is_recorded_as_failed() {
    isolated(|world| {
        let server = start(world);
        server.sql("app", "alter table t add unique (n) deferrable initially deferred");
        world.configure(DB);
        world.write("home/wire.py", include_str!("wire.py"));
        python(world, include_str!("committing.py"));
        let inserts = world.audit(json!({ "event": "request", "statements": ["insert"] }));
        let status =
            |insert: &Value| world.record(json!({ "event": "response", "id": insert["id"] }))["status"].clone();
        assert_eq!(Vec::from_iter(inserts.iter().map(status)), [200, 400]);
    });
}

#[test]
fn deep_and_wide_statements_leave_the_gateway_running() {
    isolated(|world| {
        let _server = start(world);
        world.configure(DB);
        let (sum, values) = (|terms| "+1".repeat(terms), ",(1)".repeat(20_000));
        let script =
            format!("select 0{};\nselect 0{};\nselect count(*) from (values (1){values}) v;", sum(300), sum(50_000));
        let done = psql(world, &script);
        assert_eq!(done.out, "300\n20001\n", "{}", done.err);
        assert_has(&done.err, "keyweir: the statement cannot be checked");
        // One value that is larger than `[limits] body` streams through.
        assert_eq!(world.sh(&format!("{PSQL} -c \"select repeat('x', 70000000)\" | wc -c")).ok(), "70000001\n");
    });
}
