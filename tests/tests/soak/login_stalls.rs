//! Real clients of PostgreSQL and SSH read nothing, or send what nobody reads. Memory stays under a cap.

use keyweir_tests::{
    postgres::{DB, Postgres},
    sshd::{BOX, Sshd, have_sshd},
    *,
};
use serde_json::json;

use crate::gateway::{MEMORY_CAP, MIB, peak, report};

const COMMANDS: &str = "commands = ['true', 'head *', 'sleep *']\n";
const STATEMENTS: &str = "statements = ['select', 'insert']\n";
const LIMITS: &str = "[limits]\nbody = '8MiB'\nbodies_per_session = '32MiB'\n";
/// The server takes in a row of this table only after the clients have given up.
const SLOW_TABLE: &str = "set role agent;
    create table slow (line text);
    create function wait() returns trigger language plpgsql as $$ begin perform pg_sleep(60); return new; end $$;
    create trigger wait before insert on slow for each row execute function wait()";
/// With nothing counted, this many stalls of 32 MiB would hold four times the cap.
const STALLS: usize = 48;
/// How long each client lives.
const SECONDS: usize = 15;
/// Logs in, and sends a statement of 8 MiB without its end.
const UNFINISHED: &str = "import os, psycopg, time
connection = psycopg.connect(sslmode='disable')
os.set_blocking(connection.fileno(), True)
os.write(connection.fileno(), b'Q' + ((8 << 20) - 1).to_bytes(4, 'big') + b' ' * (7 << 20))
time.sleep(60)";
/// Both need memory, so they work only once the stalls have given theirs back.
const PROBE: &str = "psql -c 'select 1' && ssh -n box.test true";
/// What each kind is, the method in its records, and what one client does.
const KINDS: [(&str, &str, &str); 5] = [
    (
        "unread SQL results",
        "SQL",
        "psql -c \"copy (select lpad('', 1024) from generate_series(1, 32768)) to stdout\" | sleep 60",
    ),
    ("rows that the server leaves unread", "SQL", "yes | psql -c 'copy slow from stdin'"),
    ("unfinished SQL statements", "SQL", "/usr/bin/python3 unfinished.py"),
    ("unread SSH output", "SSH", "ssh -n box.test head -c 32M /dev/zero | sleep 60"),
    ("SSH input that the command leaves unread", "SSH", "yes | ssh box.test sleep 60"),
];

#[test]
#[ignore = "make soak"]
fn stalls_in_sql_and_ssh_stay_under_a_memory_cap() {
    if !have_sshd() {
        return;
    }
    isolated(|world| {
        let server = Postgres::start_for_agent(world, &[]);
        server.sql("app", SLOW_TABLE);
        let mut sshd = Sshd::start(world);
        sshd.restart(&format!("MaxStartups {}", 2 * STALLS));
        world.configure(&format!("{BOX}{COMMANDS}{DB}{STATEMENTS}{LIMITS}"));
        world.write("home/unfinished.py", UNFINISHED);
        let mut workload = world.workload();
        workload.sh(PROBE).ok();

        for (name, method, client) in KINDS {
            let allowed = || world.audit(json!({ "event": "request", "method": method, "decision": "allow" })).len();
            let before = allowed();
            world.write("home/stall.sh", client);
            workload
                .sh(&format!("for _ in $(seq {STALLS}); do timeout {SECONDS} sh stall.sh 2>/dev/null & done; wait"));
            server.sql("app", "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'agent'");

            let peak = peak(&workload.process);
            let let_in = allowed() - before;
            report(format!("{name}: {let_in} calls allowed; peak memory so far {} MiB", peak / MIB));
            assert!(let_in > 0 && peak < MEMORY_CAP, "{name}");
            until("a statement and a command", || (workload.sh(PROBE).code == 0).then_some(()));
        }
    });
}
